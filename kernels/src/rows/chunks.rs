//! Cuts the terms of a frequent id into chunks, which a GPU can sum at the same time.
//!
//! A row's gradient is the sum, in order, of its chunks' sums. The CPU adds up the same way.

use std::borrow::Cow;

/// It decides how sums round, so stored runs resume with the same bits only while it stays.
const TERMS_PER_CHUNK: u32 = 128;

pub(crate) struct Chunks<'a> {
    /// The chunk of each term. A row's first chunk has the row's own number.
    pub index: Cow<'a, [u32]>,
    /// The row of each further chunk. They are numbered after the rows.
    pub owners: Vec<u32>,
}

impl<'a> Chunks<'a> {
    /// `index` has each of `rows` rows at least once.
    pub(crate) fn new(index: &'a [u32], rows: usize) -> Self {
        let mut owners = Vec::new();
        if index.len() < rows + TERMS_PER_CHUNK as usize {
            return Self { index: index.into(), owners };
        }
        let mut open: Vec<_> = (0..rows as u32).map(|row| (row, TERMS_PER_CHUNK)).collect();
        let chunk_of = |&row: &u32| {
            let (chunk, room) = &mut open[row as usize];
            if *room == 0 {
                (*chunk, *room) = ((rows + owners.len()) as u32, TERMS_PER_CHUNK);
                owners.push(row);
            }
            *room -= 1;
            *chunk
        };
        Self { index: index.iter().map(chunk_of).collect(), owners }
    }
}
