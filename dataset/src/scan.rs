//! Reads files once from start to end, for a trained model to score.

use std::path::PathBuf;

use crate::batching::{Batch, BatchBuilder};
use crate::columns::{Columns, Purpose};
use crate::error::DataError;
use crate::files::{DataFile, FileSet, SkippedRows};
use crate::formats::Rows;

const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 1 << 19;

/// Files whose columns and first rows fit a model.
pub struct Scan(FileSet);

/// Consecutive rows of the input.
pub struct Chunk {
    /// The good ones.
    pub batch: Batch,
    /// All of them, good or bad.
    pub rows: Vec<InputRow>,
}

pub struct InputRow {
    /// Whether it is in the batch.
    pub is_good: bool,
    /// The cells of `--keep`.
    pub kept: Vec<Vec<u8>>,
}

/// What a scan has passed over.
#[derive(Default)]
pub struct IgnoredRows {
    pub skipped: SkippedRows,
    /// Lines with separators and nothing else.
    pub empty_rows: u64,
}

impl Scan {
    /// `columns` are those that the model was saved with, and the flags of this command.
    pub fn open(paths: &[PathBuf], columns: &Columns, purpose: Purpose) -> Result<Scan, DataError> {
        FileSet::open(paths, purpose, None, columns).map(Scan)
    }

    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.0.warnings.values()
    }

    /// Gives `take` all rows, in their order.
    pub fn for_each<E: From<DataError>>(
        &self,
        mut take: impl FnMut(Chunk) -> Result<(), E>,
    ) -> Result<IgnoredRows, E> {
        let mut ignored = IgnoredRows::default();
        for file in &self.0.files {
            let mut reader = file.rows()?;
            while let Some(chunk) = self.read_chunk(file, &mut reader, &mut ignored.skipped)? {
                take(chunk)?;
            }
            ignored.empty_rows += reader.empty_rows();
            file.check_unchanged()?;
        }
        Ok(ignored)
    }

    /// Not generic, so that the loop over rows is compiled in this crate, beside what it inlines.
    fn read_chunk(
        &self,
        file: &DataFile,
        reader: &mut Rows,
        skipped: &mut SkippedRows,
    ) -> Result<Option<Chunk>, DataError> {
        let mut examples = BatchBuilder::new(&self.0.columns.fields);
        let mut rows = Vec::new();
        let mut scratch = Vec::new();
        let mut bytes = 0;
        while rows.len() < CHUNK_ROWS
            && bytes < CHUNK_BYTES
            && let Some(record) = reader.next().transpose()
        {
            let mut kept = vec![Vec::new(); file.layout.kept.len()];
            let result = record.and_then(|record| {
                bytes += record.text().len();
                let cells = record.split(&mut scratch);
                for (text, &column) in kept.iter_mut().zip(&file.layout.kept) {
                    if column < cells.len() {
                        text.extend(cells.get(column));
                    }
                }
                file.encode(&self.0.columns, &record, cells, &mut examples)
            });
            rows.push(InputRow { is_good: result.is_ok(), kept });
            match result {
                Err(error) if self.0.may_skip(&error) => skipped.add(&error),
                result => result?,
            }
        }
        Ok((!rows.is_empty()).then(|| Chunk { batch: examples.into_batch(), rows }))
    }
}
