//! Finds a file's separator and header, and matches its columns to the flags.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use super::Columns;
use super::error::{DataError, Problem};
use super::records::Records;
use super::tokens::{Field, FieldKind, fold};

pub(super) const MAX_COLUMNS: usize = 4096;
pub(super) const CRITEO_COLUMNS: usize = 1 + CRITEO_COUNTS + CRITEO_IDS;
const CRITEO_COUNTS: usize = 13;
const CRITEO_IDS: usize = 26;
const CRITEO_LABEL: &str = "label";
const SEPARATORS: [u8; 3] = *b",;\t";
/// How many rows are searched for the header, which may have a title above it.
const HEADER_SEARCH_ROWS: usize = 10;

/// The names of a file's columns, and how to get to its rows.
#[derive(Debug)]
pub(super) struct Header {
    pub(super) separator: u8,
    /// The records before the first row.
    pub(super) preamble: usize,
    pub(super) names: Vec<String>,
    line: u64,
    /// From folded name to column. Columns with no name, such as pandas' index, are never read.
    by_name: HashMap<String, usize>,
}

impl Header {
    pub(super) fn read(path: &Path, columns: &Columns) -> Result<Header, DataError> {
        let mut header = match &columns.label {
            Some(label) => Header::find(path, label)?,
            None => Header::criteo(path)?,
        };
        if header.names.len() > MAX_COLUMNS {
            return Err(header.error(path, Problem::TooManyColumns { found: header.names.len() }));
        }
        for (column, name) in header.names.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            if let Some(first) = header.by_name.insert(fold(name), column) {
                let problem = Problem::DuplicateColumn { first: first + 1 };
                return Err(header.error(path, problem).at_column(column, name));
            }
        }
        Ok(header)
    }

    /// The header is the first row that has the label's name and is wider than all above it.
    fn find(path: &Path, label: &str) -> Result<Header, DataError> {
        let key = fold(label);
        let has_label = |header: &Header| header.names.iter().any(|name| fold(name) == key);
        let header = best_separator(path, HEADER_SEARCH_ROWS, has_label)?;
        if has_label(&header) { Ok(header) } else { Err(header.unknown(path, "--label", label)) }
    }

    fn criteo(path: &Path) -> Result<Header, DataError> {
        // A separator at the end of every line adds a column, which gets no name.
        let fits = |row: &Header| {
            row.names.get(CRITEO_COLUMNS..).is_some_and(|rest| rest.is_empty() || rest == [""])
        };
        let first_row = best_separator(path, 1, fits)?;
        if !fits(&first_row) {
            let problem = Problem::NotCriteo { cells: first_row.names.clone() };
            return Err(first_row.error(path, problem));
        }
        let ids = (1..=CRITEO_IDS).map(|number| format!("C{number}"));
        let names = [CRITEO_LABEL.to_owned()].into_iter().chain(criteo_counts()).chain(ids);
        let names = names.chain([String::new()]).take(first_row.names.len()).collect();
        Ok(Header { preamble: 0, names, ..first_row })
    }

    /// The first of `rows` rows that is wider than all above it and `fits`, or else the widest.
    fn search(
        path: &Path,
        separator: u8,
        rows: usize,
        fits: impl Fn(&Header) -> bool,
    ) -> Result<Header, DataError> {
        let mut records = Records::open(path, separator)?;
        let mut widest: Option<Header> = None;
        for preamble in 1..=rows {
            let Some(record) = records.next()? else { break };
            let (names, line) = (record.to_strings(), record.line);
            let row = Header { separator, preamble, names, line, by_name: HashMap::new() };
            if widest.as_ref().is_none_or(|widest| row.filled() > widest.filled()) {
                // A title may be the label's name and nothing else.
                if row.filled() > 1 && fits(&row) {
                    return Ok(row);
                }
                widest = Some(row);
            }
        }
        widest.ok_or_else(|| Problem::Empty.in_file(path))
    }

    fn filled(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }

    fn column(&self, name: &str) -> Option<usize> {
        self.by_name.get(&fold(name)).copied()
    }

    fn error(&self, path: &Path, problem: Problem) -> DataError {
        problem.in_file(path).at_line(self.line)
    }

    fn unknown(&self, path: &Path, flag: &'static str, name: &str) -> DataError {
        let (name, columns) = (name.to_owned(), self.names.clone());
        self.error(path, Problem::UnknownColumn { flag, name, columns })
    }
}

/// Searches with each separator, and keeps the widest row that fits, or else the widest.
fn best_separator(
    path: &Path,
    rows: usize,
    fits: impl Fn(&Header) -> bool,
) -> Result<Header, DataError> {
    // With the wrong separator good quotes can look bad, so an error counts only if nothing fits.
    let merit = |found: &Result<Header, DataError>| match found {
        Ok(header) if fits(header) => (2, header.names.len()),
        Err(_) => (1, 0),
        Ok(header) => (0, header.names.len()),
    };
    let found = SEPARATORS.iter().map(|&separator| Header::search(path, separator, rows, &fits));
    found.max_by_key(merit).expect("there is at least one separator")
}

fn criteo_counts() -> impl Iterator<Item = String> {
    (1..=CRITEO_COUNTS).map(|number| format!("I{number}"))
}

/// The label and the fields, which the first file fixes for all files.
#[derive(Debug)]
pub(super) struct Schema {
    label: String,
    dropped: Vec<String>,
    /// Single fields in the first file's order, then multi fields.
    pub(super) fields: Vec<Field>,
}

/// Where one file keeps the columns of a [`Schema`].
#[derive(Debug)]
pub(super) struct Layout {
    pub(super) header: Header,
    pub(super) label_column: usize,
    /// All fields, in order.
    pub(super) runs: Vec<Run>,
}

/// Fields of one kind that are neighbours in both the schema and the file, and so can be encoded
/// in one tight loop. Criteo's layout is two runs.
#[derive(Debug)]
pub(super) struct Run {
    pub(super) kind: FieldKind,
    pub(super) fields: Range<usize>,
    pub(super) columns: Range<usize>,
}

impl Schema {
    /// `headers` are those of all files, and `path` is the first file's.
    pub(super) fn new(
        path: &Path,
        headers: &[Header],
        columns: &Columns,
    ) -> Result<Schema, DataError> {
        let first = &headers[0];
        let label = columns.label.as_deref().unwrap_or(CRITEO_LABEL);
        let mut flag_of = HashMap::from([(fold(label), "--label")]);
        for (flag, names, searched) in [
            ("--drop", &columns.drop, headers),
            ("--numeric", &columns.numeric, &headers[..1]),
            ("--multi", &columns.multi, &headers[..1]),
        ] {
            for name in names {
                if searched.iter().all(|header| header.column(name).is_none()) {
                    return Err(first.unknown(path, flag, name));
                }
                if let Some(other) = flag_of.insert(fold(name), flag).filter(|&other| other != flag)
                {
                    let name = name.clone();
                    return Err(
                        Problem::ConflictingFlags { name, first: other, second: flag }.into()
                    );
                }
            }
        }
        if columns.label.is_none() {
            for name in criteo_counts() {
                flag_of.entry(fold(&name)).or_insert("--numeric");
            }
        }
        let field = |name: &String| match flag_of.get(&fold(name)).copied() {
            None if !name.is_empty() => Some(Field::new(name, FieldKind::Id)),
            Some("--numeric") => Some(Field::new(name, FieldKind::Numeric)),
            Some("--multi") => Some(Field::new(name, FieldKind::Multi)),
            _ => None,
        };
        let mut fields: Vec<Field> = first.names.iter().filter_map(field).collect();
        if fields.is_empty() {
            return Err(first.error(path, Problem::NoFields));
        }
        fields.sort_by_key(|field| field.kind() == FieldKind::Multi);
        Ok(Schema { label: label.to_owned(), dropped: columns.drop.clone(), fields })
    }

    /// Matches a file's columns by name, so their order may differ from file to file.
    pub(super) fn locate(&self, path: &Path, header: Header) -> Result<Layout, DataError> {
        let find = |name: &str| {
            let missing = || header.error(path, Problem::MissingColumn { name: name.to_owned() });
            header.column(name).ok_or_else(missing)
        };
        let label_column = find(&self.label)?;
        let field_columns: Vec<usize> =
            self.fields.iter().map(|field| find(field.name())).collect::<Result<_, _>>()?;
        let mut known: Vec<bool> = header.names.iter().map(String::is_empty).collect();
        let dropped = self.dropped.iter().filter_map(|name| header.column(name));
        for column in dropped.chain([label_column]).chain(field_columns.iter().copied()) {
            known[column] = true;
        }
        if let Some(extra) = known.iter().position(|&known| !known) {
            let error = header.error(path, Problem::ExtraColumn);
            return Err(error.at_column(extra, &header.names[extra]));
        }
        Ok(Layout { header, label_column, runs: self.runs(&field_columns) })
    }

    fn runs(&self, field_columns: &[usize]) -> Vec<Run> {
        let mut runs: Vec<Run> = Vec::new();
        for (field, &column) in field_columns.iter().enumerate() {
            let kind = self.fields[field].kind();
            match runs.last_mut() {
                Some(run) if run.kind == kind && run.columns.end == column => {
                    run.fields.end += 1;
                    run.columns.end += 1;
                }
                _ => runs.push(Run { kind, fields: field..field + 1, columns: column..column + 1 }),
            }
        }
        runs
    }
}
