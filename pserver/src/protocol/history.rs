//! Whether the shards of a table have had the same steps. Step counts cannot tell: those of two
//! runs may be equal, and a job that is killed leaves them one apart for good.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::proto::{Caller, TableState};

/// One shard's place in a table's history. `TableState` explains the fields.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct History {
    pub version: u64,
    pub previous_version: Option<u64>,
    pub is_stale: bool,
    /// The last job to step or load, and how often it has.
    #[serde(skip)]
    pub changes: (Caller, u64),
}

impl History {
    pub(crate) fn step(&mut self, job: Caller) {
        let count = if self.changes.0 == job { self.changes.1 + 1 } else { 1 };
        let version = xxh3_64(bytemuck::cast_slice(&[job.job, job.incarnation, count]));
        self.previous_version = Some(std::mem::replace(&mut self.version, version));
        self.changes = (job, count);
    }

    /// Begins again, after a load or with the rows as they are.
    pub(crate) fn restart(&mut self, version: u64) {
        *self = Self { version, ..Self::default() };
    }
}

/// A shard whose rows are stale, or do not belong with those of the shard that is furthest on.
pub(crate) fn find_loss(shards: &[TableState]) -> Option<usize> {
    if let Some(stale) = shards.iter().position(|shard| shard.is_stale) {
        return Some(stale);
    }
    let outlier = |newest: &TableState| {
        let agrees =
            |version| version == newest.version || Some(version) == newest.previous_version;
        shards.iter().position(|shard| !agrees(shard.version))
    };
    if shards.iter().any(|newest| outlier(newest).is_none()) {
        return None;
    }
    outlier(shards.iter().max_by_key(|shard| shard.steps)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a step of that job.
    fn loss(shards: &[&str]) -> Option<usize> {
        let state = |steps: &&str| {
            let mut history = History::default();
            for job in steps.bytes() {
                history.step(Caller { job: job.into(), incarnation: 0 });
            }
            let History { version, previous_version, .. } = history;
            TableState {
                version,
                previous_version,
                steps: steps.len() as u64,
                ..TableState::default()
            }
        };
        find_loss(&shards.iter().map(state).collect::<Vec<_>>())
    }

    #[test]
    fn only_the_last_step_of_a_killed_job_may_be_missing_however_many_were_killed() {
        for shards in [["aaa", "aaa"], ["aa", "aaa"], ["aaab", "aaa"], ["aaabbbcc", "aabbc"]] {
            assert_eq!(loss(&shards), None, "{shards:?}");
        }
        assert_eq!(loss(&["aaa", "", "aaa"]), Some(1));
        assert_eq!(loss(&["a", "aaa"]), Some(0));
        assert!(loss(&["aaa", "bbb"]).is_some());
    }
}
