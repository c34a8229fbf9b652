//! Reads files once from start to end, for a trained model to score.

use std::path::PathBuf;

use super::batches::{Batch, Examples};
use super::files::Files;
use super::{Columns, DataError, Purpose, Skipped};

const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 1 << 19;

/// Files whose columns and first rows fit a model.
pub struct Scan(Files);

/// Consecutive rows of the input.
pub struct Chunk {
    /// The good ones.
    pub batch: Batch,
    /// For each, good or bad: whether it is in the batch, and the cells of `--keep`.
    pub rows: Vec<(bool, Vec<Vec<u8>>)>,
}

/// What a scan has passed over.
#[derive(Default)]
#[allow(missing_docs)]
pub struct Omissions {
    pub skipped: Skipped,
    /// Lines with separators and nothing else.
    pub empty_rows: u64,
}

impl Scan {
    /// `columns` are those that the model was saved with, and the flags of this command.
    pub fn open(paths: &[PathBuf], columns: &Columns, purpose: Purpose) -> Result<Scan, DataError> {
        Files::open(paths, purpose, None, columns).map(Scan)
    }

    /// What may be misread.
    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.0.warnings.values()
    }

    /// Gives `take` all rows, in their order.
    pub fn for_each<E: From<DataError>>(
        &self,
        mut take: impl FnMut(Chunk) -> Result<(), E>,
    ) -> Result<Omissions, E> {
        let (columns, mut omissions, mut scratch) =
            (&self.0.columns, Omissions::default(), Vec::new());
        for file in &self.0.files {
            let mut reader = file.rows()?;
            loop {
                let (mut examples, mut rows, mut bytes) =
                    (Examples::new(&columns.fields), Vec::new(), 0);
                while rows.len() < CHUNK_ROWS
                    && bytes < CHUNK_BYTES
                    && let Some(record) = reader.next().transpose()
                {
                    let mut kept = vec![Vec::new(); file.layout.kept.len()];
                    let outcome = record.and_then(|record| {
                        bytes += record.text().len();
                        let cells = record.split(&mut scratch);
                        let present = kept
                            .iter_mut()
                            .zip(&file.layout.kept)
                            .filter(|&(_, &column)| column < cells.len());
                        present.for_each(|(text, &column)| text.extend(cells.get(column)));
                        file.encode(columns, &record, cells, &mut examples)
                    });
                    rows.push((outcome.is_ok(), kept));
                    match outcome {
                        Err(error) if self.0.may_skip(&error) => omissions.skipped.add(&error),
                        outcome => outcome?,
                    }
                }
                if rows.is_empty() {
                    break;
                }
                take(Chunk { batch: examples.into_batch(), rows })?;
            }
            omissions.empty_rows += reader.empty_rows();
            file.check_unchanged()?;
        }
        Ok(omissions)
    }
}
