//! When a round is complete. No I/O and no clock, so tests can drive every interleaving.

use std::collections::BTreeMap;
use std::mem;

use crate::limits;

/// Which part of which round has come from whom.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arrival {
    pub round: u64,
    pub worker: usize,
    pub part: u32,
    pub is_last: bool,
}

/// What the receiver of a part must do next.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict<P> {
    /// Answer at once: the worker has more to send.
    Noted,
    /// Answer when the round has finished, which it may have already.
    Wait,
    /// Act on every worker's parts, given in rank order, then call [`Rounds::finish`].
    Close(Vec<Vec<P>>),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("worker {worker} is not one of the job's {workers}")]
    UnknownWorker { worker: usize, workers: usize },
    #[error("worker {worker} sent round {round}, but round {open} is open")]
    OutOfTurn { worker: usize, round: u64, open: u64 },
    #[error("worker {worker} ended its send with part {last}, but {found} parts came before it")]
    PartsMissing { worker: usize, last: u32, found: usize },
    #[error("worker {worker} sent part {part}; a send has at most {} parts", limits::PARTS)]
    TooManyParts { worker: usize, part: u32 },
}

/// A sequence of rounds, each of which needs one whole send from every worker.
pub(crate) struct Rounds<P> {
    finished: u64,
    parts: Vec<BTreeMap<u32, P>>,
    has_reported: Vec<bool>,
    awaited: usize,
}

impl<P> Rounds<P> {
    pub(crate) fn new(workers: usize) -> Self {
        let parts = (0..workers).map(|_| BTreeMap::new()).collect();
        Self { finished: 0, parts, has_reported: vec![false; workers], awaited: workers }
    }

    /// Takes one part. A repeat of an earlier one changes nothing.
    pub(crate) fn arrive(&mut self, arrival: Arrival, payload: P) -> Result<Verdict<P>, Refusal> {
        let Arrival { round, worker, part, is_last } = arrival;
        let open = self.finished + 1;
        if worker >= self.parts.len() {
            return Err(Refusal::UnknownWorker { worker, workers: self.parts.len() });
        }
        if round == 0 || (round != open && round != self.finished) {
            return Err(Refusal::OutOfTurn { worker, round, open });
        }
        if part >= limits::PARTS {
            return Err(Refusal::TooManyParts { worker, part });
        }
        if round == self.finished || self.has_reported[worker] {
            return Ok(if is_last { Verdict::Wait } else { Verdict::Noted });
        }
        let parts = &mut self.parts[worker];
        if !is_last {
            parts.entry(part).or_insert(payload);
            return Ok(Verdict::Noted);
        }
        if !parts.keys().copied().eq(0..part) {
            return Err(Refusal::PartsMissing { worker, last: part, found: parts.len() });
        }
        parts.insert(part, payload);
        self.has_reported[worker] = true;
        self.awaited -= 1;
        if self.awaited > 0 {
            return Ok(Verdict::Wait);
        }
        let sends = self.parts.iter_mut().map(|parts| mem::take(parts).into_values().collect());
        Ok(Verdict::Close(sends.collect()))
    }

    /// Ends the closed round and opens the next.
    pub(crate) fn finish(&mut self) {
        self.finished += 1;
        self.has_reported.fill(false);
        self.awaited = self.parts.len();
    }

    /// The last round that has had all its parts.
    pub(crate) fn last_complete(&self) -> u64 {
        self.finished + u64::from(self.awaited == 0)
    }

    pub(crate) fn resume(&mut self, finished: u64) {
        self.finished = finished.min(u64::MAX / 2);
    }

    /// Drops the open round's parts, and says whether it had any. A round that is closing stays.
    pub(crate) fn abandon(&mut self) -> Option<bool> {
        if self.awaited == 0 {
            return None;
        }
        let had_parts = self.parts.iter().any(|parts| !parts.is_empty());
        self.parts.fill_with(BTreeMap::new);
        self.has_reported.fill(false);
        self.awaited = self.parts.len();
        Some(had_parts)
    }

    /// The workers that the open round still needs.
    pub(crate) fn missing(&self) -> Vec<usize> {
        (0..self.parts.len()).filter(|&worker| !self.has_reported[worker]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole(round: u64, worker: usize) -> Arrival {
        Arrival { round, worker, part: 0, is_last: true }
    }

    #[test]
    fn a_round_closes_in_rank_order_whatever_the_order_of_arrival() {
        let mut rounds = Rounds::new(3);
        assert_eq!(rounds.arrive(whole(1, 2), 'c'), Ok(Verdict::Wait));
        assert_eq!(rounds.arrive(whole(1, 0), 'a'), Ok(Verdict::Wait));
        assert_eq!(rounds.missing(), [1]);
        let sends = vec![vec!['a'], vec!['b'], vec!['c']];
        assert_eq!(rounds.arrive(whole(1, 1), 'b'), Ok(Verdict::Close(sends)));
    }

    #[test]
    fn a_repeat_counts_once_before_during_and_after_the_close() {
        let mut rounds = Rounds::new(2);
        assert_eq!(rounds.arrive(whole(1, 0), 'a'), Ok(Verdict::Wait));
        assert_eq!(rounds.arrive(whole(1, 0), 'x'), Ok(Verdict::Wait));
        assert_eq!(rounds.arrive(whole(1, 1), 'b'), Ok(Verdict::Close(vec![vec!['a'], vec!['b']])));
        assert_eq!(rounds.arrive(whole(1, 1), 'x'), Ok(Verdict::Wait));
        rounds.finish();
        assert_eq!(rounds.arrive(whole(1, 1), 'x'), Ok(Verdict::Wait));
        assert_eq!(rounds.missing(), [0, 1]);
    }

    #[test]
    fn a_send_counts_only_when_all_its_parts_are_there() {
        let mut rounds = Rounds::new(1);
        let part = |part, is_last| Arrival { round: 1, worker: 0, part, is_last };
        assert_eq!(rounds.arrive(part(1, false), 'b'), Ok(Verdict::Noted));
        let early = Refusal::PartsMissing { worker: 0, last: 2, found: 1 };
        assert_eq!(rounds.arrive(part(2, true), 'c'), Err(early));
        assert_eq!(rounds.arrive(part(0, false), 'a'), Ok(Verdict::Noted));
        assert_eq!(
            rounds.arrive(part(2, true), 'c'),
            Ok(Verdict::Close(vec![vec!['a', 'b', 'c']]))
        );
    }

    #[test]
    fn unknown_workers_and_other_rounds_are_refused() {
        let mut rounds = Rounds::new(2);
        let unknown = Refusal::UnknownWorker { worker: 2, workers: 2 };
        assert_eq!(rounds.arrive(whole(1, 2), ()), Err(unknown));
        for round in [0, 2, u64::MAX] {
            let refusal = Refusal::OutOfTurn { worker: 0, round, open: 1 };
            assert_eq!(rounds.arrive(whole(round, 0), ()), Err(refusal));
        }
    }
}
