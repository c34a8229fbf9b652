//! The coordinator's decisions. Events go in and messages come out; there is no I/O and no clock.

use rowferry_pserver::{Event, ReplicaMap};
use serde_json::Value;

use super::deadlock::{self, Blocked, Progress};
use super::heartbeat::{Heartbeat, MISSED_HEARTBEATS};
use super::message::{Cause, FromCoordinator, Hello, ToCoordinator, condense};
use crate::variables::HEARTBEAT;

/// Who takes part in a job. Participants are numbered workers first, then dedicated servers.
#[derive(Clone, Copy, Debug)]
pub struct JobSize {
    pub workers: usize,
    /// The server processes that were started with the job.
    pub servers: usize,
}

impl JobSize {
    pub(super) fn participants(self) -> usize {
        self.workers + self.servers
    }

    /// Such as `rank 1` or `server 0`.
    pub(crate) fn name(self, participant: usize) -> String {
        match participant.checked_sub(self.workers) {
            None => format!("rank {participant}"),
            Some(server) => format!("server {server}"),
        }
    }
}

#[derive(Default)]
struct Entry {
    /// Known once the participant has joined.
    host: Option<String>,
    /// Of the allgather that is under way.
    part: Option<Value>,
    has_left: bool,
    missed_heartbeats: u32,
    reached: u64,
    blocked: Option<Blocked>,
}

/// How a job is ending, if it is.
#[derive(Clone, Default)]
pub(crate) struct Status {
    /// Why the job ended early.
    pub cause: Option<Cause>,
    /// Whether all ranks have finished.
    pub is_released: bool,
    /// Whether the ranks ask after their steps whether to stop.
    pub stops_on_signal: bool,
    /// The signal because of which the ranks stopped early.
    pub stopped_by: Option<i32>,
    /// Whether a rank has begun to save after the failure.
    pub is_rescuing: bool,
}

pub(super) struct Membership {
    size: JobSize,
    heartbeat: Heartbeat,
    entries: Vec<Entry>,
    earliest_departure: Option<Progress>,
    has_answered_who_is_behind: bool,
    pub replicas: Option<ReplicaMap>,
    replicating_ranks: usize,
    pub status: Status,
}

impl Membership {
    pub(super) fn new(size: JobSize, heartbeat: Heartbeat) -> Self {
        let entries = (0..size.participants()).map(|_| Entry::default()).collect();
        Self {
            size,
            heartbeat,
            entries,
            earliest_departure: None,
            has_answered_who_is_behind: false,
            replicas: None,
            replicating_ranks: 0,
            status: Status::default(),
        }
    }

    pub(super) fn has_joined(&self, participant: usize) -> bool {
        self.entries.get(participant).is_some_and(|entry| entry.host.is_some())
    }

    /// Whether each rank hears what the coordinator says.
    pub(super) fn listening_ranks(&self) -> Vec<bool> {
        let is_running = self.status.cause.is_none() && !self.status.is_released;
        (0..self.size.workers).map(|rank| is_running && self.has_joined(rank)).collect()
    }

    fn describe(&self, participant: usize) -> String {
        let name = self.size.name(participant);
        let Some(host) = &self.entries[participant].host else { return name };
        format!("{name} on {host}")
    }

    /// Admits a participant that knows the token, or says why the job cannot run with it.
    pub(super) fn admit(&mut self, hello: Hello) -> Result<(), String> {
        let Hello { participant, workers, host, version, heartbeat, .. } = hello;
        let who = format!("{} on {host}", self.size.name(participant));
        let ours = env!("CARGO_PKG_VERSION");
        let expected = self.size.workers;
        if version != ours {
            return Err(format!(
                "{who} runs rowferry {version}, but the job was started by {ours}; install one version everywhere"
            ));
        }
        if workers != expected || participant >= self.entries.len() {
            return Err(format!("{who} expects {workers} ranks, but the job has {expected}"));
        }
        if heartbeat != self.heartbeat {
            return Err(format!(
                "{who} sends a heartbeat every {:?}, but the job every {:?}; give all its processes the same {HEARTBEAT}",
                heartbeat.0, self.heartbeat.0
            ));
        }
        if let Some(other) = self.entries[participant].host.replace(host) {
            return Err(format!(
                "{who} joined, but that place was taken from {other}; give each process its own rank, and start one job in each"
            ));
        }
        Ok(())
    }

    /// Returns what to tell all participants, if anything.
    pub(super) fn handle(
        &mut self,
        participant: usize,
        message: ToCoordinator,
    ) -> Option<FromCoordinator> {
        let entry = &mut self.entries[participant];
        entry.missed_heartbeats = 0;
        match message {
            ToCoordinator::Hello(_) => {}
            ToCoordinator::Heartbeat(reached) => entry.reached = reached,
            ToCoordinator::StopsOnSignal => self.status.stops_on_signal = true,
            ToCoordinator::Stopping(signal) => self.status.stopped_by = Some(signal),
            ToCoordinator::Interrupted(call) => {
                self.status.cause.as_mut()?.interrupted_call.get_or_insert(call);
            }
            ToCoordinator::Blocked(blocked) => {
                entry.blocked = blocked;
                let why = deadlock::find(self.entries.iter().map(|entry| entry.blocked.as_ref()))?;
                return self.fail(None, why.clone()).and(Some(FromCoordinator::Deadlocked(why)));
            }
            ToCoordinator::WhoIsBehind(_) if self.has_answered_who_is_behind => {}
            ToCoordinator::WhoIsBehind(sequence) => {
                self.has_answered_who_is_behind = true;
                entry.reached = sequence;
                let behind = (0..self.size.workers).filter(|&r| self.entries[r].reached < sequence);
                return Some(FromCoordinator::Behind(behind.collect()));
            }
            ToCoordinator::Allgather(value) => {
                entry.part = Some(value);
                if self.entries.iter().all(|entry| entry.part.is_some()) {
                    let parts = self.entries.iter_mut().filter_map(|entry| entry.part.take());
                    return Some(FromCoordinator::Gathered(condense(parts.collect())));
                }
            }
            ToCoordinator::Failed(why) => {
                return self.fail(None, format!("{}: {why}", self.describe(participant)));
            }
            ToCoordinator::TimedOut { seconds } => return self.time_out(participant, seconds),
            ToCoordinator::Replicate(servers) => {
                // No rank may miss a change of the map.
                self.replicating_ranks += 1;
                if self.replicating_ranks == self.size.workers {
                    self.replicas = Some(ReplicaMap::new(servers));
                }
            }
            ToCoordinator::Replicas(event) => return self.move_replicas(event),
            ToCoordinator::Rescuing => self.status.is_rescuing = true,
            ToCoordinator::Leave(progress) => return self.leave(participant, progress),
        }
        None
    }

    pub(super) fn move_replicas(&mut self, event: Event) -> Option<FromCoordinator> {
        let is_running = self.status.cause.is_none() && !self.status.is_released;
        let map = self.replicas.as_mut().filter(|_| is_running)?;
        let before = map.places.clone();
        match map.apply(event) {
            Ok(news) if news.is_empty() && map.places == before => None,
            Ok(news) => Some(FromCoordinator::Replicas { places: map.places.clone(), news }),
            Err(why) => self.fail(None, why),
        }
    }

    fn time_out(&mut self, participant: usize, seconds: f64) -> Option<FromCoordinator> {
        let is_leaving = self.entries[participant].has_left;
        let is_missing = |&other: &usize| match is_leaving {
            true => other < self.size.workers && !self.entries[other].has_left,
            false => self.entries[other].part.is_none(),
        };
        let missing = (0..self.entries.len()).filter(is_missing).take(8);
        let missing = missing.map(|other| self.describe(other)).collect::<Vec<_>>().join(", ");
        let what = if is_leaving { "finish" } else { "join the job" };
        self.fail(None, format!("{missing} did not {what} within {seconds} s; read their logs, or raise the timeout if they are only slow"))
    }

    fn leave(&mut self, rank: usize, progress: Progress) -> Option<FromCoordinator> {
        self.entries[rank].has_left = true;
        let have_all_left = self.entries[..self.size.workers].iter().all(|entry| entry.has_left);
        if have_all_left && self.status.cause.is_none() {
            self.status.is_released = true;
            return Some(FromCoordinator::Released);
        }
        // Ranks normally leave at one point, so only the first is announced.
        let is_earlier = |known: Progress| {
            progress.collectives < known.collectives || progress.rounds < known.rounds
        };
        if !self.earliest_departure.is_none_or(is_earlier) {
            return None;
        }
        self.earliest_departure = Some(progress);
        Some(FromCoordinator::Departed { rank, progress })
    }

    /// A participant's process or connection is gone.
    pub(super) fn lose(&mut self, participant: usize) -> Option<FromCoordinator> {
        let has_joined = self.has_joined(participant);
        let when = if has_joined { "before the job did" } else { "without joining the job" };
        self.fail(Some(participant), format!("{} ended {when}", self.describe(participant)))
    }

    /// One heartbeat's time has passed.
    pub(super) fn tick(&mut self) -> Option<FromCoordinator> {
        for entry in self.entries.iter_mut().filter(|entry| entry.host.is_some()) {
            entry.missed_heartbeats += 1;
        }
        let silent = self.entries.iter().position(|it| it.missed_heartbeats > MISSED_HEARTBEATS)?;
        self.fail(Some(silent), self.heartbeat.describe_silence(&self.describe(silent)))
    }

    /// Only the first cause counts: the later ones follow from it.
    pub(super) fn fail(&mut self, lost: Option<usize>, message: String) -> Option<FromCoordinator> {
        if self.status.cause.is_some() || self.status.is_released {
            return None;
        }
        let cause = self.status.cause.insert(Cause { lost, message, interrupted_call: None });
        Some(FromCoordinator::Failed(cause.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(participant: usize, workers: usize) -> Hello {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Hello {
            token: String::new(),
            version,
            participant,
            workers,
            host: format!("host{participant}"),
            heartbeat: Heartbeat::DEFAULT,
        }
    }

    fn two_ranks_and_a_server() -> Membership {
        let mut membership =
            Membership::new(JobSize { workers: 2, servers: 1 }, Heartbeat::DEFAULT);
        for participant in 0..3 {
            membership.admit(hello(participant, 2)).unwrap();
        }
        membership
    }

    #[test]
    fn one_answer_serves_all_who_wait_for_a_late_rank() {
        let mut membership =
            Membership::new(JobSize { workers: 256, servers: 0 }, Heartbeat::DEFAULT);
        for rank in 0..255 {
            assert_eq!(membership.handle(rank, ToCoordinator::Heartbeat(1)), None);
        }
        let answers =
            (0..255).filter_map(|rank| membership.handle(rank, ToCoordinator::WhoIsBehind(1)));
        assert_eq!(answers.collect::<Vec<_>>(), [FromCoordinator::Behind(vec![255])]);
    }

    #[test]
    fn the_first_cause_stands() {
        let mut membership = two_ranks_and_a_server();
        assert!(membership.lose(2).is_some());
        assert_eq!(membership.handle(0, ToCoordinator::Failed("connection refused".into())), None);
        assert_eq!(
            membership.status.cause.unwrap().message,
            "server 0 on host2 ended before the job did"
        );
    }

    #[test]
    fn only_the_silent_participant_is_called_frozen() {
        let mut membership = two_ranks_and_a_server();
        for _ in 0..MISSED_HEARTBEATS {
            assert_eq!(membership.tick(), None);
            membership.handle(0, ToCoordinator::Heartbeat(0));
            membership.handle(2, ToCoordinator::Heartbeat(0));
        }
        membership.tick();
        assert_eq!(membership.status.cause.unwrap().lost, Some(1));
    }

    #[test]
    fn participants_may_go_once_all_ranks_have_left() {
        let mut membership = two_ranks_and_a_server();
        let progress = Progress { collectives: 3, rounds: 1 };
        assert_eq!(
            membership.handle(1, ToCoordinator::Leave(progress)),
            Some(FromCoordinator::Departed { rank: 1, progress })
        );
        assert_eq!(
            membership.handle(0, ToCoordinator::Leave(progress)),
            Some(FromCoordinator::Released)
        );
        assert_eq!(membership.lose(1), None);
        assert_eq!(membership.status.cause, None);
    }

    #[test]
    fn a_wait_that_times_out_names_the_absent() {
        let mut membership =
            Membership::new(JobSize { workers: 2, servers: 0 }, Heartbeat::DEFAULT);
        membership.admit(hello(0, 2)).unwrap();
        membership.handle(0, ToCoordinator::Allgather(Value::Null));
        membership.handle(0, ToCoordinator::TimedOut { seconds: 3.0 });
        let message = membership.status.cause.unwrap().message;
        assert!(message.starts_with("rank 1 did not join the job within 3 s"));
    }

    #[test]
    fn a_taken_rank_another_size_or_another_heartbeat_is_refused() {
        let mut membership = two_ranks_and_a_server();
        assert!(membership.admit(hello(1, 2)).unwrap_err().contains("taken"));
        let slower = Hello { heartbeat: Heartbeat(2 * Heartbeat::DEFAULT.0), ..hello(1, 2) };
        assert!(membership.admit(slower).unwrap_err().contains("every 2s, but the job every 1s"));
        assert!(
            membership
                .admit(hello(0, 4))
                .unwrap_err()
                .contains("expects 4 ranks, but the job has 2")
        );
    }
}
