//! Tries each format on a file, and checks the names that it gives.

use std::collections::HashMap;
use std::path::Path;

use super::{delimited, libsvm};
use crate::columns::{Columns, Purpose, normalize};
use crate::error::{DataError, Problem};
use crate::formats::{Format, parquet};
use crate::limits::MAX_COLUMNS;

/// The names of a file's columns, and how to get to its rows.
#[derive(Debug)]
pub(crate) struct Header {
    pub(crate) format: Format,
    pub(crate) names: Vec<String>,
    line: Option<u64>,
    /// From normalized name to column. Columns with no name, such as pandas' index, are never read.
    by_name: HashMap<String, usize>,
}

impl Header {
    /// `first` is the header of the table's first file, if this is a later one.
    pub(crate) fn read(
        path: &Path,
        columns: &Columns,
        purpose: Purpose,
        first: Option<&Header>,
    ) -> Result<Header, DataError> {
        let (format, names, line) = if parquet::is_parquet(path)? {
            let (names, lists) = parquet::schema(path)?;
            (Format::Parquet { lists }, names, None)
        } else if let Some((format, names)) =
            libsvm::header(path, columns, first.map(|first| &first.format))?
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
        let is_label = |name: &String| {
            columns.label.as_ref().is_none_or(|label| normalize(label) == normalize(name))
        };
        let is_header = !columns.fields.is_empty() || header.names.iter().any(is_label);
        for (column, name) in header.names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            if let Some(first) = header.by_name.insert(normalize(name), column)
                && is_header
            {
                let problem = Problem::DuplicateColumn { first: first + 1 };
                return Err(header.error(path, problem).at_column(column, name));
            }
        }
        Ok(header)
    }

    pub(crate) fn column(&self, name: &str) -> Option<usize> {
        self.by_name.get(&normalize(name)).copied()
    }

    pub(crate) fn error(&self, path: &Path, problem: Problem) -> DataError {
        let error = problem.in_file(path);
        match self.line {
            Some(line) => error.at_line(line),
            None => error,
        }
    }

    pub(crate) fn unknown(&self, path: &Path, flag: &'static str, name: &str) -> DataError {
        let columns = self.names.clone();
        self.error(path, Problem::UnknownColumn { flag, name: name.to_owned(), columns })
    }
}
