//! Spans as the lines of a Chrome trace.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use serde_json::{Value, json};

/// The most lanes of one track. Further spans share the last, where viewers may hide them.
const LANES: usize = 10_000;

/// A kind of span. Each has rows of its own in the viewer, in this order. Its name in lower
/// case is its category in the file, and so part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Track {
    /// The parts of a step of `rowferry train`.
    Phases,
    /// The thread of `rowferry train` that reads ahead.
    Reading,
    /// The program's time between two waits.
    Compute,
    /// The program's time in which it is blocked on other ranks or on shards.
    Waits,
    /// A collective, from its turn to its end.
    Collectives,
    /// A call to a shard, as the caller sees it.
    Calls,
    /// A call as the shard sees it, with its wait for the other ranks.
    Answers,
    /// A shard's own work on rows.
    Shard,
    /// The reads and writes of rows that do not fit in memory.
    Disk,
}

/// Who records.
#[derive(Clone, Debug)]
pub struct Process {
    /// Tells it from the others that share the file.
    pub number: u32,
    /// Such as `rank 3 on node1`.
    pub name: String,
}

pub(crate) struct Event {
    pub track: Track,
    pub name: String,
    pub start: Instant,
    pub end: Instant,
}

/// Turns one process's events into trace records.
pub(crate) struct Encoder {
    process: Process,
    /// One moment on both clocks. Processes share only the wall clock, which may jump.
    epoch: (Instant, u64),
    /// When each lane is free again. Viewers need the spans of a lane not to overlap.
    lanes: BTreeMap<Track, Vec<u64>>,
}

impl Encoder {
    pub(crate) fn new(process: Process) -> Self {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        Self { process, epoch: (Instant::now(), now), lanes: BTreeMap::new() }
    }

    fn microseconds(&self, time: Instant) -> u64 {
        self.epoch.1 + time.saturating_duration_since(self.epoch.0).as_micros() as u64
    }

    /// Each batch names its process and lanes, since a later job may have emptied the file.
    pub(crate) fn encode(&mut self, events: &[Event]) -> Vec<String> {
        let pid = self.process.number;
        let label = |kind: &str, tid: usize, name: &str| -> Value {
            json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}})
        };
        let mut records = vec![label("process_name", 0, &self.process.name).to_string()];
        let mut used = BTreeMap::new();
        for Event { track, name, start, end } in events {
            let start = self.microseconds(*start);
            let end = self.microseconds(*end);
            let tid = (*track as usize + 1) * LANES + self.take_lane(*track, start, end);
            let name = json!(name);
            let category = format!("{track:?}").to_lowercase();
            let length = end - start;
            records.push(format!(
                r#"{{"ph":"X","cat":"{category}","name":{name},"pid":{pid},"tid":{tid},"ts":{start},"dur":{length}}}"#
            ));
            used.insert(tid, category);
        }
        records.extend(used.iter().map(|(&tid, name)| label("thread_name", tid, name).to_string()));
        records
    }

    fn take_lane(&mut self, track: Track, start: u64, end: u64) -> usize {
        let lanes = self.lanes.entry(track).or_default();
        let free = lanes.iter().position(|&free_at| free_at <= start);
        let lane = free.unwrap_or(lanes.len().min(LANES - 1));
        lanes.resize(lanes.len().max(lane + 1), 0);
        lanes[lane] = end;
        lane
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn overlapping_spans_get_lanes_of_their_own_and_names_stay_text() {
        let mut encoder = Encoder::new(Process { number: 3, name: "rank \"3\"".to_owned() });
        let (zero, wall) = encoder.epoch;
        let name = "a\"},\n{\\";
        let events = [(0, 10), (5, 12), (10, 20), (1, 30)].map(|(start, end)| Event {
            track: Track::Calls,
            name: name.to_owned(),
            start: zero + Duration::from_micros(start),
            end: zero + Duration::from_micros(end),
        });
        let lines = encoder.encode(&events);
        assert!(lines.iter().all(|line| !line.contains('\n')));
        let records: Vec<Value> = lines.iter().map(|line| line.parse().unwrap()).collect();
        assert_eq!(records[0]["args"]["name"], "rank \"3\"");
        let lanes = records[1..5].iter().map(|span| span["tid"].as_u64().unwrap() % 10);
        assert!(lanes.eq([0, 1, 0, 2]));
        assert_eq!((&records[2]["ts"], &records[2]["dur"]), (&json!(wall + 5), &json!(7)));
        assert_eq!(records[2]["name"], name);
    }
}
