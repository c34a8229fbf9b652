//! Finds ranks that wait for each other, some for rows and some in a collective. There is no I/O
//! and no clock.
//!
//! Collectives compare their signatures, but a round on the shards is none of them. A rank that
//! is blocked starts nothing, so ranks that each need what another has not started stay that way
//! however old their reports are.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// How many collectives and rounds a rank has started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub collectives: u64,
    pub rounds: u64,
}

/// A rank whose threads that start collectives and rounds are all waiting.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Blocked {
    pub started: Progress,
    /// The optimizer of its last round.
    pub optimizer: String,
    /// For each thread, what all ranks must start before it can go on.
    pub needs: Vec<Progress>,
}

/// A sentence about two ranks that wait for each other, if any do.
pub(super) fn find<'a>(ranks: impl Iterator<Item = Option<&'a Blocked>>) -> Option<String> {
    let waiting = ranks.enumerate().filter_map(|(rank, blocked)| Some((rank, blocked?)));
    let mut stuck: Vec<_> = waiting.collect();
    if let Some(why) = in_different_rounds(&stuck) {
        return Some(why);
    }
    loop {
        let &(on_rows, first) = stuck.iter().min_by_key(|(_, it)| it.started.collectives)?;
        let &(on_collective, second) = stuck.iter().min_by_key(|(_, it)| it.started.rounds)?;
        let collectives = first.started.collectives;
        let rounds = second.started.rounds;
        let is_unmet = |need: &Progress| need.collectives > collectives || need.rounds > rounds;
        // Whoever can go on may yet start what the others need.
        let before = stuck.len();
        stuck.retain(|(_, blocked)| blocked.needs.iter().all(is_unmet));
        if stuck.len() == before {
            return Some(format!(
                "ranks disagree: rank {on_rows} waits for row update {}, which rank \
                 {on_collective} has not sent, while rank {on_collective} waits for collective {}, \
                 which rank {on_rows} has not called; every rank must take the same steps and make \
                 the same collective calls, in the same order",
                rounds + 1,
                collectives + 1
            ));
        }
    }
}

/// A rank starts a round only once its last has ended, so two that differ in one can end neither.
fn in_different_rounds(stuck: &[(usize, &Blocked)]) -> Option<String> {
    let mut firsts = HashMap::new();
    for &(rank, own) in stuck {
        let (other, theirs) = *firsts.entry(own.started.rounds).or_insert((rank, &own.optimizer));
        if *theirs != own.optimizer {
            return Some(format!(
                "ranks disagree: row update {} is that of optimizer {theirs:?} on rank {other}, but \
                 of {:?} on rank {rank}; every rank must step the same optimizers, in the same order",
                own.started.rounds, own.optimizer
            ));
        }
    }
    None
}

/// Decides at each heartbeat what a rank tells the coordinator. Short waits are not reported.
#[derive(Default)]
pub(super) struct Reporter {
    seen: Option<Blocked>,
    /// In heartbeats.
    unchanged_for: u32,
    is_reported: bool,
}

impl Reporter {
    const STEADY_HEARTBEATS: u32 = 2;

    /// The rank's new state, if the coordinator should hear of it.
    pub(super) fn on_heartbeat(&mut self, now: Option<Blocked>) -> Option<Option<Blocked>> {
        if now != self.seen {
            let was_reported = self.is_reported;
            *self = Self { seen: now, ..Self::default() };
            return was_reported.then_some(None);
        }
        self.unchanged_for = self.unchanged_for.saturating_add(1);
        if now.is_none() || self.is_reported || self.unchanged_for < Self::STEADY_HEARTBEATS {
            return None;
        }
        self.is_reported = true;
        Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collective(number: u64) -> Progress {
        Progress { collectives: number, rounds: 0 }
    }

    fn round(number: u64) -> Progress {
        Progress { collectives: 0, rounds: number }
    }

    fn waits(collectives: u64, rounds: u64, needs: &[Progress]) -> Option<Blocked> {
        let started = Progress { collectives, rounds };
        Some(Blocked { started, optimizer: "a".to_owned(), needs: needs.to_vec() })
    }

    fn find_in(ranks: &[Option<Blocked>]) -> Option<String> {
        find(ranks.iter().map(Option::as_ref))
    }

    #[test]
    fn two_ranks_that_wait_for_each_other_are_named_whatever_the_others_do() {
        let on_rows = waits(4, 2, &[round(2)]);
        let on_collective = waits(6, 1, &[collective(5)]);
        for other in [None, on_rows.clone(), waits(1, 0, &[collective(1)])] {
            let why = find_in(&[on_collective.clone(), on_rows.clone(), other]).unwrap();
            assert!(why.contains("rank 1 waits for row update 2, which rank 0 has not"), "{why}");
            assert!(why.contains("rank 0 waits for collective 5, which rank 1 has not"), "{why}");
        }
    }

    #[test]
    fn waits_that_can_still_end_are_no_deadlock() {
        let on_rows = waits(4, 2, &[round(2)]);
        let others = [
            ("is slow", None),
            ("waits for a slow shard too", on_rows.clone()),
            ("waits for a slow transfer, with more started", waits(6, 1, &[collective(4)])),
            ("has sent the round", waits(5, 2, &[collective(5)])),
            ("has a thread that can go on", waits(5, 1, &[collective(5), round(1)])),
        ];
        for (case, other) in others {
            assert_eq!(find_in(&[on_rows.clone(), other]), None, "the other rank {case}");
        }
        assert_eq!(find_in(&[waits(4, 2, &[round(1)]), waits(5, 1, &[collective(5)])]), None);
    }

    #[test]
    fn ranks_in_rounds_of_different_optimizers_are_named_unless_one_is_ahead() {
        let of_b =
            |rounds| Some(Blocked { optimizer: "b".to_owned(), ..waits(4, rounds, &[round(2)])? });
        let why = find_in(&[waits(4, 2, &[round(2)]), None, of_b(2)]).unwrap();
        assert!(why.contains("optimizer \"a\" on rank 0, but of \"b\" on rank 2"), "{why}");
        assert_eq!(find_in(&[waits(4, 2, &[round(2)]), of_b(3)]), None);
    }

    #[test]
    fn only_a_long_wait_is_reported_and_then_taken_back() {
        let mut reporter = Reporter::default();
        let long = waits(9, 0, &[collective(9)]);
        for number in 1..9 {
            assert_eq!(reporter.on_heartbeat(waits(number, 0, &[collective(number)])), None);
        }
        let told = [(); 5].map(|()| reporter.on_heartbeat(long.clone()));
        assert_eq!(told, [None, None, Some(long), None, None]);
        assert_eq!([(); 4].map(|()| reporter.on_heartbeat(None)), [Some(None), None, None, None]);
    }
}
