//! One Parquet column's values, a row at a time.

use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::{AsBytes, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::schema::types::ColumnDescriptor;

use super::value::{ValueType, write_float, write_int96, write_text};
use crate::formats::cells::CellWriter;
use crate::limits::MAX_ROW_BYTES;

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
        let (rows, ..) = reader.read_records(rows, Some(definitions), Some(repetitions), values)?;
        // Strings lie all over their dictionary. Touching many first lets their cache misses overlap.
        let first_bytes = values.iter().filter_map(|value| value.as_bytes().first());
        std::hint::black_box(first_bytes.fold(0, |touched, byte| touched ^ byte));
        Ok(rows)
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
    is_list: bool,
    is_version_1: bool,
    /// A list's members, and where each ends.
    members: Vec<u8>,
    ends: Vec<usize>,
}

impl Column {
    pub(super) fn new(
        reader: ColumnReader,
        descriptor: &ColumnDescriptor,
        is_version_1: bool,
    ) -> Column {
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
            Int96ColumnReader(r) => typed(r, write_int96),
            FloatColumnReader(r) => typed(r, |value, _, out| write_float(value, out)),
            DoubleColumnReader(r) => typed(r, |value, _, out| write_float(value, out)),
            ByteArrayColumnReader(r) => {
                typed(r, |value, value_type, out| value_type.write_bytes(value.data(), out))
            }
            FixedLenByteArrayColumnReader(r) => {
                typed(r, |value, value_type, out| value_type.write_bytes(value.data(), out))
            }
        };
        Column {
            values,
            value_type: ValueType::of(descriptor, is_version_1),
            present: descriptor.max_def_level(),
            levels: Levels::default(),
            next_entry: 0,
            next_value: 0,
            is_list: descriptor.max_rep_level() > 0,
            is_version_1,
            members: Vec::new(),
            ends: Vec::new(),
        }
    }

    pub(super) fn decode(&mut self, rows: usize) -> Result<()> {
        self.next_entry = 0;
        self.next_value = 0;
        match self.values.decode(rows, &mut self.levels)? == rows {
            true => Ok(()),
            false => Err(ParquetError::EOF("a column has too few rows".into())),
        }
    }

    /// Writes the next row's cell, which is empty for a null.
    pub(super) fn take_row(&mut self, out: &mut CellWriter) {
        if !self.is_list {
            return self.take_entry(&mut out.text);
        }
        let mut members = std::mem::take(&mut self.members);
        members.clear();
        self.ends.clear();
        self.ends.push(0);
        loop {
            self.take_entry(&mut members);
            self.ends.push(members.len());
            if self.levels.repetitions.get(self.next_entry).is_none_or(|&level| level == 0) {
                break;
            }
        }
        let each = self.ends.array_windows().map(|&[start, end]| &members[start..end]);
        out.write_list(each, self.is_version_1);
        self.members = members;
    }

    fn take_entry(&mut self, out: &mut Vec<u8>) {
        let level = self.levels.definitions.get(self.next_entry);
        let has_value = level.is_none_or(|&level| level == self.present);
        if has_value && out.len() <= MAX_ROW_BYTES {
            self.values.write(self.next_value, self.value_type, out);
        }
        self.next_entry += 1;
        self.next_value += usize::from(has_value);
    }
}
