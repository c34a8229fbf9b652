//! Delimited text files as one table: checked, counted once, then read once for each pass.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_64;

use super::Columns;
use super::batches::{Examples, RowSource};
use super::cells::{Record, to_string};
use super::error::{DataError, Problem};
use super::layout::{Header, Layout, Schema};
use super::records::Records;
use super::tokens::{Field, FieldKind, LabelRule};

/// How many rows of each file are encoded on opening, so that a wrong flag fails at once.
const TRIAL_ROWS: usize = 100;

/// The training files, then the test file if there is one.
#[derive(Debug)]
pub(super) struct Files {
    schema: Schema,
    labels: LabelRule,
    files: Vec<TextFile>,
}

#[derive(Debug)]
struct TextFile {
    path: PathBuf,
    stamp: Stamp,
    layout: Layout,
    /// The row numbers of the whole table that this file holds. Set by [`Files::count`].
    rows: Range<u64>,
}

/// What the counting pass found.
#[derive(Default)]
pub(super) struct Census {
    pub(super) rows: u64,
    pub(super) last_file_rows: u64,
    pub(super) first_positive: Option<u64>,
    /// A hash of all rows' text in their order, and the same without the last file.
    pub(super) hash: u64,
    pub(super) hash_before_last_file: u64,
}

/// Tells one version of a file from another.
#[derive(Debug, PartialEq)]
struct Stamp {
    bytes: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    /// Does not open the file, because opening a pipe can block for ever.
    fn of(path: &Path) -> Result<Stamp, DataError> {
        match path.metadata() {
            Ok(file) if file.is_file() => {
                Ok(Stamp { bytes: file.len(), modified: file.modified().ok() })
            }
            Ok(other) if other.is_dir() => Err(Problem::Directory.in_file(path)),
            Ok(_) => Err(Problem::NotAFile.in_file(path)),
            Err(error) => Err(Problem::Io(error).in_file(path)),
        }
    }
}

impl Files {
    /// Reads only the start of each file.
    pub(super) fn open(
        train: &[PathBuf],
        test: Option<&Path>,
        columns: &Columns,
    ) -> Result<Files, DataError> {
        let first = train.first().ok_or(Problem::NoFiles)?;
        let paths = || train.iter().map(PathBuf::as_path).chain(test);
        let stamps: Vec<Stamp> = paths().map(Stamp::of).collect::<Result<_, _>>()?;
        let headers: Vec<Header> =
            paths().map(|path| Header::read(path, columns)).collect::<Result<_, _>>()?;
        let schema = Schema::new(first, &headers, columns)?;
        let labels = LabelRule::new(&columns.positive);
        let mut table = Files { schema, labels, files: Vec::new() };
        for ((path, stamp), header) in paths().zip(stamps).zip(headers) {
            let layout = table.schema.locate(path, header)?;
            let file = TextFile { path: path.to_owned(), stamp, layout, rows: 0..0 };
            table.try_first_rows(&file)?;
            table.files.push(file);
        }
        Ok(table)
    }

    pub(super) fn fields(&self) -> &[Field] {
        &self.schema.fields
    }

    /// The label's column, and the labels that were named as positive.
    pub(super) fn describe_label(&self) -> String {
        let layout = &self.files[0].layout;
        let name = layout.header.names[layout.label_column].to_lowercase();
        [name]
            .iter()
            .chain(&self.labels.positive)
            .map(String::as_str)
            .collect::<Vec<_>>()
            .join(" = ")
    }

    fn try_first_rows(&self, file: &TextFile) -> Result<(), DataError> {
        let mut records = file.records()?;
        let (mut scratch, mut discarded) = (Vec::new(), Examples::new(self.fields()));
        for row in 0..TRIAL_ROWS {
            match records.next()? {
                Some(record) => self.encode(file, &record, &mut scratch, &mut discarded)?,
                None if row == 0 => return Err(Problem::NoRows.in_file(&file.path)),
                None => break,
            }
        }
        Ok(())
    }

    /// Counts the rows. Widths and labels can be checked without splitting, and a bad one is
    /// better found now than after an hour's training.
    pub(super) fn count(&mut self) -> Result<Census, DataError> {
        let mut census = Census::default();
        for file in &mut self.files {
            let first_row = census.rows;
            census.hash_before_last_file = census.hash;
            let counted = file.count(&self.labels, &mut census);
            file.check_unchanged().and(counted)?;
            file.rows = first_row..census.rows;
            census.last_file_rows = census.rows - first_row;
        }
        Ok(census)
    }

    /// The error for a `--positive` that no training row has, with labels that do occur.
    pub(super) fn positive_never_matches(&self) -> Result<DataError, DataError> {
        let file = &self.files[0];
        let mut records = file.records()?;
        let mut seen = Vec::new();
        for _ in 0..TRIAL_ROWS {
            let Some(record) = records.next()? else { break };
            let label = to_string(file.label_cell(&record)?);
            if !seen.contains(&label) {
                seen.push(label);
            }
        }
        let problem =
            Problem::PositiveNeverMatches { positive: self.labels.positive.clone(), seen };
        let column = file.layout.label_column;
        Ok(problem.in_file(&file.path).at_column(column, &file.layout.header.names[column]))
    }

    pub(super) fn pass(&self) -> Pass<'_> {
        Pass { table: self, open: None, next_row: 0, scratch: Vec::new() }
    }

    fn encode(
        &self,
        file: &TextFile,
        record: &Record,
        scratch: &mut Vec<u32>,
        examples: &mut Examples,
    ) -> Result<(), DataError> {
        let cells = record.split(scratch);
        file.check_width(record, cells.len())?;
        let positive =
            file.is_positive(&self.labels, record, cells.get(file.layout.label_column))?;
        examples.push_label(positive);
        for run in &file.layout.runs {
            let fields = &self.schema.fields[run.fields.clone()];
            let texts = fields.iter().zip(cells.range(run.columns.clone()));
            match run.kind {
                FieldKind::Id => examples.push_singles(texts.map(|(field, text)| field.id(text))),
                FieldKind::Numeric => {
                    let mut bad = None;
                    examples.push_singles(texts.enumerate().map(|(index, (field, text))| {
                        field.numeric_id(text).unwrap_or_else(|| {
                            bad.get_or_insert(run.columns.start + index);
                            0
                        })
                    }));
                    if let Some(column) = bad {
                        let problem = Problem::BadNumber { text: to_string(cells.get(column)) };
                        return Err(file.error(record, column, problem));
                    }
                }
                FieldKind::Multi => {
                    texts.for_each(|(field, text)| examples.push_bag(field.member_ids(text)));
                }
            }
        }
        Ok(())
    }
}

impl TextFile {
    /// The records from the first row on.
    fn records(&self) -> Result<Records<'_>, DataError> {
        let mut records = Records::open(&self.path, self.layout.header.separator)?;
        for _ in 0..self.layout.header.preamble {
            records.next()?;
        }
        Ok(records)
    }

    fn count(&self, labels: &LabelRule, census: &mut Census) -> Result<(), DataError> {
        let mut records = self.records()?;
        while let Some(record) = records.next()? {
            if self.is_positive(labels, &record, self.label_cell(&record)?)? {
                census.first_positive.get_or_insert(census.rows);
            }
            census.hash = xxh3_64(record.text())
                ^ census.hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
            census.rows += 1;
        }
        Ok(())
    }

    #[inline]
    fn label_cell<'a>(&self, record: &Record<'a>) -> Result<&'a [u8], DataError> {
        let width = record.width();
        self.check_width(record, width)?;
        Ok(record.cell(self.layout.label_column, width))
    }

    #[inline]
    fn is_positive(
        &self,
        rule: &LabelRule,
        record: &Record,
        text: &[u8],
    ) -> Result<bool, DataError> {
        rule.is_positive(text).ok_or_else(|| {
            let problem = Problem::BadLabel { text: to_string(text) };
            self.error(record, self.layout.label_column, problem)
        })
    }

    #[inline]
    fn check_width(&self, record: &Record, found: usize) -> Result<(), DataError> {
        let expected = self.layout.header.names.len();
        if found == expected {
            return Ok(());
        }
        let problem =
            Problem::Width { found, expected, separator: self.layout.header.separator.into() };
        Err(self.error(record, found.min(expected), problem))
    }

    fn check_unchanged(&self) -> Result<(), DataError> {
        if Stamp::of(&self.path)? == self.stamp {
            Ok(())
        } else {
            Err(Problem::Changed.in_file(&self.path))
        }
    }

    #[cold]
    fn error(&self, record: &Record, column: usize, problem: Problem) -> DataError {
        let name = self.layout.header.names.get(column).map_or("", String::as_str);
        problem.in_file(&self.path).at_line(record.line).at_column(column, name)
    }
}

/// One reading of the table, which opens only the files that it needs.
pub(super) struct Pass<'a> {
    table: &'a Files,
    open: Option<(&'a TextFile, Records<'a>)>,
    /// The row that the open file gives next.
    next_row: u64,
    scratch: Vec<u32>,
}

impl RowSource for Pass<'_> {
    fn read(&mut self, row: u64, examples: &mut Examples) -> Result<(), DataError> {
        let (file, records) = match &mut self.open {
            Some(open) if open.0.rows.contains(&row) => open,
            _ => {
                self.check_unchanged()?;
                let files = &self.table.files;
                let file = &files[files.partition_point(|file| file.rows.end <= row)];
                file.check_unchanged()?;
                self.next_row = file.rows.start;
                self.open.insert((file, file.records()?))
            }
        };
        loop {
            let record = records.next()?.ok_or_else(|| Problem::Changed.in_file(&file.path))?;
            self.next_row += 1;
            if self.next_row > row {
                return self.table.encode(file, &record, &mut self.scratch, examples);
            }
        }
    }

    fn check_unchanged(&self) -> Result<(), DataError> {
        self.open.as_ref().map_or(Ok(()), |(file, _)| file.check_unchanged())
    }
}
