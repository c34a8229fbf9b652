//! The one counting pass, and the later passes that rely on its row numbers.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::data_file::DataFile;
use super::file_set::FileSet;
use super::skipped::SkippedRows;
use crate::batching::{BatchBuilder, RowSource};
use crate::error::{DataError, Problem};
use crate::formats::{Format, Rows};

/// What the files of `DATA` hold, without those of `--test`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Totals {
    pub(crate) rows: u64,
    /// Of the rows' text, in their order.
    pub(crate) hash: u64,
    /// These two are for the negative rows, then the positive.
    pub(crate) first_row: [Option<u64>; 2],
    pub(crate) weight: [f64; 2],
}

impl Totals {
    fn add_to_hash(&mut self, bytes: &[u8]) {
        self.hash = xxh3_64(bytes) ^ self.hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    }
}

#[derive(Debug)]
struct FileRows {
    /// The file's good rows, numbered within the whole table.
    rows: Range<u64>,
    /// The others, numbered among all rows of the file.
    bad_rows: Vec<u64>,
}

#[derive(Debug)]
pub(crate) struct RowIndex {
    pub(crate) table: FileSet,
    pub(crate) totals: Totals,
    pub(crate) test_rows: u64,
    pub(crate) skipped: SkippedRows,
    file_rows: Vec<FileRows>,
}

impl RowIndex {
    pub(crate) fn build(table: FileSet) -> Result<RowIndex, DataError> {
        let mut all = Totals::default();
        let mut totals = Totals::default();
        let mut skipped = SkippedRows::default();
        let mut file_rows = Vec::new();
        for (number, file) in table.files.iter().enumerate() {
            let first = all.rows;
            let counted = count(&table, file, &mut all, &mut skipped);
            // A change to the file explains whatever else went wrong.
            file.check_unchanged()?;
            file_rows.push(FileRows { rows: first..all.rows, bad_rows: counted? });
            if number + table.test_files < table.files.len() {
                totals = all.clone();
            }
        }
        Ok(RowIndex { table, test_rows: all.rows - totals.rows, totals, skipped, file_rows })
    }

    pub(crate) fn pass(&self) -> Pass<'_> {
        Pass { index: self, open: None, scratch: Vec::new() }
    }
}

/// Returns the bad rows. Widths, labels and weights can be checked without splitting, and a bad one is
/// better found now than after an hour's training. To skip rows, all workers must know all of them.
fn count(
    table: &FileSet,
    file: &DataFile,
    totals: &mut Totals,
    skipped: &mut SkippedRows,
) -> Result<Vec<u64>, DataError> {
    let columns = &table.columns;
    let mut bad_rows = Vec::new();
    let mut rows = if columns.skips_bad_rows { file.rows()? } else { file.target_rows()? };
    let mut scratch = Vec::new();
    let mut examples = BatchBuilder::new(&columns.fields);
    for row in 0.. {
        let Some(record) = rows.next().transpose() else { break };
        let result = record.and_then(|record| {
            if columns.skips_bad_rows {
                examples.reset(1);
                file.encode(columns, &record, record.split(&mut scratch), &mut examples)?;
            }
            file.target(&record).inspect(|_| totals.add_to_hash(record.text()))
        });
        match result {
            Ok((is_positive, weight)) => {
                totals.first_row[usize::from(is_positive)].get_or_insert(totals.rows);
                totals.weight[usize::from(is_positive)] += f64::from(weight);
                totals.rows += 1;
            }
            Err(error) if table.may_skip(&error) => {
                skipped.add(&error);
                bad_rows.push(row);
            }
            Err(error) => return Err(error),
        }
    }
    if let Format::Parquet { .. } = file.layout.header.format {
        // It stands for the columns that were not read.
        totals.add_to_hash(&file.version.bytes.to_le_bytes());
    }
    Ok(bad_rows)
}

/// One reading of the table, which opens only the files that it needs.
pub(crate) struct Pass<'a> {
    index: &'a RowIndex,
    open: Option<OpenFile<'a>>,
    scratch: Vec<u32>,
}

struct OpenFile<'a> {
    file: &'a DataFile,
    reader: Rows<'a>,
    /// The good rows that are still to come.
    rows: Range<u64>,
    bad_rows: &'a [u64],
    /// How many rows have been passed, good or bad.
    passed: u64,
}

impl RowSource for Pass<'_> {
    fn read(&mut self, row: u64, examples: &mut BatchBuilder) -> Result<(), DataError> {
        let RowIndex { table, file_rows, .. } = self.index;
        let open = match &mut self.open {
            Some(open) if open.rows.contains(&row) => open,
            _ => {
                self.check_unchanged()?;
                let number = file_rows.partition_point(|file| file.rows.end <= row);
                let file = &table.files[number];
                let FileRows { rows, bad_rows } = &file_rows[number];
                file.check_unchanged()?;
                let reader = file.rows()?;
                self.open.insert(OpenFile { file, reader, rows: rows.clone(), bad_rows, passed: 0 })
            }
        };
        let changed = || Problem::Changed.in_file(&open.file.path);
        loop {
            let is_bad = open.bad_rows.first() == Some(&open.passed);
            open.bad_rows = &open.bad_rows[usize::from(is_bad)..];
            open.passed += 1;
            if !is_bad && open.rows.next() == Some(row) {
                let record = open.reader.next()?.ok_or_else(changed)?;
                let cells = record.split(&mut self.scratch);
                return open.file.encode(&table.columns, &record, cells, examples);
            }
            if !open.reader.skip()? {
                return Err(changed());
            }
        }
    }

    fn check_unchanged(&self) -> Result<(), DataError> {
        match &self.open {
            Some(open) => open.file.check_unchanged(),
            None => Ok(()),
        }
    }
}
