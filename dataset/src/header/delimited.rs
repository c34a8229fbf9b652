//! Searches delimited text for its separator and its header, real or implied.

use std::collections::HashSet;

use super::implied::{IMPLIED_LABEL, implied_names};
use crate::columns::{Columns, LabelRule, Purpose, normalize};
use crate::error::{DataError, Problem};
use crate::formats::Records;

/// Of two that fit equally well, the later wins. Ctrl-A is Hive's.
const SEPARATORS: [u8; 5] = *b"\x01|,;\t";
/// How many rows are searched for the header, which may have a title above it.
const HEADER_SEARCH_ROWS: usize = 10;

/// One of the first rows of delimited text.
pub(super) struct Row {
    pub(super) separator: u8,
    /// The records up to this one, and with it.
    preamble: usize,
    pub(super) cells: Vec<String>,
    pub(super) line: u64,
    /// Whether it has more filled cells than any row above it.
    is_widest: bool,
    /// The records at the file's start that look like a title.
    titles: usize,
    pub(super) is_implied: bool,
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

/// The names, with `records` left at the first row. Where no header fits, the caller finds what it lacks.
pub(super) fn header(
    records: &mut Records,
    columns: &Columns,
    purpose: Purpose,
) -> Result<Row, DataError> {
    let names = find_names(records, columns, purpose)?;
    records.rewind(Some(names.separator));
    for _ in 0..names.preamble {
        records.next()?;
    }
    Ok(names)
}

fn find_names(
    records: &mut Records,
    columns: &Columns,
    purpose: Purpose,
) -> Result<Row, DataError> {
    let path = records.path;
    let mut implied = implied_names(columns);
    let label = normalize(columns.label.as_deref().unwrap_or(IMPLIED_LABEL));
    let named =
        implied.iter().map(String::as_str).chain(columns.fields.iter().map(|field| field.name()));
    let known: HashSet<String> = named.map(normalize).chain([label.clone()]).collect();
    let known_cells =
        |row: &Row| row.cells.iter().filter(|cell| known.contains(&normalize(cell))).count();
    if implied.is_empty() {
        return best_separator(records, columns, known_cells, |row| {
            row.is_widest && known_cells(row) > 0
        });
    }
    let is_header = |row: &Row| {
        let known = known_cells(row);
        row.is_widest && (2 * known > row.filled() || (1..=known).contains(&columns.fields.len()))
    };
    if let Some(header) =
        best_separator(records, columns, known_cells, is_header).ok().filter(is_header)
    {
        return Ok(header);
    }
    let width = implied.len();
    let fits = |row: &Row| {
        // A separator at the end of every line adds a column, which gets no name.
        let is_whole = row.cells.get(width..).is_some_and(|rest| rest.is_empty() || rest == [""]);
        is_whole || purpose == Purpose::Predict && row.cells.len() + 1 == width
    };
    let first = best_separator(records, columns, |_| 0, fits)?;
    if !fits(&first) {
        let cells = first.cells;
        let problem = match columns.names.is_empty() {
            true => Problem::NotCriteo { expected: width, cells },
            false => Problem::NamesDoNotFit { names: width, cells },
        };
        return Err(problem.in_file(path).at_line(first.line));
    }
    let rule = LabelRule::new(columns);
    let at = implied.iter().position(|name| normalize(name) == label);
    let is_no_label =
        |cell: &String| !matches!(&**cell, "" | "?") && rule.is_positive(cell.as_bytes()).is_none();
    if purpose == Purpose::Predict
        && (first.cells.len() < width || at.is_some_and(|at| is_no_label(&first.cells[at])))
    {
        if first.cells.get(width - 1).is_some_and(|last| !last.is_empty()) {
            let problem = Problem::LabelExpected { cells: first.cells };
            return Err(problem.in_file(path).at_line(first.line));
        }
        implied.retain(|name| normalize(name) != label);
    }
    implied.resize(first.cells.len(), String::new());
    Ok(Row { preamble: first.titles, is_implied: true, cells: implied, ..first })
}

/// Searches with each separator, and keeps the row that fits with the most known names and then
/// the most cells, or else the widest.
fn best_separator(
    records: &mut Records,
    columns: &Columns,
    known_cells: impl Fn(&Row) -> usize,
    fits: impl Fn(&Row) -> bool,
) -> Result<Row, DataError> {
    let given = columns.separator.and_then(|given| u8::try_from(given).ok());
    // With the wrong separator good quotes can look bad, so an error counts only if nothing fits.
    let score = |found: &Result<Row, DataError>| match found {
        Ok(row) if fits(row) => (
            2 + u8::from(Some(row.separator) == given && row.filled() > 1),
            known_cells(row),
            row.cells.len(),
        ),
        Err(_) => (1, 0, 0),
        Ok(row) => (0, 0, row.cells.len()),
    };
    let found =
        SEPARATORS.into_iter().chain(given).map(|separator| search(records, separator, &fits));
    found.max_by_key(score).expect("there is at least one separator")
}

/// The first row that `fits` and is no title, or else the widest.
fn search(
    records: &mut Records,
    separator: u8,
    fits: impl Fn(&Row) -> bool,
) -> Result<Row, DataError> {
    records.rewind(Some(separator));
    let mut widest: Option<Row> = None;
    let mut titles = 0;
    for preamble in 1..=HEADER_SEARCH_ROWS {
        let Some(record) = records.next()? else { break };
        let cells = record.to_strings();
        let line = record.line;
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
    widest.ok_or_else(|| Problem::Empty.in_file(records.path))
}
