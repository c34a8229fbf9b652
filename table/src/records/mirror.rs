//! Copying records to a replica while they change. Each pass sends what the one before it has missed.

use std::io;

use rowferry_kernels::Executor;

use super::map::{Changes, Records};

/// About the values in one piece.
const PIECE_VALUES: usize = 1 << 17;
/// A piece ends after so many pages even if little has changed in them, since steps wait meanwhile.
const MOST_PAGES: usize = 16;

/// Ids to remove, and then records to write.
#[derive(Default)]
pub struct Piece {
    pub removed: Vec<u64>,
    pub ids: Vec<u64>,
    pub values: Vec<f32>,
    /// Empty if ages do not matter.
    pub touched: Vec<u32>,
}

impl Records {
    pub(crate) fn set_mirrored(&mut self, is_mirrored: bool) {
        self.sent = is_mirrored.then(Changes::default);
    }

    pub(crate) fn is_mirrored(&self) -> bool {
        self.sent.is_some()
    }

    /// What the replica lacks from `cursor` on, which becomes 0 at the end of the pass.
    pub(crate) fn next_piece(&mut self, cursor: &mut u64) -> io::Result<Option<Piece>> {
        let Some(sent) = &self.sent else { return Ok(None) };
        let records = PIECE_VALUES / (self.stride + 3) + 1;
        let mut unsent = Vec::new();
        for _ in 0..MOST_PAGES {
            let (entries, next) = self.page(*cursor, records);
            unsent.extend(entries.into_iter().filter(|&(_, slot)| !sent.marks.has(slot)));
            *cursor = next;
            if next == 0 || 2 * unsent.len() >= records {
                break;
            }
        }
        let (ids, slots): (Vec<u64>, Vec<u32>) = unsent.into_iter().unzip();
        let mut values = vec![0.0; ids.len() * self.stride];
        self.gather(&slots, self.stride, &mut values)?;
        let aged = slots.iter().filter(|_| self.tracks_age());
        let touched = aged.map(|&slot| self.touched[slot as usize]).collect();
        let sent = self.sent.get_or_insert_default();
        sent.marks.set(&slots, self.slots);
        let mut removed = std::mem::take(&mut sent.removed);
        removed.sort_unstable();
        removed.dedup();
        Ok(Some(Piece { removed, ids, values, touched }))
    }

    /// Removals come first, so a replica never has more records than its source, and evicts alike.
    pub(crate) fn take_piece(&mut self, piece: &Piece) -> io::Result<()> {
        self.forget(&piece.removed, &Executor::serial());
        self.restore(&piece.ids, &piece.values, &piece.touched)
    }
}
