//! Copying a table to a replica while it is being trained, so that both then take the same steps.

use std::io;

use rowferry_kernels::dedupe;

use super::rows::Table;
use crate::history::{History, IdleStep, MOST_STEPS};
use crate::placement::PARTITIONS;
use crate::records::Piece;

/// All of a table but its rows and counts.
pub struct Tail {
    pub steps: u64,
    pub history: Vec<f64>,
    /// Where eviction has got to, among the rows and among the counts.
    pub eviction: [u64; 6],
}

fn misfit() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the copy does not fit the table")
}

impl Table {
    /// Begins to note what a replica that starts empty lacks, or ends that.
    pub fn set_mirrored(&mut self, is_mirrored: bool) {
        self.rows.set_mirrored(is_mirrored);
        self.counts.set_mirrored(is_mirrored);
    }

    /// A load ends it too, and so do very many removals.
    pub fn is_mirrored(&self) -> bool {
        self.rows.is_mirrored() && self.counts.is_mirrored()
    }

    /// The next piece of a pass over the rows or the counts, unless the table is no longer mirrored.
    /// `cursor` is 0 before the first piece and after the last.
    pub fn next_piece(&mut self, of_counts: bool, cursor: &mut u64) -> io::Result<Option<Piece>> {
        if of_counts { &mut self.counts } else { &mut self.rows }.next_piece(cursor)
    }

    /// The rows and the counts.
    pub fn lengths(&self) -> [u64; 2] {
        [&self.rows, &self.counts].map(|records| records.len() as u64)
    }

    /// Sizes an empty table's indexes. Pieces come in the order of the hashes, and would crowd into
    /// one end of an index that grew with them.
    pub fn expect_copy(&mut self, lengths: [u64; 2]) -> io::Result<()> {
        self.check_room_for(lengths[0])
            .map_err(|why| io::Error::new(io::ErrorKind::OutOfMemory, why))?;
        for (records, length) in [&mut self.rows, &mut self.counts].into_iter().zip(lengths) {
            let length = length.min(u32::MAX.into()) as usize;
            records
                .index
                .prepare(&[(length + length / 4).div_ceil(self.partitions.len()); PARTITIONS])?;
        }
        Ok(())
    }

    pub fn take_piece(&mut self, of_counts: bool, piece: &Piece) -> io::Result<()> {
        let stride = if of_counts { self.counts.stride } else { self.rows.stride };
        let is_distinct = |ids: &[u64]| dedupe(ids).0.len() == ids.len();
        if piece.values.len() != piece.ids.len() * stride
            || !is_distinct(&piece.ids)
            || !is_distinct(&piece.removed)
        {
            return Err(misfit());
        }
        self.fill(self.steps, |stores| stores[usize::from(of_counts)].take_piece(piece))
    }

    pub fn tail(&self) -> Tail {
        Tail {
            steps: self.steps,
            history: bytemuck::cast_slice(&self.history.entries()).to_vec(),
            eviction: bytemuck::cast([self.rows.eviction_state(), self.counts.eviction_state()]),
        }
    }

    /// Comes after the last piece.
    pub fn take_tail(&mut self, tail: &Tail) -> io::Result<()> {
        let steps: &[IdleStep] = bytemuck::try_cast_slice(&tail.history).map_err(|_| misfit())?;
        if steps.len() > MOST_STEPS + 1 {
            return Err(misfit());
        }
        self.history = History::of(steps);
        let [of_rows, of_counts] = bytemuck::cast(tail.eviction);
        self.fill(tail.steps, |[rows, counts]| {
            rows.restore_eviction(of_rows).and_then(|()| counts.restore_eviction(of_counts))
        })
    }
}
