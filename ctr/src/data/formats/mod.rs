//! Every format gives its rows as cells of text, so the same table gives the same ids in each.

mod cells;
pub(super) mod parquet;
mod parquet_column;
mod records;
pub(super) mod sparse;

use std::path::Path;

pub(super) use cells::{Cells, Record, to_string};
pub(super) use records::{MAX_ROW_BYTES, Records};

use super::error::DataError;

#[derive(Debug)]
pub(super) enum Format {
    /// `preamble` records come before the first row.
    Delimited {
        separator: u8,
        preamble: usize,
        has_header: bool,
    },
    /// libSVM and libFM. The label's column, if there is one, is followed by the `slots` and a list.
    Sparse {
        has_label: bool,
        slots: usize,
    },
    Parquet {
        lists: Vec<usize>,
    },
}

impl Format {
    pub(super) fn is_list(&self, column: usize) -> bool {
        match self {
            Format::Delimited { .. } => false,
            Format::Sparse { has_label, slots } => column == usize::from(*has_label) + slots,
            Format::Parquet { lists } => lists.contains(&column),
        }
    }

    /// The rows from the first on. Cells that are not `wanted` may hold anything.
    pub(super) fn open<'a>(&self, path: &'a Path, wanted: &[bool]) -> Result<Rows<'a>, DataError> {
        Ok(match *self {
            Format::Delimited { separator, preamble, .. } => {
                let mut records = Records::open(path, separator)?;
                (0..preamble).try_for_each(|_| records.next().map(drop))?;
                Rows::Delimited(records)
            }
            Format::Sparse { has_label, slots } => {
                Rows::Sparse(sparse::Lines::open(path, has_label, slots, wanted)?)
            }
            Format::Parquet { .. } => Rows::Parquet(parquet::Groups::open(path, wanted)?),
        })
    }
}

pub(super) enum Rows<'a> {
    Delimited(Records<'a>),
    Sparse(sparse::Lines<'a>),
    Parquet(parquet::Groups<'a>),
}

impl Rows<'_> {
    /// After an error that [spoils one row](DataError::is_of_one_row), the next row follows.
    #[inline(always)] // A record returned through memory stalls the loads that unpack it.
    pub(super) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        match self {
            Rows::Delimited(records) => records.next(),
            Rows::Sparse(lines) => lines.next(),
            Rows::Parquet(groups) => groups.next(),
        }
    }

    /// Passes over a row without making its cells. False at the end.
    #[inline]
    pub(super) fn skip(&mut self) -> Result<bool, DataError> {
        match self {
            Rows::Delimited(records) => records.next().map(|record| record.is_some()),
            Rows::Sparse(lines) => lines.skip(),
            Rows::Parquet(groups) => groups.skip(),
        }
    }

    /// How many lines so far had separators and nothing else.
    pub(super) fn empty_rows(&self) -> u64 {
        if let Rows::Delimited(records) = self { records.empty_rows } else { 0 }
    }
}
