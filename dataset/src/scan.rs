//! Reads files from start to end, for a trained model to score.

use std::ops::ControlFlow;
use std::path::PathBuf;

use crate::batching::{Batch, BatchBuilder, EncodedRows, RowDecoder, RowShape};
use crate::columns::{Columns, Purpose};
use crate::error::{DataError, Problem, quote};
use crate::files::{DataFile, Input, RowBuffer, SkippedRows, expand, resolve};
use crate::formats::Rows;
use crate::header::Format;
use crate::loading::{Readers, copy_pipes};
use crate::scratch::ScratchFile;

const CHUNK_ROWS: usize = 2048;
const CHUNK_BYTES: usize = 1 << 19;

/// Files whose columns and first rows fit a model.
pub struct Scan {
    pub(crate) columns: Columns,
    inputs: Vec<Input>,
    purpose: Purpose,
    warnings: Vec<String>,
    _copies_of_pipes: Vec<ScratchFile>,
}

/// Consecutive rows of one file.
pub struct Chunk {
    /// The good ones.
    pub batch: Batch,
    /// All of them, good or bad.
    pub rows: Vec<InputRow>,
}

pub struct InputRow {
    /// Whether it is in the batch.
    pub is_good: bool,
    /// The cells of the columns to keep.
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
        Scan::of_inputs(expand(paths)?, columns, purpose)
    }

    /// For the Parquet file at `location`, into which a data frame has been written.
    pub fn of_frame(location: PathBuf, columns: &Columns) -> Result<Scan, DataError> {
        let bytes = location.metadata().map_err(|why| Problem::Io(why).in_file(&location))?.len();
        Scan::of_inputs(vec![Input::named("the frame", location, bytes)], columns, Purpose::Predict)
    }

    fn of_inputs(
        mut inputs: Vec<Input>,
        columns: &Columns,
        purpose: Purpose,
    ) -> Result<Scan, DataError> {
        let columns = resolve(&inputs, &[], columns)?;
        columns.check_allow_unseen()?;
        let copies = copy_pipes(inputs.iter_mut(), &Readers::alone(), &columns.flags)?;
        let mut warnings = Vec::new();
        let mut has_rows = false;
        for input in &inputs {
            let (file, rows) = DataFile::open(input, &columns, purpose)?;
            has_rows |= file.check_first_rows(rows)?;
            if warnings.is_empty() {
                warnings = assumptions(&file, &columns);
            }
        }
        // A job that writes many parts leaves some with no rows.
        if !has_rows {
            return Err(Problem::NoRows.in_file(inputs[0].path()));
        }
        Ok(Scan { columns, inputs, purpose, warnings, _copies_of_pipes: copies })
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Gives `take` all rows, in their order.
    pub fn for_each<E: From<DataError>>(
        &self,
        mut take: impl FnMut(Chunk) -> Result<(), E>,
    ) -> Result<IgnoredRows, E> {
        self.read(&self.columns, |chunk| take(chunk).map(ControlFlow::Continue))
    }

    /// Reads with these `columns`, until `take` has had enough.
    pub(crate) fn read<E: From<DataError>>(
        &self,
        columns: &Columns,
        mut take: impl FnMut(Chunk) -> Result<ControlFlow<()>, E>,
    ) -> Result<IgnoredRows, E> {
        let mut ignored = IgnoredRows::default();
        for input in &self.inputs {
            let has_had_enough = input.while_unchanged(|| {
                let (file, mut rows) = DataFile::open(input, columns, self.purpose)?;
                while let Some(chunk) = read_chunk(&file, columns, &mut rows, &mut ignored.skipped)?
                {
                    if take(chunk)?.is_break() {
                        return Ok::<_, E>(true);
                    }
                }
                ignored.empty_rows += rows.empty_rows();
                Ok(false)
            })?;
            if has_had_enough {
                break;
            }
        }
        Ok(ignored)
    }
}

/// Not generic, so that the loop over rows is compiled in this crate, beside what it inlines.
fn read_chunk(
    file: &DataFile,
    columns: &Columns,
    reader: &mut Rows,
    skipped: &mut SkippedRows,
) -> Result<Option<Chunk>, DataError> {
    let shape = RowShape::of(columns);
    let decoder = RowDecoder::new(columns);
    let mut examples = BatchBuilder::new(columns);
    let mut encoded = EncodedRows::default();
    let mut buffer = RowBuffer::default();
    let mut rows = Vec::new();
    let mut bytes = 0;
    while rows.len() < CHUNK_ROWS
        && bytes < CHUNK_BYTES
        && let Some(record) = reader.next().transpose()
    {
        let mut kept = vec![Vec::new(); file.layout.kept.len()];
        encoded.clear();
        let result = record.and_then(|record| {
            let cells = file.cells(&record, &mut buffer);
            bytes += cells.row().len();
            for (text, &column) in kept.iter_mut().zip(&file.layout.kept) {
                if column < cells.len() {
                    text.extend(cells.get(column));
                }
            }
            file.encode(record.line, cells, &mut encoded)
        });
        rows.push(InputRow { is_good: result.is_ok(), kept });
        match result {
            Ok(()) => decoder.decode(encoded.last(shape), &mut examples),
            Err(error) if file.may_skip(&error) => skipped.add(&error),
            Err(error) => return Err(error),
        }
    }
    Ok((!rows.is_empty()).then(|| Chunk { batch: examples.into_batch(), rows }))
}

/// What had to be assumed about columns that the file does not name.
fn assumptions(file: &DataFile, columns: &Columns) -> Vec<String> {
    let header = &file.layout.header;
    let path = file.input.path();
    let label = columns.label.as_deref().unwrap_or_default();
    match header.format {
        Format::Delimited { has_header: false, .. } if header.column(label).is_none() => {
            vec![format!(
                "{path:?}: it has no header and one column fewer than in training, so {} is taken \
                 to be absent; if another is, pass --columns",
                quote(label)
            )]
        }
        Format::JsonLines { keys, rows } => {
            let warning = |key: &String| {
                format!(
                    "{path:?}: none of the first {rows} rows has the key {}, which is taken to be null",
                    quote(key)
                )
            };
            header.names[keys..header.width].iter().map(warning).collect()
        }
        _ => Vec::new(),
    }
}
