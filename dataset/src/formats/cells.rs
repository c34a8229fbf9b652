//! Finds the cells of one row.

use std::ops::Range;

use wide::u8x16;

use crate::columns::needs_quotes;

/// Separators are found this many bytes at a time. Cells are too short for a `memchr` call each.
pub(crate) const BLOCK: usize = 64;
const LIST_MARKS: [u8; 4] = *b"|[({";

/// One row of a file.
pub(crate) struct Record<'a> {
    pub(crate) line: u64,
    form: Form<'a>,
}

enum Form<'a> {
    /// `padded` is the row's `length` bytes and at least a [`BLOCK`] of whatever follows.
    Plain { padded: &'a [u8], length: usize, separator: u8 },
    /// A row whose reader had to find its cells anyway.
    Split(Cells<'a>),
}

/// A row that has been split.
#[derive(Clone, Copy)]
pub(crate) struct Cells<'a> {
    /// The cells, with one byte between neighbours.
    pub(crate) text: &'a [u8],
    /// Where each cell starts, and where one more would.
    pub(crate) starts: &'a [u32],
    /// If so, the row is ASCII and has no `|` and no opening bracket. That saves looking at each cell.
    pub(crate) is_simple: bool,
}

impl<'a> Record<'a> {
    pub(crate) fn plain(line: u64, padded: &'a [u8], length: usize, separator: u8) -> Record<'a> {
        Record { line, form: Form::Plain { padded, length, separator } }
    }

    /// The row without its line break.
    pub(crate) fn text(&self) -> &'a [u8] {
        match self.form {
            Form::Plain { padded, length, .. } => &padded[..length],
            Form::Split(cells) => cells.row(),
        }
    }

    pub(crate) fn already_split(line: u64, cells: Cells<'a>) -> Record<'a> {
        Record { line, form: Form::Split(cells) }
    }

    #[inline]
    pub(crate) fn split(&self, scratch: &'a mut Vec<u32>) -> Cells<'a> {
        match self.form {
            Form::Plain { padded, length, separator } => {
                let starts = find_starts(padded, length, separator, scratch);
                Cells {
                    text: padded,
                    starts,
                    is_simple: is_simple(&padded[..length.next_multiple_of(16)]),
                }
            }
            Form::Split(cells) => cells,
        }
    }

    pub(crate) fn to_strings(&self) -> Vec<String> {
        let mut scratch = Vec::new();
        let cells = self.split(&mut scratch);
        (0..cells.len()).map(|index| to_string(cells.get(index))).collect()
    }
}

impl<'a> Cells<'a> {
    pub(super) fn new(text: &'a [u8], starts: &'a [u32]) -> Self {
        Cells { text, starts, is_simple: is_simple(text) }
    }

    pub(crate) fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// All cells, with their separators.
    #[inline]
    pub(crate) fn row(&self) -> &'a [u8] {
        &self.text[..self.starts[self.len()] as usize - 1]
    }

    /// The cell without the white space around it.
    #[inline]
    pub(crate) fn get(&self, index: usize) -> &'a [u8] {
        self.between(self.starts[index], self.starts[index + 1])
    }

    /// As [`Cells::get`], for neighbouring cells.
    #[inline]
    pub(crate) fn range(self, columns: Range<usize>) -> impl Iterator<Item = &'a [u8]> {
        let starts = &self.starts[columns.start..=columns.end];
        starts.iter().zip(&starts[1..]).map(move |(&start, &next)| self.between(start, next))
    }

    #[inline]
    fn between(&self, start: u32, next: u32) -> &'a [u8] {
        let cell = &self.text[start as usize..next as usize - 1];
        match (cell.first(), cell.last()) {
            (Some(..=b' '), _) | (_, Some(..=b' ')) => trim(cell),
            _ => cell,
        }
    }
}

/// The cells of a row that is put together and not found.
#[derive(Default)]
pub(crate) struct CellWriter {
    /// Takes the bytes of the cell that is being written.
    pub(super) text: Vec<u8>,
    starts: Vec<u32>,
}

impl CellWriter {
    pub(crate) fn start_row(&mut self) {
        self.text.clear();
        self.starts.clear();
        self.starts.push(0);
    }

    pub(crate) fn end_cell(&mut self) {
        self.text.push(b'\t');
        self.starts.push(self.text.len() as u32);
    }

    pub(super) fn len(&self) -> usize {
        self.starts.len() - 1
    }

    /// Writes a list's members with `|` between them, or in quotes if that would be misread.
    /// Models of version 1 know only the first form.
    pub(super) fn write_list<'a>(
        &mut self,
        members: impl Iterator<Item = &'a [u8]> + Clone,
        is_version_1: bool,
    ) {
        let is_quoted = !is_version_1 && members.clone().any(needs_quotes);
        for (place, member) in members.enumerate() {
            if is_quoted {
                self.text.extend(if place == 0 { b"[\"" } else { b",\"" });
                for &byte in member {
                    if matches!(byte, b'"' | b'\\') {
                        self.text.push(b'\\');
                    }
                    self.text.push(byte);
                }
                self.text.push(b'"');
            } else {
                if place > 0 {
                    self.text.push(b'|');
                }
                self.text.extend(member);
            }
        }
        if is_quoted {
            self.text.push(b']');
        }
    }

    /// A copy of `cells`, with `more` after them.
    pub(crate) fn extended(&mut self, cells: Cells, more: &[String]) -> Cells<'_> {
        self.start_row();
        self.text.extend(cells.row());
        self.text.push(b'\t');
        self.starts.extend(&cells.starts[1..]);
        for cell in more {
            self.text.extend(cell.as_bytes());
            self.end_cell();
        }
        Cells::new(&self.text, &self.starts)
    }

    pub(crate) fn cells(&self) -> Cells<'_> {
        Cells::new(&self.text, &self.starts)
    }

    pub(super) fn record(&self, line: u64) -> Record<'_> {
        Record::already_split(line, self.cells())
    }
}

/// Out of line, to keep the loops over clean cells short.
#[cold]
#[inline(never)]
fn trim(cell: &[u8]) -> &[u8] {
    cell.trim_ascii()
}

pub(crate) fn to_string(cell: &[u8]) -> String {
    String::from_utf8_lossy(cell).into_owned()
}

#[inline]
fn is_simple(text: &[u8]) -> bool {
    let (lanes, rest) = text.as_chunks::<16>();
    let mark = |lane: u8x16| {
        LIST_MARKS.iter().fold(lane, |marks, &sign| marks | lane.simd_eq(u8x16::splat(sign)))
    };
    let marks = lanes.iter().fold(u8x16::splat(0), |marks, &lane| marks | mark(lane.into()));
    marks.to_bitmask() == 0 && rest.iter().all(|byte| byte.is_ascii() && !LIST_MARKS.contains(byte))
}

fn find_starts<'a>(
    padded: &[u8],
    length: usize,
    separator: u8,
    scratch: &'a mut Vec<u32>,
) -> &'a [u32] {
    /// Starts are written in whole groups, the surplus to be overwritten, because a loop that ran
    /// once for each separator would be mispredicted in every block.
    const GROUP: usize = 8;
    if scratch.len() < length + GROUP + 2 {
        scratch.resize(length + GROUP + 2, 0);
    }
    let mut found = 1;
    for (block, mut mask) in separator_masks(padded, length, separator).enumerate() {
        let mut group = found;
        found += mask.count_ones() as usize;
        while mask != 0 {
            for start in &mut scratch[group..group + GROUP] {
                *start = (block * BLOCK) as u32 + mask.trailing_zeros() + 1;
                mask &= mask.wrapping_sub(1);
            }
            group += GROUP;
        }
    }
    scratch[0] = 0;
    scratch[found] = length as u32 + 1;
    &scratch[..=found]
}

/// One bit for each of the first `length` bytes, set at the separators.
#[inline]
fn separator_masks(padded: &[u8], length: usize, separator: u8) -> impl Iterator<Item = u64> {
    let separator = u8x16::splat(separator);
    let blocks = &padded.as_chunks::<BLOCK>().0[..length.div_ceil(BLOCK)];
    blocks.iter().enumerate().map(move |(index, block)| {
        let lanes = block.as_chunks::<16>().0.iter().rev();
        let mask = lanes.fold(0, |mask, &lane| {
            mask << 16 | u64::from(u8x16::from(lane).simd_eq(separator).to_bitmask())
        });
        mask & (u64::MAX >> ((index + 1) * BLOCK).saturating_sub(length))
    })
}
