//! The one counting pass, and the later passes that rely on its row numbers.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

use super::batches::{Examples, RowSource};
use super::error::{DataError, Problem};
use super::file::DataFile;
use super::files::Files;
use super::formats::{Format, Rows};
use super::skipped::Skipped;

/// What the files of `DATA` hold, without those of `--test`.
#[derive(Clone, Debug, Default)]
pub(super) struct Totals {
    pub(super) rows: u64,
    /// Of the rows' text, in their order.
    pub(super) hash: u64,
    /// These two are for the negative rows, then the positive.
    pub(super) first_row: [Option<u64>; 2],
    pub(super) weight: [f64; 2],
}

impl Totals {
    fn mix(&mut self, bytes: &[u8]) {
        self.hash = xxh3_64(bytes) ^ self.hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    }
}

#[derive(Debug)]
struct Extent {
    /// The file's good rows, numbered within the whole table.
    rows: Range<u64>,
    /// The others, numbered among all rows of the file.
    bad_rows: Vec<u64>,
}

#[derive(Debug)]
pub(super) struct Census {
    pub(super) table: Files,
    pub(super) totals: Totals,
    pub(super) test_rows: u64,
    pub(super) skipped: Skipped,
    extents: Vec<Extent>,
}

impl Census {
    pub(super) fn take(table: Files) -> Result<Census, DataError> {
        let (mut all, mut totals, mut skipped, mut extents) =
            (Totals::default(), Totals::default(), Skipped::default(), Vec::new());
        for (number, file) in table.files.iter().enumerate() {
            let first = all.rows;
            let counted = count(&table, file, &mut all, &mut skipped);
            extents.push(Extent {
                bad_rows: file.check_unchanged().and(counted)?,
                rows: first..all.rows,
            });
            if number + table.test_files < table.files.len() {
                totals = all.clone();
            }
        }
        Ok(Census { table, test_rows: all.rows - totals.rows, totals, skipped, extents })
    }

    pub(super) fn pass(&self) -> Pass<'_> {
        Pass { census: self, open: None, scratch: Vec::new() }
    }
}

/// Returns the bad rows. Widths, labels and weights can be checked without splitting, and a bad one is
/// better found now than after an hour's training. To skip rows, all workers must know all of them.
fn count(
    table: &Files,
    file: &DataFile,
    totals: &mut Totals,
    skipped: &mut Skipped,
) -> Result<Vec<u64>, DataError> {
    let (columns, mut bad_rows) = (&table.columns, Vec::new());
    let mut rows = if columns.skips_bad_rows { file.rows()? } else { file.outcome_rows()? };
    let (mut scratch, mut examples) = (Vec::new(), Examples::new(&columns.fields));
    for row in 0.. {
        let Some(record) = rows.next().transpose() else { break };
        let outcome = record.and_then(|record| {
            if columns.skips_bad_rows {
                examples.reset(1);
                file.encode(columns, &record, record.split(&mut scratch), &mut examples)?;
            }
            file.outcome(&record).inspect(|_| totals.mix(record.text()))
        });
        match outcome {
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
        totals.mix(&file.stamp.bytes.to_le_bytes());
    }
    Ok(bad_rows)
}

/// One reading of the table, which opens only the files that it needs.
pub(super) struct Pass<'a> {
    census: &'a Census,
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
    fn read(&mut self, row: u64, examples: &mut Examples) -> Result<(), DataError> {
        let Census { table, extents, .. } = self.census;
        let open = match &mut self.open {
            Some(open) if open.rows.contains(&row) => open,
            _ => {
                self.check_unchanged()?;
                let number = extents.partition_point(|extent| extent.rows.end <= row);
                let (file, Extent { rows, bad_rows }) = (&table.files[number], &extents[number]);
                file.check_unchanged()?;
                self.open.insert(OpenFile {
                    file,
                    reader: file.rows()?,
                    rows: rows.clone(),
                    bad_rows,
                    passed: 0,
                })
            }
        };
        let changed = || Problem::Changed.in_file(&open.file.path);
        loop {
            let is_bad = open.bad_rows.first() == Some(&open.passed);
            open.bad_rows = &open.bad_rows[usize::from(is_bad)..];
            open.passed += 1;
            if !is_bad && open.rows.next() == Some(row) {
                let record = open.reader.next()?.ok_or_else(changed)?;
                return open.file.encode(
                    &table.columns,
                    &record,
                    record.split(&mut self.scratch),
                    examples,
                );
            }
            open.reader.skip()?.then_some(()).ok_or_else(changed)?;
        }
    }

    fn check_unchanged(&self) -> Result<(), DataError> {
        self.open.as_ref().map_or(Ok(()), |open| open.file.check_unchanged())
    }
}
