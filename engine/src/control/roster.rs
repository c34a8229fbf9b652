//! The hub's decisions. Events go in and messages come out; there is no I/O and no clock.

use serde_json::Value;

use super::MISSED_BEATS;
use super::deadlock::{self, Standstill};
use super::message::{Cause, FromHub, Hello, Progress, ToHub, condense};

/// Who takes part in a job. Members are numbered workers first, then dedicated servers.
#[derive(Clone, Copy, Debug)]
pub struct Seating {
    /// The ranks.
    pub workers: usize,
    /// The server processes that were started with the job.
    pub servers: usize,
}

impl Seating {
    pub(super) fn members(self) -> usize {
        self.workers + self.servers
    }

    /// Such as `rank 1` or `server 0`.
    pub fn name(self, member: usize) -> String {
        match member.checked_sub(self.workers) {
            None => format!("rank {member}"),
            Some(server) => format!("server {server}"),
        }
    }
}

#[derive(Default)]
struct Seat {
    /// Known once the member has joined.
    host: Option<String>,
    share: Option<Value>,
    has_left: bool,
    missed_beats: u32,
    reached: u64,
    standstill: Option<Standstill>,
}

pub(super) struct Roster {
    seating: Seating,
    seats: Vec<Seat>,
    earliest_departure: Option<Progress>,
    has_said_who_is_behind: bool,
    pub is_released: bool,
    cause: Option<Cause>,
    pub stops_on_signal: bool,
    pub stopped_by: Option<i32>,
}

impl Roster {
    pub(super) fn new(seating: Seating) -> Self {
        let seats = (0..seating.members()).map(|_| Seat::default()).collect();
        Self {
            seating,
            seats,
            earliest_departure: None,
            has_said_who_is_behind: false,
            is_released: false,
            cause: None,
            stops_on_signal: false,
            stopped_by: None,
        }
    }

    pub(super) fn cause(&self) -> Option<&Cause> {
        self.cause.as_ref()
    }

    pub(super) fn has_joined(&self, member: usize) -> bool {
        self.seats.get(member).is_some_and(|seat| seat.host.is_some())
    }

    /// Whether each rank hears what the hub says.
    pub(super) fn listening_ranks(&self) -> Vec<bool> {
        let is_running = self.cause.is_none() && !self.is_released;
        (0..self.seating.workers).map(|rank| is_running && self.has_joined(rank)).collect()
    }

    fn describe(&self, member: usize) -> String {
        let name = self.seating.name(member);
        self.seats[member].host.as_ref().map_or(name.clone(), |host| format!("{name} on {host}"))
    }

    /// Seats a member that knows the token, or says why the job cannot run with it.
    pub(super) fn admit(&mut self, hello: Hello) -> Result<(), String> {
        let Hello { member, workers, host, version, .. } = hello;
        let who = format!("{} on {host}", self.seating.name(member));
        let (ours, expected) = (env!("CARGO_PKG_VERSION"), self.seating.workers);
        if version != ours {
            return Err(format!(
                "{who} runs rowferry {version}, but the job was started by {ours}; install one version everywhere"
            ));
        }
        if workers != expected || member >= self.seats.len() {
            return Err(format!("{who} expects {workers} ranks, but the job has {expected}"));
        }
        if let Some(other) = self.seats[member].host.replace(host) {
            return Err(format!(
                "{who} joined, but that place was taken from {other}; give each process its own rank, and start one job in each"
            ));
        }
        Ok(())
    }

    /// Returns what to tell all members, if anything.
    pub(super) fn hear(&mut self, member: usize, message: ToHub) -> Option<FromHub> {
        self.seats[member].missed_beats = 0;
        match message {
            ToHub::Hello(_) => None,
            ToHub::Beat(reached) => {
                self.seats[member].reached = reached;
                None
            }
            ToHub::Standstill(standstill) => {
                self.seats[member].standstill = standstill;
                let why = deadlock::find(self.seats.iter().map(|seat| seat.standstill.as_ref()))?;
                self.fail(None, why.clone()).and(Some(FromHub::Deadlocked(why)))
            }
            ToHub::WhoIsBehind(_) if self.has_said_who_is_behind => None,
            ToHub::WhoIsBehind(sequence) => {
                self.has_said_who_is_behind = true;
                self.seats[member].reached = sequence;
                let ranks = 0..self.seating.workers;
                Some(FromHub::Behind(
                    ranks.filter(|&rank| self.seats[rank].reached < sequence).collect(),
                ))
            }
            ToHub::Share(value) => {
                self.seats[member].share = Some(value);
                self.seats.iter().all(|seat| seat.share.is_some()).then(|| {
                    let parts = self.seats.iter_mut().flat_map(|seat| seat.share.take());
                    FromHub::Gathered(condense(parts.collect()))
                })
            }
            ToHub::Failed(why) => self.fail(None, format!("{}: {why}", self.describe(member))),
            ToHub::Interrupted(witness) => {
                self.cause.as_mut()?.witness.get_or_insert(witness);
                None
            }
            ToHub::StopsOnSignal => {
                self.stops_on_signal = true;
                None
            }
            ToHub::Stopping(signal) => {
                self.stopped_by = Some(signal);
                None
            }
            ToHub::Overdue { seconds } => self.overdue(member, seconds),
            ToHub::Leave(progress) => self.leave(member, progress),
        }
    }

    fn overdue(&mut self, member: usize, seconds: f64) -> Option<FromHub> {
        let is_leaving = self.seats[member].has_left;
        let is_missing = |&other: &usize| match is_leaving {
            true => other < self.seating.workers && !self.seats[other].has_left,
            false => self.seats[other].share.is_none(),
        };
        let missing = (0..self.seats.len()).filter(is_missing).take(8);
        let missing = missing.map(|other| self.describe(other)).collect::<Vec<_>>().join(", ");
        let what = if is_leaving { "finish" } else { "join the job" };
        self.fail(None, format!("{missing} did not {what} within {seconds} s; read their logs, or raise the timeout if they are only slow"))
    }

    fn leave(&mut self, rank: usize, progress: Progress) -> Option<FromHub> {
        self.seats[rank].has_left = true;
        if self.cause.is_none() && self.seats[..self.seating.workers].iter().all(|s| s.has_left) {
            self.is_released = true;
            return Some(FromHub::Released);
        }
        // Ranks normally leave at one point, so only the first is news.
        let is_earlier = |known: Progress| {
            progress.collectives < known.collectives || progress.rounds < known.rounds
        };
        self.earliest_departure.is_none_or(is_earlier).then(|| {
            self.earliest_departure = Some(progress);
            FromHub::Departed { rank, progress }
        })
    }

    /// A member's process or connection is gone.
    pub(super) fn lose(&mut self, member: usize) -> Option<FromHub> {
        let when =
            if self.has_joined(member) { "before the job did" } else { "without joining the job" };
        self.fail(Some(member), format!("{} ended {when}", self.describe(member)))
    }

    /// One heartbeat's time has passed.
    pub(super) fn tick(&mut self) -> Option<FromHub> {
        let joined = self.seats.iter_mut().filter(|seat| seat.host.is_some());
        joined.for_each(|seat| seat.missed_beats += 1);
        let member = self.seats.iter().position(|seat| seat.missed_beats > MISSED_BEATS)?;
        let who = self.describe(member);
        self.fail(Some(member), format!("{who} has been silent for {MISSED_BEATS} s; it is frozen, or cut off from the network"))
    }

    /// Only the first cause counts: the later ones follow from it.
    pub(super) fn fail(&mut self, lost: Option<usize>, message: String) -> Option<FromHub> {
        (self.cause.is_none() && !self.is_released).then(|| {
            FromHub::Failed(self.cause.insert(Cause { lost, message, witness: None }).clone())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello(member: usize, workers: usize) -> Hello {
        let version = env!("CARGO_PKG_VERSION").to_owned();
        Hello { token: String::new(), version, member, workers, host: format!("host{member}") }
    }

    fn two_ranks_and_a_server() -> Roster {
        let mut roster = Roster::new(Seating { workers: 2, servers: 1 });
        (0..3).for_each(|member| roster.admit(hello(member, 2)).unwrap());
        roster
    }

    #[test]
    fn one_answer_serves_all_who_wait_for_a_late_rank() {
        let mut roster = Roster::new(Seating { workers: 256, servers: 0 });
        (0..255).for_each(|rank| assert_eq!(roster.hear(rank, ToHub::Beat(1)), None));
        let answers = (0..255).filter_map(|rank| roster.hear(rank, ToHub::WhoIsBehind(1)));
        assert_eq!(answers.collect::<Vec<_>>(), [FromHub::Behind(vec![255])]);
    }

    #[test]
    fn the_first_cause_stands() {
        let mut roster = two_ranks_and_a_server();
        assert!(roster.lose(2).is_some());
        assert_eq!(roster.hear(0, ToHub::Failed("connection refused".into())), None);
        assert_eq!(roster.cause().unwrap().message, "server 0 on host2 ended before the job did");
    }

    #[test]
    fn only_the_silent_member_is_called_frozen() {
        let mut roster = two_ranks_and_a_server();
        for _ in 0..MISSED_BEATS {
            assert_eq!(roster.tick(), None);
            roster.hear(0, ToHub::Beat(0));
            roster.hear(2, ToHub::Beat(0));
        }
        roster.tick();
        assert_eq!(roster.cause().unwrap().lost, Some(1));
    }

    #[test]
    fn members_may_go_once_all_ranks_have_left() {
        let mut roster = two_ranks_and_a_server();
        let progress = Progress { collectives: 3, rounds: 1 };
        assert_eq!(
            roster.hear(1, ToHub::Leave(progress)),
            Some(FromHub::Departed { rank: 1, progress })
        );
        assert_eq!(roster.hear(0, ToHub::Leave(progress)), Some(FromHub::Released));
        assert_eq!(roster.lose(1), None);
        assert_eq!(roster.cause(), None);
    }

    #[test]
    fn a_wait_that_is_overdue_names_the_absent() {
        let mut roster = Roster::new(Seating { workers: 2, servers: 0 });
        roster.admit(hello(0, 2)).unwrap();
        roster.hear(0, ToHub::Share(Value::Null));
        roster.hear(0, ToHub::Overdue { seconds: 3.0 });
        assert!(
            roster.cause().unwrap().message.starts_with("rank 1 did not join the job within 3 s")
        );
    }

    #[test]
    fn a_taken_rank_or_another_size_is_refused() {
        let mut roster = two_ranks_and_a_server();
        assert!(roster.admit(hello(1, 2)).unwrap_err().contains("taken"));
        assert!(
            roster.admit(hello(0, 4)).unwrap_err().contains("expects 4 ranks, but the job has 2")
        );
    }
}
