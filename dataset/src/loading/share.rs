//! One worker's share of the files' bytes, which it parses into its scratch files.

use serde::{Deserialize, Serialize};

use super::readers::Readers;
use super::survey::Survey;
use crate::batching::{EncodedRows, Row, RowShape};
use crate::columns::{Columns, Purpose};
use crate::error::DataError;
use crate::files::{DataFile, Input, RowBuffer, SkippedRows};
use crate::formats::{Part, Rows, Stop};
use crate::scratch::{RowFiles, ScratchFile};

/// Less is not worth another worker's opening the file.
const MIN_SHARE_BYTES: u64 = 1 << 16;
/// Small enough to be still in the cache when it is written. The kernel is faster at whole such pieces.
const BUFFERED_WORDS: usize = 1 << 13;
const ROWS_BETWEEN_TICKS: u64 = 32;
/// So often, the columns whose type has become certain are no longer watched.
const ROWS_BETWEEN_REVIEWS: u64 = 4096;
const HASH_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;

/// The parts of worker number `place` of so many `workers`. In order, their shares are all the files.
pub(super) fn parts(inputs: &[Input], place: usize, workers: usize) -> Vec<(&Input, Part)> {
    let size = |input: &Input| input.bytes.max(1);
    let total: u64 = inputs.iter().map(size).sum();
    let workers = (total / MIN_SHARE_BYTES).clamp(1, workers as u64);
    let cut = |place: usize| (u128::from(total) * place as u128 / u128::from(workers)) as u64;
    let mut parts = Vec::new();
    let mut before = 0;
    for input in inputs {
        let file_bytes = size(input);
        let within = |place| cut(place).saturating_sub(before).min(file_bytes);
        let bytes = within(place)..within(place + 1);
        if !bytes.is_empty() {
            parts.push((input, Part { bytes, file_bytes, start: None }));
        }
        before += file_bytes;
    }
    parts
}

/// What some consecutive rows hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) rows: u64,
    /// The words of their lists.
    pub(crate) members: u64,
    /// A polynomial in the rows' hashes, so that it is the same however they were shared out.
    pub(crate) hash: u64,
    hash_factor: u64,
    /// These two are for the negative rows, then the positive.
    pub(crate) first_row: [Option<u64>; 2],
    pub(crate) weight: [f64; 2],
}

impl Default for Totals {
    fn default() -> Totals {
        Totals {
            rows: 0,
            members: 0,
            hash: 0,
            hash_factor: 1,
            first_row: [None; 2],
            weight: [0.0; 2],
        }
    }
}

impl Totals {
    #[inline]
    fn add(&mut self, row: Row) {
        let class = usize::from(row.is_positive());
        self.first_row[class].get_or_insert(self.rows);
        self.weight[class] += f64::from(row.weight());
        self.hash = self.hash.wrapping_mul(HASH_FACTOR).wrapping_add(row.hash());
        self.hash_factor = self.hash_factor.wrapping_mul(HASH_FACTOR);
        self.members += row.members.len() as u64;
        self.rows += 1;
    }

    pub(super) fn append(&mut self, later: &Totals) {
        for class in 0..2 {
            let first_later = later.first_row[class].map(|row| self.rows + row);
            self.first_row[class] = self.first_row[class].or(first_later);
            self.weight[class] += later.weight[class];
        }
        self.hash = self.hash.wrapping_mul(later.hash_factor).wrapping_add(later.hash);
        self.hash_factor = self.hash_factor.wrapping_mul(later.hash_factor);
        self.members += later.members;
        self.rows += later.rows;
    }
}

/// How many words a worker's scratch files hold.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Written {
    pub(super) records: u64,
    members: u64,
}

/// What a worker tells the others about its share.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Summary {
    pub(super) totals: Totals,
    pub(super) before: Written,
    /// The byte at which it began, if that was within plain text.
    pub(super) start: Option<u64>,
    pub(super) stop: Option<Stop>,
    /// Whether `start` and `stop` are in one file.
    pub(super) is_within_a_file: bool,
    pub(super) has_failed: bool,
    /// Whether a cell did not fit the type that was guessed for its column.
    pub(super) has_misfit: bool,
}

pub(super) struct Share<'a> {
    readers: &'a Readers<'a>,
    files: &'a RowFiles,
    columns: &'a Columns,
    encoded: EncodedRows,
    pub(super) summary: Summary,
    pub(super) written: Written,
    /// While the types are guesses.
    pub(super) survey: Option<Survey>,
    pub(super) failure: Option<DataError>,
    skipped_rows: u64,
    first_skipped: Vec<DataError>,
    /// How many of those have lines that count from `summary.start`, and whether `failure` has.
    skipped_after_start: usize,
    fails_after_start: bool,
}

impl<'a> Share<'a> {
    pub(super) fn new(
        readers: &'a Readers<'a>,
        files: &'a RowFiles,
        written: Written,
        columns: &'a Columns,
        survey: Option<Survey>,
    ) -> Self {
        Share {
            readers,
            files,
            columns,
            encoded: EncodedRows { earlier_members: written.members, ..EncodedRows::default() },
            summary: Summary { before: written, ..Summary::default() },
            written,
            survey,
            failure: None,
            skipped_rows: 0,
            first_skipped: Vec::new(),
            skipped_after_start: 0,
            fails_after_start: false,
        }
    }

    /// A failure is kept, because it may only come of a start inside a quoted cell.
    pub(super) fn read(&mut self, parts: &[(&Input, Part)], purpose: Purpose) {
        self.failure = self.read_parts(parts, purpose).err();
        self.summary.has_failed = self.failure.is_some();
    }

    fn read_parts(&mut self, parts: &[(&Input, Part)], purpose: Purpose) -> Result<(), DataError> {
        for (place, (input, part)) in parts.iter().enumerate() {
            let result = input.while_unchanged(|| self.read_part(input, part, purpose));
            if place == 0 && self.summary.start.is_some() {
                self.skipped_after_start = self.first_skipped.len();
                self.fails_after_start = result.is_err();
                self.summary.is_within_a_file = parts.len() == 1;
            }
            result?;
        }
        self.flush(1)
    }

    fn read_part(&mut self, input: &Input, part: &Part, purpose: Purpose) -> Result<(), DataError> {
        self.readers.tick()?;
        let (file, mut rows) = DataFile::open(input, self.columns, purpose)?;
        let start = rows.restrict(part)?;
        self.summary.start = self.summary.start.or(start);
        if self.columns.flags.skips_bad_rows && part.bytes.start == 0 {
            let (file, rows) = DataFile::open(input, self.columns, purpose)?;
            file.check_first_rows(rows)?;
        }
        self.read_rows(&file, &mut rows)?;
        self.summary.stop = rows.stopped_at(part);
        Ok(())
    }

    fn read_rows(&mut self, file: &DataFile, rows: &mut Rows) -> Result<(), DataError> {
        let shape = RowShape::of(self.columns);
        let mut watched = self.survey.as_ref().map(|survey| survey.watch(file));
        let mut buffer = RowBuffer::default();
        let mut count = 0;
        while let Some(record) = rows.next().transpose() {
            let result = record.and_then(|record| {
                let cells = file.cells(&record, &mut buffer);
                let result = file.encode(record.line, cells, &mut self.encoded);
                if let (Some(survey), Some(watched)) = (&mut self.survey, &watched) {
                    let misfit = result.as_ref().err().and_then(DataError::misfit_column);
                    let is_guessed_wrong =
                        misfit.is_some_and(|cell| survey.is_guessed(watched, cell));
                    if result.is_ok() || is_guessed_wrong {
                        survey.observe(file, watched, cells);
                    }
                    if is_guessed_wrong {
                        self.summary.has_misfit = true;
                        return Ok(());
                    }
                }
                result.map(|()| self.summary.totals.add(self.encoded.last(shape)))
            });
            match result {
                Ok(()) => {}
                Err(error) if file.may_skip(&error) => {
                    self.skipped_rows += 1;
                    if self.first_skipped.len() < SkippedRows::SHOWN {
                        self.first_skipped.push(error);
                    }
                }
                Err(error) => return Err(error),
            }
            count += 1;
            if self.encoded.records.len().max(self.encoded.members.len()) >= BUFFERED_WORDS {
                self.flush(BUFFERED_WORDS as u64)?;
            }
            if count % ROWS_BETWEEN_TICKS == 0 {
                self.readers.tick()?;
            }
            if count % ROWS_BETWEEN_REVIEWS == 0 {
                watched = self.survey.as_ref().map(|survey| survey.watch(file));
            }
        }
        Ok(())
    }

    /// Writes up to a multiple of so many `words`.
    fn flush(&mut self, words: u64) -> Result<(), DataError> {
        let flush = |file: &ScratchFile, written: &mut u64, buffer: &mut Vec<u64>| {
            let end = (*written + buffer.len() as u64) / words * words;
            let length = end.saturating_sub(*written) as usize;
            file.write_at(
                bytemuck::cast_slice(&buffer[..length]),
                *written * size_of::<u64>() as u64,
            )?;
            buffer.drain(..length);
            *written += length as u64;
            Ok::<_, DataError>(())
        };
        flush(&self.files.records, &mut self.written.records, &mut self.encoded.records)?;
        flush(&self.files.members, &mut self.written.members, &mut self.encoded.members)?;
        self.encoded.earlier_members = self.written.members;
        Ok(())
    }

    /// Gives the errors their true lines, once it is known how many came before the share's start.
    pub(super) fn place_errors(&mut self, lines_before: u64) -> SkippedRows {
        if let Some(failure) = self.failure.as_mut().filter(|_| self.fails_after_start) {
            failure.add_lines(lines_before);
        }
        let mut skipped = SkippedRows::default();
        for (place, error) in self.first_skipped.iter_mut().enumerate() {
            if place < self.skipped_after_start {
                error.add_lines(lines_before);
            }
            skipped.add(error);
        }
        skipped.rows = self.skipped_rows;
        skipped
    }
}
