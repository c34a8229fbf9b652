//! One Parquet column's values, as the text that pandas would write for them in CSV.

use std::fmt::{Debug, Display};
use std::io::Write;

use chrono::DateTime;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

use super::MAX_ROW_BYTES;

const NANOSECONDS: i128 = 1_000_000_000;

/// What an integer or a string of bytes stands for.
#[derive(Clone, Copy, PartialEq)]
enum Meaning {
    Itself,
    Unsigned,
    Days,
    Time { per_second: i128, is_utc: bool },
    TimeOfDay { per_second: i128 },
    Float16,
    Decimal { scale: usize },
}

impl Meaning {
    fn of(column: &ColumnDescriptor) -> Meaning {
        let per_second = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 1000,
            TimeUnit::MICROS => 1_000_000,
            TimeUnit::NANOS => NANOSECONDS,
        };
        match (column.converted_type(), column.logical_type_ref()) {
            (ConvertedType::UINT_32 | ConvertedType::UINT_64, _) => Meaning::Unsigned,
            (ConvertedType::DATE, _) => Meaning::Days,
            (ConvertedType::DECIMAL, _) => {
                Meaning::Decimal { scale: column.type_scale().clamp(0, 76) as usize }
            }
            (_, Some(LogicalType::Timestamp(time))) => Meaning::Time {
                per_second: per_second(&time.unit),
                is_utc: time.is_adjusted_to_u_t_c,
            },
            (_, Some(LogicalType::Time(time))) => {
                Meaning::TimeOfDay { per_second: per_second(&time.unit) }
            }
            (_, Some(LogicalType::Float16)) => Meaning::Float16,
            (ConvertedType::TIMESTAMP_MILLIS, _) => {
                Meaning::Time { per_second: 1000, is_utc: true }
            }
            (ConvertedType::TIMESTAMP_MICROS, _) => {
                Meaning::Time { per_second: 1_000_000, is_utc: true }
            }
            _ => Meaning::Itself,
        }
    }

    fn write_integer(self, value: i128, unsigned: u64, out: &mut Vec<u8>) {
        let time = |nanoseconds: i128| {
            let seconds = nanoseconds.div_euclid(NANOSECONDS).try_into().ok()?;
            DateTime::from_timestamp(seconds, nanoseconds.rem_euclid(NANOSECONDS) as u32)
        };
        match self {
            Meaning::Unsigned => show(unsigned, out),
            Meaning::Days if let Some(time) = time(value * 86_400 * NANOSECONDS) => {
                show(time.date_naive(), out)
            }
            Meaning::Time { per_second, is_utc }
                if let Some(time) = time(value * (NANOSECONDS / per_second)) =>
            {
                show(
                    format_args!("{}{}", time.naive_utc(), if is_utc { "+00:00" } else { "" }),
                    out,
                )
            }
            Meaning::TimeOfDay { per_second }
                if let Some(time) = time(value * (NANOSECONDS / per_second)) =>
            {
                show(time.time(), out)
            }
            Meaning::Decimal { scale: scale @ 1.. } => {
                let digits = format!("{:0width$}", value.unsigned_abs(), width = scale + 1);
                let (whole, fraction) = digits.split_at(digits.len() - scale);
                show(format_args!("{}{whole}.{fraction}", if value < 0 { "-" } else { "" }), out);
            }
            _ => show(value, out),
        }
    }

    fn write_bytes(self, bytes: &[u8], out: &mut Vec<u8>) {
        match (self, bytes) {
            (Meaning::Decimal { .. }, [first, rest @ ..]) if rest.len() < 16 => {
                let value = rest
                    .iter()
                    .fold(i128::from(*first as i8), |value, &byte| value << 8 | i128::from(byte));
                self.write_integer(value, 0, out);
            }
            (Meaning::Float16, &[low, high]) => {
                show_float(rowferry::f16::from_le_bytes([low, high]), out)
            }
            _ => out.extend(bytes),
        }
    }
}

fn show(value: impl Display, out: &mut Vec<u8>) {
    let _ = write!(out, "{value}");
}

fn show_float(value: impl Debug, out: &mut Vec<u8>) {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => show(format_args!("{digits}e{exponent:+03}"), out),
        None if text != "NaN" => out.extend(text.bytes()),
        None => {}
    }
}

/// A reader of any physical type, with its latest values.
trait Values: Send {
    /// Returns how many rows there were.
    fn decode(
        &mut self,
        rows: usize,
        definitions: &mut Vec<i16>,
        repetitions: &mut Vec<i16>,
    ) -> Result<usize>;
    fn write(&self, index: usize, meaning: Meaning, out: &mut Vec<u8>);
}

type Writer<T> = fn(&<T as DataType>::T, Meaning, &mut Vec<u8>);

struct Typed<T: DataType>(ColumnReaderImpl<T>, Vec<T::T>, Writer<T>);

impl<T: DataType> Values for Typed<T> {
    fn decode(
        &mut self,
        rows: usize,
        definitions: &mut Vec<i16>,
        repetitions: &mut Vec<i16>,
    ) -> Result<usize> {
        self.1.clear();
        Ok(self.0.read_records(rows, Some(definitions), Some(repetitions), &mut self.1)?.0)
    }

    fn write(&self, index: usize, meaning: Meaning, out: &mut Vec<u8>) {
        self.1.get(index).into_iter().for_each(|value| self.2(value, meaning, out));
    }
}

fn typed<T: DataType>(reader: ColumnReaderImpl<T>, write: Writer<T>) -> Box<dyn Values> {
    Box::new(Typed(reader, Vec::new(), write))
}

pub(super) struct Column {
    values: Box<dyn Values>,
    meaning: Meaning,
    /// The definition level of an entry that has a value.
    present: i16,
    /// For each entry; empty in a column that has no nulls, or no lists.
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
    next_entry: usize,
    next_value: usize,
}

impl Column {
    pub(super) fn new(reader: ColumnReader, described: &ColumnDescriptor) -> Column {
        use ColumnReader::*;
        let values = match reader {
            BoolColumnReader(r) => {
                typed(r, |&value, _, out| show(if value { "True" } else { "False" }, out))
            }
            Int32ColumnReader(r) => typed(r, |&value, meaning, out| {
                meaning.write_integer(value.into(), (value as u32).into(), out)
            }),
            Int64ColumnReader(r) => typed(r, |&value, meaning, out| {
                meaning.write_integer(value.into(), value as u64, out)
            }),
            Int96ColumnReader(r) => typed(r, |value, _, out| {
                Meaning::Time { per_second: NANOSECONDS, is_utc: false }.write_integer(
                    value.to_nanos().into(),
                    0,
                    out,
                )
            }),
            FloatColumnReader(r) => typed(r, |value, _, out| show_float(value, out)),
            DoubleColumnReader(r) => typed(r, |value, _, out| show_float(value, out)),
            ByteArrayColumnReader(r) => {
                typed(r, |value, meaning, out| meaning.write_bytes(value.data(), out))
            }
            FixedLenByteArrayColumnReader(r) => {
                typed(r, |value, meaning, out| meaning.write_bytes(value.data(), out))
            }
        };
        let (meaning, present) = (Meaning::of(described), described.max_def_level());
        let (definitions, repetitions, next_entry, next_value) = Default::default();
        Column { values, meaning, present, definitions, repetitions, next_entry, next_value }
    }

    pub(super) fn decode(&mut self, rows: usize) -> Result<()> {
        self.definitions.clear();
        self.repetitions.clear();
        (self.next_entry, self.next_value) = (0, 0);
        match self.values.decode(rows, &mut self.definitions, &mut self.repetitions)? == rows {
            true => Ok(()),
            false => Err(ParquetError::EOF("a column has too few rows".into())),
        }
    }

    /// Moves past the next row, and writes it: nothing for a null, and a list's members with `|`.
    pub(super) fn take_row(&mut self, mut out: Option<&mut Vec<u8>>) {
        loop {
            let has_value =
                self.definitions.get(self.next_entry).is_none_or(|&level| level == self.present);
            self.next_entry += 1;
            let goes_on = self.repetitions.get(self.next_entry).is_some_and(|&level| level > 0);
            if let Some(out) = out.as_mut().filter(|out| out.len() <= MAX_ROW_BYTES) {
                if has_value {
                    self.values.write(self.next_value, self.meaning, out);
                }
                out.extend(goes_on.then_some(b'|'));
            }
            self.next_value += usize::from(has_value);
            if !goes_on {
                return;
            }
        }
    }
}
