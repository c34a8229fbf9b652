//! One reader over all formats.

use super::cells::Record;
use super::delimited::Records;
use super::part::{Part, Stop};
use super::{json_lines, libsvm, parquet};
use crate::error::DataError;

pub(crate) enum Rows<'a> {
    Delimited(Records<'a>),
    JsonLines(json_lines::Objects<'a>),
    LibSvm(libsvm::Lines<'a>),
    Parquet(parquet::Groups<'a>),
}

impl<'a> Rows<'a> {
    /// Says which columns will be read. The cells of the others may hold anything.
    pub(crate) fn select(&mut self, wanted: &[bool]) -> Result<(), DataError> {
        match self {
            Rows::Delimited(_) => {}
            Rows::JsonLines(objects) => objects.select(wanted),
            Rows::LibSvm(lines) => lines.select(wanted),
            Rows::Parquet(groups) => groups.select(wanted)?,
        }
        Ok(())
    }

    fn records(&mut self) -> Option<&mut Records<'a>> {
        match self {
            Rows::Delimited(records) => Some(records),
            Rows::JsonLines(objects) => Some(&mut objects.records),
            Rows::LibSvm(lines) => Some(&mut lines.records),
            Rows::Parquet(_) => None,
        }
    }

    /// Reads only `part`. Returns the byte at which it starts, if that is a guess in plain text.
    pub(crate) fn restrict(&mut self, part: &Part) -> Result<Option<u64>, DataError> {
        if let Rows::Parquet(groups) = self {
            groups.restrict(part);
        }
        match self.records() {
            Some(records) => records.restrict(part),
            None => Ok(None),
        }
    }

    /// Where the next part of plain text must start.
    pub(crate) fn stopped_at(&mut self, part: &Part) -> Option<Stop> {
        self.records()?.stopped_at(part)
    }

    /// After an error that [affects one row](DataError::affects_one_row), the next row follows.
    #[inline(always)] // A record returned through memory stalls the loads that unpack it.
    pub(crate) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        match self {
            Rows::Delimited(records) => records.next(),
            Rows::JsonLines(objects) => objects.next(),
            Rows::LibSvm(lines) => lines.next(),
            Rows::Parquet(groups) => groups.next(),
        }
    }

    /// How many lines so far had separators and nothing else.
    pub(crate) fn empty_rows(&self) -> u64 {
        if let Rows::Delimited(records) = self { records.empty_rows } else { 0 }
    }
}
