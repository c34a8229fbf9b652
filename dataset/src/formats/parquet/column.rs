//! One Parquet column's values, as the text that pandas would write for them in CSV.

use std::fmt::{Debug, Display};
use std::io::Write;

use chrono::DateTime;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

use crate::limits::MAX_ROW_BYTES;

const NANOSECONDS: i128 = 1_000_000_000;

/// What an integer or a string of bytes stands for.
#[derive(Clone, Copy, PartialEq)]
enum ValueType {
    Plain,
    Unsigned,
    Days,
    Time { per_second: i128, is_utc: bool },
    TimeOfDay { per_second: i128 },
    Float16,
    Decimal { scale: usize },
}

impl ValueType {
    fn of(column: &ColumnDescriptor) -> ValueType {
        let per_second = |unit: &TimeUnit| match unit {
            TimeUnit::MILLIS => 1000,
            TimeUnit::MICROS => 1_000_000,
            TimeUnit::NANOS => NANOSECONDS,
        };
        let utc = |per_second| ValueType::Time { per_second, is_utc: true };
        match (column.converted_type(), column.logical_type_ref()) {
            (ConvertedType::UINT_32 | ConvertedType::UINT_64, _) => ValueType::Unsigned,
            (ConvertedType::DATE, _) => ValueType::Days,
            (ConvertedType::DECIMAL, _) => {
                ValueType::Decimal { scale: column.type_scale().clamp(0, 76) as usize }
            }
            (_, Some(LogicalType::Timestamp(time))) => ValueType::Time {
                per_second: per_second(&time.unit),
                is_utc: time.is_adjusted_to_u_t_c,
            },
            (_, Some(LogicalType::Time(time))) => {
                ValueType::TimeOfDay { per_second: per_second(&time.unit) }
            }
            (_, Some(LogicalType::Float16)) => ValueType::Float16,
            (ConvertedType::TIMESTAMP_MILLIS, _) => utc(1000),
            (ConvertedType::TIMESTAMP_MICROS, _) => utc(1_000_000),
            _ => ValueType::Plain,
        }
    }

    fn write_integer(self, value: i128, unsigned: u64, out: &mut Vec<u8>) {
        let time = |nanoseconds: i128| {
            let seconds = nanoseconds.div_euclid(NANOSECONDS).try_into().ok()?;
            DateTime::from_timestamp(seconds, nanoseconds.rem_euclid(NANOSECONDS) as u32)
        };
        match self {
            ValueType::Unsigned => write_text(unsigned, out),
            ValueType::Days if let Some(time) = time(value * 86_400 * NANOSECONDS) => {
                write_text(time.date_naive(), out)
            }
            ValueType::Time { per_second, is_utc }
                if let Some(time) = time(value * (NANOSECONDS / per_second)) =>
            {
                let zone = if is_utc { "+00:00" } else { "" };
                write_text(format_args!("{}{zone}", time.naive_utc()), out)
            }
            ValueType::TimeOfDay { per_second }
                if let Some(time) = time(value * (NANOSECONDS / per_second)) =>
            {
                write_text(time.time(), out)
            }
            ValueType::Decimal { scale: scale @ 1.. } => {
                let digits = format!("{:0width$}", value.unsigned_abs(), width = scale + 1);
                let (whole, fraction) = digits.split_at(digits.len() - scale);
                let sign = if value < 0 { "-" } else { "" };
                write_text(format_args!("{sign}{whole}.{fraction}"), out);
            }
            _ => write_text(value, out),
        }
    }

    fn write_bytes(self, bytes: &[u8], out: &mut Vec<u8>) {
        match (self, bytes) {
            (ValueType::Decimal { .. }, [first, rest @ ..]) if rest.len() < 16 => {
                let append = |value, &byte| value << 8 | i128::from(byte);
                self.write_integer(rest.iter().fold(i128::from(*first as i8), append), 0, out);
            }
            (ValueType::Float16, &[low, high]) => {
                write_float(half::f16::from_le_bytes([low, high]), out)
            }
            _ => out.extend(bytes),
        }
    }
}

fn write_text(value: impl Display, out: &mut Vec<u8>) {
    let _ = write!(out, "{value}");
}

fn write_float(value: impl Debug, out: &mut Vec<u8>) {
    let text = format!("{value:?}");
    let split = text.split_once('e');
    match split.and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => write_text(format_args!("{digits}e{exponent:+03}"), out),
        None if text != "NaN" => out.extend(text.bytes()),
        None => {}
    }
}

/// For each entry; empty in a column that has no nulls, or no lists.
#[derive(Default)]
struct Levels {
    definitions: Vec<i16>,
    repetitions: Vec<i16>,
}

/// A reader of any physical type, with its latest values.
trait Values: Send {
    /// Returns how many rows there were.
    fn decode(&mut self, rows: usize, levels: &mut Levels) -> Result<usize>;
    fn write(&self, index: usize, value_type: ValueType, out: &mut Vec<u8>);
}

type Writer<T> = fn(&<T as DataType>::T, ValueType, &mut Vec<u8>);

struct Typed<T: DataType> {
    reader: ColumnReaderImpl<T>,
    values: Vec<T::T>,
    write: Writer<T>,
}

impl<T: DataType> Values for Typed<T> {
    fn decode(&mut self, rows: usize, levels: &mut Levels) -> Result<usize> {
        let Levels { definitions, repetitions } = levels;
        let Typed { reader, values, .. } = self;
        definitions.clear();
        repetitions.clear();
        values.clear();
        Ok(reader.read_records(rows, Some(definitions), Some(repetitions), values)?.0)
    }

    fn write(&self, index: usize, value_type: ValueType, out: &mut Vec<u8>) {
        if let Some(value) = self.values.get(index) {
            (self.write)(value, value_type, out);
        }
    }
}

fn typed<T: DataType>(reader: ColumnReaderImpl<T>, write: Writer<T>) -> Box<dyn Values> {
    Box::new(Typed { reader, values: Vec::new(), write })
}

pub(super) struct Column {
    values: Box<dyn Values>,
    value_type: ValueType,
    /// The definition level of an entry that has a value.
    present: i16,
    levels: Levels,
    next_entry: usize,
    next_value: usize,
}

impl Column {
    pub(super) fn new(reader: ColumnReader, descriptor: &ColumnDescriptor) -> Column {
        use ColumnReader::*;
        let values = match reader {
            BoolColumnReader(r) => {
                typed(r, |&value, _, out| write_text(if value { "True" } else { "False" }, out))
            }
            Int32ColumnReader(r) => typed(r, |&value, value_type, out| {
                value_type.write_integer(value.into(), (value as u32).into(), out)
            }),
            Int64ColumnReader(r) => typed(r, |&value, value_type, out| {
                value_type.write_integer(value.into(), value as u64, out)
            }),
            Int96ColumnReader(r) => typed(r, |value, _, out| {
                let time = ValueType::Time { per_second: NANOSECONDS, is_utc: false };
                time.write_integer(value.to_nanos().into(), 0, out)
            }),
            FloatColumnReader(r) => typed(r, |value, _, out| write_float(value, out)),
            DoubleColumnReader(r) => typed(r, |value, _, out| write_float(value, out)),
            ByteArrayColumnReader(r) => {
                typed(r, |value, value_type, out| value_type.write_bytes(value.data(), out))
            }
            FixedLenByteArrayColumnReader(r) => {
                typed(r, |value, value_type, out| value_type.write_bytes(value.data(), out))
            }
        };
        let value_type = ValueType::of(descriptor);
        let present = descriptor.max_def_level();
        let levels = Levels::default();
        Column { values, value_type, present, levels, next_entry: 0, next_value: 0 }
    }

    pub(super) fn decode(&mut self, rows: usize) -> Result<()> {
        self.next_entry = 0;
        self.next_value = 0;
        match self.values.decode(rows, &mut self.levels)? == rows {
            true => Ok(()),
            false => Err(ParquetError::EOF("a column has too few rows".into())),
        }
    }

    /// Moves past the next row, and writes it: nothing for a null, and a list's members with `|`.
    pub(super) fn take_row(&mut self, mut out: Option<&mut Vec<u8>>) {
        let Levels { definitions, repetitions } = &self.levels;
        loop {
            let has_value =
                definitions.get(self.next_entry).is_none_or(|&level| level == self.present);
            self.next_entry += 1;
            let has_more = repetitions.get(self.next_entry).is_some_and(|&level| level > 0);
            if let Some(out) = out.as_mut().filter(|out| out.len() <= MAX_ROW_BYTES) {
                if has_value {
                    self.values.write(self.next_value, self.value_type, out);
                }
                if has_more {
                    out.push(b'|');
                }
            }
            self.next_value += usize::from(has_value);
            if !has_more {
                return;
            }
        }
    }
}
