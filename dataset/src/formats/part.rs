//! The part of a file that one worker reads.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Plain text is cut at the lines that start in `bytes`. What cannot be cut, a row group or a
/// compressed file, belongs to the part that has its middle.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub(crate) bytes: Range<u64>,
    pub(crate) file_bytes: u64,
    /// Where the part before has stopped, if that was not where this one had guessed.
    pub(crate) start: Option<u64>,
}

impl Part {
    pub(super) fn has_middle_of(&self, piece: Range<u64>) -> bool {
        self.bytes.contains(&piece.start.midpoint(piece.end))
    }
}

/// Where the reading of a part of plain text has ended.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stop {
    pub(crate) byte: u64,
    /// How many lines the part had.
    pub(crate) lines: u64,
}
