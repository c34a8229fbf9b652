//! The list of formats, and one reader over all of them.

use std::path::Path;

use super::cells::Record;
use super::delimited::Records;
use super::{libsvm, parquet};
use crate::error::DataError;

#[derive(Debug)]
pub(crate) enum Format {
    /// `preamble` records come before the first row.
    Delimited { separator: u8, preamble: usize, has_header: bool },
    /// libSVM and libFM. The label's column, if there is one, is followed by the `slots` and a list.
    LibSvm { has_label: bool, slots: usize },
    /// `lists` are the columns that hold lists.
    Parquet { lists: Vec<usize> },
}

impl Format {
    pub(crate) fn is_list(&self, column: usize) -> bool {
        match self {
            Format::Delimited { .. } => false,
            Format::LibSvm { has_label, slots } => column == usize::from(*has_label) + slots,
            Format::Parquet { lists } => lists.contains(&column),
        }
    }

    /// The rows from the first on. Cells that are not `wanted` may hold anything.
    pub(crate) fn open<'a>(&self, path: &'a Path, wanted: &[bool]) -> Result<Rows<'a>, DataError> {
        Ok(match *self {
            Format::Delimited { separator, preamble, .. } => {
                let mut records = Records::open(path, separator)?;
                for _ in 0..preamble {
                    records.next()?;
                }
                Rows::Delimited(records)
            }
            Format::LibSvm { has_label, slots } => {
                Rows::LibSvm(libsvm::Lines::open(path, has_label, slots, wanted)?)
            }
            Format::Parquet { .. } => Rows::Parquet(parquet::Groups::open(path, wanted)?),
        })
    }
}

pub(crate) enum Rows<'a> {
    Delimited(Records<'a>),
    LibSvm(libsvm::Lines<'a>),
    Parquet(parquet::Groups<'a>),
}

impl Rows<'_> {
    /// After an error that [affects one row](DataError::affects_one_row), the next row follows.
    #[inline(always)] // A record returned through memory stalls the loads that unpack it.
    pub(crate) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        match self {
            Rows::Delimited(records) => records.next(),
            Rows::LibSvm(lines) => lines.next(),
            Rows::Parquet(groups) => groups.next(),
        }
    }

    /// Passes over a row without making its cells. False at the end.
    #[inline]
    pub(crate) fn skip(&mut self) -> Result<bool, DataError> {
        match self {
            Rows::Delimited(records) => records.next().map(|record| record.is_some()),
            Rows::LibSvm(lines) => lines.skip(),
            Rows::Parquet(groups) => groups.skip(),
        }
    }

    /// How many lines so far had separators and nothing else.
    pub(crate) fn empty_rows(&self) -> u64 {
        if let Rows::Delimited(records) = self { records.empty_rows } else { 0 }
    }
}
