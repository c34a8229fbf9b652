//! The rows that the workers of a host have parsed, numbered as one table.

use std::ops::Range;

use crate::batching::{BLOCK_ROWS, BatchBuilder, Row, RowDecoder, RowShape, RowSource};
use crate::columns::Columns;
use crate::error::DataError;

use super::file::ScratchFile;

const WORD: u64 = size_of::<u64>() as u64;
/// Small enough to be still in the cache when it is decoded.
const READ_BYTES: u64 = 1 << 17;
/// Reading over unwanted bytes costs less than another call, up to about so many.
const MAX_GAP_BYTES: u64 = 4096;
/// A smaller table is surely still in the page cache.
const CACHED_BYTES: u64 = 256 << 20;

/// One worker's.
#[derive(Debug)]
pub(crate) struct RowFiles {
    pub(crate) records: ScratchFile,
    pub(crate) members: ScratchFile,
}

/// Consecutive rows in one worker's files.
#[derive(Debug)]
pub(crate) struct Extent {
    pub(crate) rows: Range<u64>,
    /// The worker's place on the host.
    pub(crate) writer: usize,
    /// The words in its records before these.
    pub(crate) first_word: u64,
}

#[derive(Debug)]
pub(crate) struct ScratchTable {
    pub(crate) files: Vec<RowFiles>,
    pub(crate) extents: Vec<Extent>,
    /// On average.
    pub(crate) members_per_row: u64,
}

/// Rows that are fetched with one read.
struct Span<'a> {
    files: &'a RowFiles,
    rows: &'a [u64],
    words: Range<u64>,
}

impl ScratchTable {
    fn spans<'a>(&'a self, shape: RowShape, mut rows: &'a [u64]) -> impl Iterator<Item = Span<'a>> {
        let words = shape.words() as u64;
        let row_bytes = (words + self.members_per_row) * WORD;
        let max_gap = 1 + MAX_GAP_BYTES / row_bytes;
        let max_rows = (READ_BYTES / row_bytes).max(BLOCK_ROWS);
        std::iter::from_fn(move || {
            let first = *rows.first()?;
            let extent = &self.extents[self.extents.partition_point(|it| it.rows.end <= first)];
            let end = extent.rows.end.min(first + max_rows);
            let follows =
                |&&[row, next]: &&[u64; 2]| row < next && next <= row + max_gap && next < end;
            let span = rows.split_off(..=rows.array_windows().take_while(follows).count())?;
            let start_of = |row: u64| extent.first_word + (row - extent.rows.start) * words;
            let words = start_of(first)..start_of(span[span.len() - 1] + 1);
            Some(Span { files: &self.files[extent.writer], rows: span, words })
        })
    }

    /// Gives `take` the rows with these numbers, in that order.
    pub(crate) fn for_each(
        &self,
        shape: RowShape,
        rows: &[u64],
        mut take: impl FnMut(Row),
    ) -> Result<(), DataError> {
        let words = shape.words();
        let all_rows = self.extents.last().map_or(0, |extent| extent.rows.end);
        if all_rows * words as u64 * WORD > CACHED_BYTES {
            // A disk is much faster at many scattered reads than at one after the other.
            for Span { files, words, .. } in self.spans(shape, rows) {
                files.records.expect_read(words.start * WORD, (words.end - words.start) * WORD);
            }
        }
        let mut record_buffer = Vec::new();
        let mut member_buffer = Vec::new();
        for span in self.spans(shape, rows) {
            let records = read(&span.files.records, span.words, &mut record_buffer)?;
            let first_member = shape.members_of(&records[..words]).start;
            let members = first_member..shape.members_of(&records[records.len() - words..]).end;
            let members = read(&span.files.members, members, &mut member_buffer)?;
            for row in span.rows {
                let record = &records[(row - span.rows[0]) as usize * words..][..words];
                take(shape.row(record, members, first_member));
            }
        }
        Ok(())
    }

    pub(crate) fn source<'a>(&'a self, columns: &'a Columns) -> impl RowSource + 'a {
        Examples { table: self, shape: RowShape::of(columns), decoder: RowDecoder::new(columns) }
    }
}

fn read<'a>(
    file: &ScratchFile,
    words: Range<u64>,
    buffer: &'a mut Vec<u64>,
) -> Result<&'a [u64], DataError> {
    let length = (words.end - words.start) as usize;
    if buffer.len() < length {
        buffer.resize(length, 0);
    }
    file.read_at(bytemuck::cast_slice_mut(&mut buffer[..length]), words.start * WORD)?;
    Ok(&buffer[..length])
}

struct Examples<'a> {
    table: &'a ScratchTable,
    shape: RowShape,
    decoder: RowDecoder<'a>,
}

impl RowSource for Examples<'_> {
    fn read(&mut self, rows: &[u64], examples: &mut BatchBuilder) -> Result<(), DataError> {
        self.table.for_each(self.shape, rows, |row| self.decoder.decode(row, examples))
    }
}
