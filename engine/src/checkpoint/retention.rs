//! Which checkpoints stay. What is known of them is remembered, so that a save reads only the
//! newest few, however many are kept.

use std::collections::{BTreeMap, BTreeSet};

use super::folder::Folder;
use super::manifest::{Base, Manifest};
use crate::Result;

/// Before anything is removed, up to this many of the newest are looked at again.
const CHECKED: usize = 3;
/// So that no single file is needed by all that stay.
const FULL_ONES: usize = 2;

struct Known {
    id: u64,
    base: Option<u64>,
    best: Option<u64>,
}

/// Every checkpoint of the folder is in one of these, by its number.
#[derive(Default)]
pub(super) struct Retention {
    pub unread: BTreeSet<u64>,
    good: BTreeMap<u64, Known>,
    damaged: BTreeSet<u64>,
}

impl Retention {
    /// The checkpoints that build on a damaged one count as damaged too.
    pub(super) fn note_damage(&mut self, number: u64) {
        self.unread.remove(&number);
        self.damaged.insert(number);
        self.good.retain(|&other, known| {
            if known.base.is_some_and(|base| self.damaged.contains(&base)) {
                self.damaged.insert(other);
            }
            !self.damaged.contains(&other)
        });
    }

    /// Removes all but the newest `keep` good checkpoints, those that they build on or name as the
    /// best, and the newest full ones.
    /// An error that is not damage says nothing about a checkpoint, so it removes none.
    pub(super) fn prune(&mut self, folder: &Folder, keep: usize) -> Result<()> {
        self.read_new(folder)?;
        if self.good.len() + self.damaged.len() <= keep {
            return Ok(());
        }
        while let Some(number) = self.find_damage(folder, keep)? {
            self.note_damage(number);
        }
        for number in self.surplus(keep) {
            folder.directory_of(number).remove()?;
            self.good.remove(&number);
            self.damaged.remove(&number);
        }
        Ok(())
    }

    fn read_new(&mut self, folder: &Folder) -> Result<()> {
        while let Some(&number) = self.unread.first() {
            let manifest = match Manifest::read(&folder.path_of(number)) {
                Err(error) if error.is_damage() => None,
                outcome => Some(outcome?),
            };
            let is_good = |base: Base| {
                let known = self.good.get(&base.number);
                base.number < number && known.is_some_and(|known| known.id == base.id)
            };
            match manifest.filter(|manifest| manifest.base.is_none_or(is_good)) {
                Some(Manifest { id, base, best, .. }) => {
                    let [base, best] = [base, best].map(|other| other.map(|it| it.number));
                    self.good.insert(number, Known { id, base, best });
                    self.unread.remove(&number);
                }
                None => self.note_damage(number),
            }
        }
        Ok(())
    }

    /// Looks at the newest checkpoints, back to the full ones that must stay.
    fn find_damage(&self, folder: &Folder, keep: usize) -> Result<Option<u64>> {
        let mut full = 0;
        for (checked, (&number, known)) in (1..).zip(self.good.iter().rev()) {
            match folder.check_lengths(number) {
                Err(error) if error.is_damage() => return Ok(Some(number)),
                outcome => outcome?,
            }
            full += usize::from(known.base.is_none());
            if known.base.is_none() && full >= keep.min(FULL_ONES) && checked >= keep.min(CHECKED) {
                break;
            }
        }
        Ok(None)
    }

    /// What may go, with increments before their bases. A damaged checkpoint stays for as long as it
    /// would if it were whole, since a network file system may only be slow to show it.
    fn surplus(&self, keep: usize) -> Vec<u64> {
        let Some(&oldest_kept) = self.good.keys().rev().nth(keep - 1) else { return Vec::new() };
        let full = self.good.iter().rev().filter(|(_, known)| known.base.is_none());
        let mut needed: BTreeSet<u64> = full.take(keep.min(FULL_ONES)).map(|(&it, _)| it).collect();
        let kept = self.good.range(oldest_kept..).map(|(_, known)| known);
        for mut other in kept.flat_map(|known| [known.base, known.best]) {
            while let Some(number) = other.filter(|&number| number < oldest_kept) {
                needed.insert(number);
                other = self.good.get(&number).and_then(|known| known.base);
            }
        }
        let good = self.good.range(..oldest_kept).map(|(number, _)| number);
        let older: BTreeSet<u64> = good.chain(self.damaged.range(..oldest_kept)).copied().collect();
        (&older - &needed).into_iter().rev().collect()
    }
}
