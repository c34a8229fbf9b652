//! Tries each format on a file, and checks the names that it gives.

use std::collections::HashMap;
use std::path::Path;

use super::{delimited, json_lines, libsvm};
use crate::columns::{Columns, Purpose, normalize};
use crate::error::{DataError, Problem};
use crate::formats::container::{self, Container};
use crate::formats::json_lines::Objects;
use crate::formats::libsvm::Lines;
use crate::formats::parquet::Groups;
use crate::formats::{Records, Rows, Text};
use crate::limits::MAX_COLUMNS;

#[derive(Debug)]
pub(crate) enum Format {
    Delimited {
        separator: u8,
        has_header: bool,
    },
    /// The first `rows` had the first `keys` of the names. The rest are the model's other fields.
    JsonLines {
        keys: usize,
        rows: usize,
    },
    /// `lengths` are the numbers of features on the first lines.
    LibSvm {
        has_weights: bool,
        lengths: Vec<usize>,
    },
    /// `lists` are the columns that hold lists.
    Parquet {
        lists: Vec<usize>,
    },
}

/// The names of a file's columns.
#[derive(Debug)]
pub(crate) struct Header {
    pub(crate) format: Format,
    /// Those in the file, and then those that only its folders have.
    pub(crate) names: Vec<String>,
    /// How many of them are in the file.
    pub(crate) width: usize,
    line: Option<u64>,
    /// From normalized name to column. Columns with no name, such as pandas' index, are never read.
    by_name: HashMap<String, usize>,
}

impl Header {
    /// Opens the file at `location`, which the user knows as `path`, at its first row.
    /// `partitions` are the names that its folders give values for.
    pub(crate) fn read<'a>(
        path: &'a Path,
        location: &Path,
        partitions: &[&str],
        columns: &Columns,
        purpose: Purpose,
    ) -> Result<(Header, Rows<'a>), DataError> {
        let (mut header, rows) = match container::open(location).map_err(|it| it.in_file(path))? {
            Container::Parquet(file) => {
                let groups = Groups::open(path, file, columns.is_version_1())?;
                let (names, lists) = groups.schema();
                (Header::new(Format::Parquet { lists }, names, None), Rows::Parquet(groups))
            }
            Container::Text(bytes) => {
                let mut records = Records::new(path, Text::new(bytes, columns))?;
                records.reads_backslashes = !columns.is_version_1();
                Header::of_text(records, partitions, columns, purpose)?
            }
        };
        if header.width > MAX_COLUMNS {
            return Err(header.error(path, Problem::TooManyColumns { found: header.width }));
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
        for name in partitions {
            header.add(name);
        }
        Ok((header, rows))
    }

    fn new(format: Format, names: Vec<String>, line: Option<u64>) -> Header {
        Header { format, width: names.len(), names, line, by_name: HashMap::new() }
    }

    fn of_text<'a>(
        mut records: Records<'a>,
        partitions: &[&str],
        columns: &Columns,
        purpose: Purpose,
    ) -> Result<(Header, Rows<'a>), DataError> {
        if let Some((mut names, rows)) = json_lines::keys(&mut records, columns, purpose)? {
            records.release_start();
            let format = Format::JsonLines { keys: names.len(), rows };
            json_lines::add_absent_fields(&mut names, columns, partitions);
            let others = columns.drop.iter().map(String::as_str).chain(partitions.iter().copied());
            let allowed = (purpose == Purpose::Train).then(|| others.map(normalize).collect());
            let objects = Objects::new(records, names.clone(), allowed, columns.is_version_1());
            return Ok((Header::new(format, names, None), Rows::JsonLines(objects)));
        }
        if let Some(found) = libsvm::header(&mut records, columns, purpose)? {
            records.release_start();
            let format =
                Format::LibSvm { has_weights: found.has_weights(), lengths: found.lengths };
            let lines = Lines::new(records, found.start, columns);
            return Ok((Header::new(format, found.names, None), Rows::LibSvm(lines)));
        }
        let row = delimited::header(&mut records, columns, purpose)?;
        records.release_start();
        let format = Format::Delimited { separator: row.separator, has_header: !row.is_implied };
        Ok((Header::new(format, row.cells, Some(row.line)), Rows::Delimited(records)))
    }

    /// This header, with these names in the file itself.
    pub(crate) fn with_keys(self, keys: Vec<String>) -> Header {
        let mut header = Header::new(self.format, Vec::new(), self.line);
        for key in &keys {
            header.add(key);
        }
        header.width = header.names.len();
        for partition in &self.names[self.width..] {
            header.add(partition);
        }
        header
    }

    /// Appends a column, unless there is one of that name.
    fn add(&mut self, name: &str) {
        if self.column(name).is_none() {
            self.by_name.insert(normalize(name), self.names.len());
            self.names.push(name.to_owned());
        }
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
