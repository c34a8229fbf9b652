//! Finds a file's format and the names of its columns.

mod delimited;

use std::collections::HashMap;
use std::path::Path;

use super::error::{DataError, Problem};
use super::formats::{Format, parquet, sparse};
use super::tokens::fold;
use super::{Columns, Purpose};

pub(super) const MAX_COLUMNS: usize = 4096;
pub(super) const CRITEO_COLUMNS: usize = 1 + CRITEO_COUNTS + CRITEO_IDS;
const CRITEO_COUNTS: usize = 13;
const CRITEO_IDS: usize = 26;
/// The label's name in the layouts that have no header.
pub(super) const IMPLIED_LABEL: &str = "label";

/// The names of a file's columns, and how to get to its rows.
#[derive(Debug)]
pub(super) struct Header {
    pub(super) format: Format,
    pub(super) names: Vec<String>,
    line: Option<u64>,
    /// From folded name to column. Columns with no name, such as pandas' index, are never read.
    by_name: HashMap<String, usize>,
}

impl Header {
    /// `first` is the header of the table's first file, if this is a later one.
    pub(super) fn read(
        path: &Path,
        columns: &Columns,
        purpose: Purpose,
        first: Option<&Header>,
    ) -> Result<Header, DataError> {
        let (format, names, line) = if parquet::is_parquet(path)? {
            parquet::header(path).map(|(format, names)| (format, names, None))?
        } else if let Some((format, names)) =
            sparse::header(path, columns, first.map(|first| &first.format))?
        {
            (format, names, None)
        } else {
            let (format, names, line) = delimited::header(path, columns, purpose)?;
            (format, names, Some(line))
        };
        let mut header = Header { format, names, line, by_name: HashMap::new() };
        if header.names.len() > MAX_COLUMNS {
            return Err(header.error(path, Problem::TooManyColumns { found: header.names.len() }));
        }
        // Otherwise this is a row of data, and the label's absence is the thing to report.
        let is_label =
            |name: &String| columns.label.as_ref().is_none_or(|label| fold(label) == fold(name));
        let is_header = !columns.fields.is_empty() || header.names.iter().any(is_label);
        for (column, name) in header.names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            if let Some(first) = header.by_name.insert(fold(name), column).filter(|_| is_header) {
                let problem = Problem::DuplicateColumn { first: first + 1 };
                return Err(header.error(path, problem).at_column(column, name));
            }
        }
        Ok(header)
    }

    pub(super) fn column(&self, name: &str) -> Option<usize> {
        self.by_name.get(&fold(name)).copied()
    }

    pub(super) fn error(&self, path: &Path, problem: Problem) -> DataError {
        self.line.into_iter().fold(problem.in_file(path), DataError::at_line)
    }

    pub(super) fn unknown(&self, path: &Path, flag: &'static str, name: &str) -> DataError {
        let (name, columns) = (name.to_owned(), self.names.clone());
        self.error(path, Problem::UnknownColumn { flag, name, columns })
    }
}

pub(super) fn criteo_counts() -> impl Iterator<Item = String> {
    (1..=CRITEO_COUNTS).map(|number| format!("I{number}"))
}

pub(super) fn criteo_fields() -> impl Iterator<Item = String> {
    criteo_counts().chain((1..=CRITEO_IDS).map(|number| format!("C{number}")))
}

/// The names that a file with no header has.
pub(super) fn implied_names(columns: &Columns) -> Vec<String> {
    if columns.label.is_some() || !columns.names.is_empty() {
        return columns.names.iter().map(|name| name.trim().to_owned()).collect();
    }
    [IMPLIED_LABEL.to_owned()].into_iter().chain(criteo_fields()).collect()
}
