//! A problem together with its place.

use std::fmt;
use std::path::{Path, PathBuf};

use super::problem::{Problem, quote};

/// What is wrong with the input, and as much of its place as is known: file, line and column.
#[derive(Debug)]
pub struct DataError(Box<Located>);

/// Boxed, so that the results passed around for every row stay small.
#[derive(Debug)]
struct Located {
    problem: Problem,
    path: Option<PathBuf>,
    /// The line on which the row starts, from 1, as an editor counts.
    line: Option<u64>,
    /// The cell's place in its row, from 1.
    column: Option<usize>,
    column_name: String,
}

impl Problem {
    pub(crate) fn in_file(self, path: &Path) -> DataError {
        let mut error = DataError::from(self);
        error.0.path = Some(path.to_owned());
        error
    }
}

impl From<Problem> for DataError {
    fn from(problem: Problem) -> DataError {
        let column_name = String::new();
        DataError(Box::new(Located { problem, path: None, line: None, column: None, column_name }))
    }
}

impl DataError {
    /// Whether the rows after this one can still be read.
    pub(crate) fn affects_one_row(&self) -> bool {
        use Problem::*;
        matches!(
            self.0.problem,
            Width { .. }
                | BadLabel { .. }
                | BadNumber { .. }
                | BadWeight { .. }
                | BadFeature { .. }
                | BadDate { .. }
                | ShortenedList { .. }
                | BadJson { .. }
                | NoLabel { .. }
        )
    }

    /// The column, from 0, if a cell has no value in that column's type.
    pub(crate) fn misfit_column(&self) -> Option<usize> {
        use Problem::*;
        match self.0.problem {
            BadNumber { .. } | BadDate { .. } | AmbiguousDate { .. } | ShortenedList { .. } => {
                self.0.column.map(|column| column - 1)
            }
            _ => None,
        }
    }

    /// For a line that was counted from the middle of its file.
    pub(crate) fn add_lines(&mut self, lines_before: u64) {
        self.0.line = self.0.line.map(|line| line + lines_before);
    }

    /// The message, without the advice to skip the row.
    pub(crate) fn cause(&self) -> String {
        self.0.to_string()
    }

    /// For a file whose first rows are all bad, and the first of them for this `cause`.
    pub(crate) fn all_bad(cause: String) -> DataError {
        Problem::AllBad(cause).into()
    }

    pub(crate) fn at_line(mut self, line: u64) -> DataError {
        self.0.line = Some(line);
        self
    }

    /// `index` counts from 0, and `name` is empty when it is not known.
    pub(crate) fn at_column(mut self, index: usize, name: &str) -> DataError {
        self.0.column = Some(index + 1);
        self.0.column_name = name.to_owned();
        self
    }
}

#[cfg(test)]
impl DataError {
    pub(crate) fn problem(&self) -> &Problem {
        &self.0.problem
    }

    pub(crate) fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    pub(crate) fn line(&self) -> Option<u64> {
        self.0.line
    }
}

impl fmt::Display for DataError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice =
            if self.affects_one_row() { " (--skip-bad-rows leaves such rows out)" } else { "" };
        write!(f, "{}{advice}", self.0)
    }
}

impl fmt::Display for Located {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Located { problem, path, line, column, column_name } = self;
        if let Some(path) = path {
            write!(f, "{}", path.to_string_lossy().escape_debug())?;
            if let Some(line) = line {
                write!(f, ", line {line}")?;
            }
            if let Some(column) = column {
                write!(f, ", column {column}")?;
            }
            if !column_name.is_empty() {
                write!(f, " ({})", quote(column_name))?;
            }
            write!(f, ": ")?;
        }
        write!(f, "{problem}")
    }
}

impl std::error::Error for DataError {}
