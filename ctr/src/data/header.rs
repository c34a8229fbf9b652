//! Finds a file's format and the names of its columns.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::error::{DataError, Problem};
use super::formats::{Format, Records, parquet, sparse};
use super::tokens::{LabelRule, fold};
use super::{Columns, Purpose};

pub(super) const MAX_COLUMNS: usize = 4096;
pub(super) const CRITEO_COLUMNS: usize = 1 + CRITEO_COUNTS + CRITEO_IDS;
const CRITEO_COUNTS: usize = 13;
const CRITEO_IDS: usize = 26;
/// The label's name in the layouts that have no header.
pub(super) const IMPLIED_LABEL: &str = "label";
const SEPARATORS: [u8; 3] = *b",;\t";
/// How many rows are searched for the header, which may have a title above it.
const HEADER_SEARCH_ROWS: usize = 10;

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
            let Row { separator, preamble, cells, line, is_implied, .. } =
                find_names(path, columns, purpose)?;
            (Format::Delimited { separator, preamble, has_header: !is_implied }, cells, Some(line))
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

/// One of the first rows of delimited text.
struct Row {
    separator: u8,
    /// The records up to this one, and with it.
    preamble: usize,
    cells: Vec<String>,
    line: u64,
    /// Whether it has more filled cells than any row above it.
    is_widest: bool,
    /// The records at the file's start that look like a title.
    titles: usize,
    is_implied: bool,
}

impl Row {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// One cell of text, which a spreadsheet pads with empty ones.
    fn may_be_title(&self) -> bool {
        self.cells.len() == 1
            || self.filled() == 1 && self.cells[0].starts_with(char::is_alphabetic)
    }
}

/// The header of delimited text, real or implied. Where none fits, the caller finds what it lacks.
fn find_names(path: &Path, columns: &Columns, purpose: Purpose) -> Result<Row, DataError> {
    let (mut implied, label) =
        (implied_names(columns), fold(columns.label.as_deref().unwrap_or(IMPLIED_LABEL)));
    let named =
        implied.iter().map(String::as_str).chain(columns.fields.iter().map(|field| field.name()));
    let known: HashSet<String> = named.map(fold).chain([label.clone()]).collect();
    let known_cells =
        |row: &Row| row.cells.iter().filter(|cell| known.contains(&fold(cell))).count();
    if implied.is_empty() {
        return best_separator(path, columns, |row| row.is_widest && known_cells(row) > 0);
    }
    let is_header = |row: &Row| {
        let (known, fields) = (known_cells(row), columns.fields.len());
        row.is_widest && (2 * known > row.filled() || (1..=known).contains(&fields))
    };
    if let Some(header) = best_separator(path, columns, is_header).ok().filter(is_header) {
        return Ok(header);
    }
    let width = implied.len();
    let fits = |row: &Row| {
        // A separator at the end of every line adds a column, which gets no name.
        let is_whole = row.cells.get(width..).is_some_and(|rest| rest.is_empty() || rest == [""]);
        is_whole || purpose == Purpose::Predict && row.cells.len() + 1 == width
    };
    let first = best_separator(path, columns, fits)?;
    if !fits(&first) {
        let cells = first.cells;
        let problem = match columns.names.is_empty() {
            true => Problem::NotCriteo { cells },
            false => Problem::NamesDoNotFit { names: width, cells },
        };
        return Err(problem.in_file(path).at_line(first.line));
    }
    let (rule, at) = (LabelRule::new(columns), implied.iter().position(|name| fold(name) == label));
    let is_no_label =
        |cell: &String| !matches!(&**cell, "" | "?") && rule.is_positive(cell.as_bytes()).is_none();
    if purpose == Purpose::Predict
        && (first.cells.len() < width || at.is_some_and(|at| is_no_label(&first.cells[at])))
    {
        if first.cells.get(width - 1).is_some_and(|last| !last.is_empty()) {
            return Err(Problem::LabelExpected { cells: first.cells }
                .in_file(path)
                .at_line(first.line));
        }
        implied.retain(|name| fold(name) != label);
    }
    implied.resize(first.cells.len(), String::new());
    Ok(Row { preamble: first.titles, is_implied: true, cells: implied, ..first })
}

/// Searches with each separator, and keeps the widest row that fits, or else the widest.
fn best_separator(
    path: &Path,
    columns: &Columns,
    fits: impl Fn(&Row) -> bool,
) -> Result<Row, DataError> {
    let given = columns.separator.and_then(|given| u8::try_from(given).ok());
    // With the wrong separator good quotes can look bad, so an error counts only if nothing fits.
    let merit = |found: &Result<Row, DataError>| match found {
        Ok(row) if fits(row) => {
            (2 + u8::from(Some(row.separator) == given && row.filled() > 1), row.cells.len())
        }
        Err(_) => (1, 0),
        Ok(row) => (0, row.cells.len()),
    };
    let found = SEPARATORS.into_iter().chain(given).map(|separator| search(path, separator, &fits));
    found.max_by_key(merit).expect("there is at least one separator")
}

/// The first row that `fits` and is no title, or else the widest.
fn search(path: &Path, separator: u8, fits: impl Fn(&Row) -> bool) -> Result<Row, DataError> {
    let mut records = Records::open(path, separator)?;
    let (mut widest, mut titles) = (None::<Row>, 0);
    for preamble in 1..=HEADER_SEARCH_ROWS {
        let Some(record) = records.next()? else { break };
        let (cells, line) = (record.to_strings(), record.line);
        let mut row =
            Row { separator, preamble, cells, line, is_widest: false, titles, is_implied: false };
        row.is_widest = widest.as_ref().is_none_or(|widest| row.filled() > widest.filled());
        if row.may_be_title() {
            titles += usize::from(titles + 1 == preamble);
        } else if fits(&row) {
            return Ok(row);
        }
        if row.is_widest {
            widest = Some(row);
        }
    }
    widest.ok_or_else(|| Problem::Empty.in_file(path))
}
