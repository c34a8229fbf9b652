//! The first exchange of every collective, in which the ranks compare their calls.
//!
//! It is Bruck's allgather, made of MPI's plain messages. Those may be shorter than the receiver
//! expects, so it works whatever each rank has called, and small data can travel with it.

use std::time::Duration;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut, from_bytes};

use super::binding::{Binding, Relay};
use crate::wait::Backoff;
use crate::{Result, Signature, WaitPolicy};

/// The most data that travels with the signatures, from all ranks together.
const CARRIED_BYTES: usize = 16 << 10;
const WORD: usize = size_of::<u64>();
const SIGNATURE_WORDS: usize = size_of::<Signature>() / WORD;

/// MPI cannot wake a sleeper, so sleeps are a small part of the time waited so far, up to this.
const MAX_SLEEP: Duration = Duration::from_millis(1);

pub(super) struct Opening {
    rank: usize,
    size: usize,
    /// Each rank's signature and data, from this rank on.
    scratch: Vec<u64>,
    /// Where each of those starts, and where the last ends.
    starts: Vec<usize>,
}

impl Opening {
    pub(super) fn new(rank: usize, size: usize) -> Self {
        let scratch = vec![0; size * SIGNATURE_WORDS + CARRIED_BYTES / WORD + 1];
        Self { rank, size, scratch, starts: Vec::new() }
    }

    pub(super) fn can_carry(&self, data: &[u8]) -> bool {
        data.len().next_multiple_of(WORD) <= CARRIED_BYTES / self.size
    }

    /// Waits for all ranks without burning a core, as a blocking MPI call would. Returns their
    /// signatures if they match.
    pub(super) fn run(
        &mut self,
        binding: &mut dyn Binding,
        wait_policy: &WaitPolicy,
        call: &Signature,
        data: &[u8],
    ) -> Result<Vec<Signature>> {
        let (signature, rest) = cast_slice_mut(&mut self.scratch).split_at_mut(size_of_val(call));
        signature.copy_from_slice(bytes_of(&call.with_backend_data([data.len() as u64, 0])));
        rest[..data.len()].copy_from_slice(data);
        self.starts.clear();
        self.starts.push(0);
        self.note_entries(1);

        let deadline = wait_policy.deadline(call);
        let mut pause = || {
            match deadline.backoff() {
                Backoff::Spin => {}
                Backoff::Yield => std::thread::yield_now(),
                Backoff::Sleep => {
                    deadline.check(Vec::new)?;
                    std::thread::sleep(MAX_SLEEP.min(deadline.waited() / 16));
                }
            }
            Ok(())
        };
        let mut known = 1;
        while known < self.size {
            let count = known.min(self.size - known);
            let relay = Relay {
                receiver: (self.rank + self.size - known) % self.size,
                sent_words: self.starts[count],
                sender: (self.rank + known) % self.size,
                first_free_word: self.starts[known],
            };
            binding.relay_polling(relay, &mut self.scratch, &mut pause)?;
            self.note_entries(count);
            known += count;
        }
        let ranks: Vec<_> = (0..self.size).map(|rank| *self.entry(self.start_of(rank)).0).collect();
        Signature::compare(&ranks).map(|()| ranks)
    }

    /// What `rank` passed to the last run.
    pub(super) fn data_of(&self, rank: usize) -> &[u8] {
        self.entry(self.start_of(rank)).1
    }

    fn start_of(&self, rank: usize) -> usize {
        self.starts[(rank + self.size - self.rank) % self.size]
    }

    fn entry(&self, start: usize) -> (&Signature, &[u8]) {
        let (signature, rest) = cast_slice(&self.scratch[start..]).split_at(size_of::<Signature>());
        let signature: &Signature = from_bytes(signature);
        (signature, &rest[..signature.backend_data[0] as usize])
    }

    fn note_entries(&mut self, count: usize) {
        for _ in 0..count {
            let start = self.starts[self.starts.len() - 1];
            self.starts.push(start + SIGNATURE_WORDS + self.entry(start).1.len().div_ceil(WORD));
        }
    }
}
