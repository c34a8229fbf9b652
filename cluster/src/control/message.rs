//! What participants and the coordinator send each other: one JSON value a line.

use std::io::ErrorKind::{Interrupted, InvalidData, UnexpectedEof, WouldBlock};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use rowferry_pserver::{Event, Place};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::deadlock::{Blocked, Progress};
use super::heartbeat::Heartbeat;

/// The longest wait for a write, or for the coordinator's answer to a failure.
pub(super) const REPLY_TIMEOUT: Duration = Duration::from_secs(1);

/// Why a job ended early.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cause {
    /// The participant whose process went away or silent, if that is what happened.
    pub lost: Option<usize>,
    /// A sentence that names who failed.
    pub message: String,
    /// The call in which the first of the others learnt of it.
    pub interrupted_call: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub token: String,
    pub version: String,
    pub participant: usize,
    pub workers: usize,
    pub host: String,
    pub heartbeat: Heartbeat,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToCoordinator {
    Hello(Hello),
    /// This participant's part of an allgather.
    Allgather(Value),
    /// With the last collective that this participant has reached.
    Heartbeat(u64),
    /// This rank has been blocked for a while, or no longer is.
    Blocked(Option<Blocked>),
    /// Asks which ranks have not reached this collective.
    WhoIsBehind(u64),
    /// This participant has waited for the others for the whole timeout.
    TimedOut {
        seconds: f64,
    },
    Failed(String),
    /// Where this participant was when the job ended under it.
    Interrupted(String),
    /// The ranks ask after their steps whether to stop.
    StopsOnSignal,
    /// The ranks have agreed to stop early, because of this signal.
    Stopping(i32),
    /// The job has two replicas, on these servers.
    Replicate(Vec<String>),
    Replicas(Event),
    /// The job has failed, and this rank may save what is left.
    Rescuing,
    Leave(Progress),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum FromCoordinator {
    /// Every participant's part, after [`condense`].
    Gathered(Vec<Value>),
    /// Sent to all and only once, since the first to ask then ends the job.
    Behind(Vec<usize>),
    Heartbeat,
    Failed(Cause),
    /// The job has failed because its ranks wait for each other.
    Deadlocked(String),
    /// A rank is done, and will take part in nothing past this point.
    Departed {
        rank: usize,
        progress: Progress,
    },
    /// The launcher got this signal, and so did the process group `reached`.
    Stop {
        signal: i32,
        reached: Option<i32>,
    },
    /// Where the shards are now, and what the user should hear of that.
    Replicas {
        places: Vec<Place>,
        news: Vec<String>,
    },
    /// All ranks are done.
    Released,
}

pub(super) fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("no message has a map with odd keys");
    line.push(b'\n');
    line
}

pub(super) fn write(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&line(message))
}

/// Drops each field that is as in the part before; all parts have the same fields. Every participant
/// gets every part, and neighbours differ in little.
pub(super) fn condense(mut parts: Vec<Value>) -> Vec<Value> {
    for at in (1..parts.len()).rev() {
        if let [Value::Object(before), Value::Object(part)] = &mut parts[at - 1..=at] {
            part.retain(|name, value| before.get(name) != Some(value));
        }
    }
    parts
}

/// Undoes [`condense`].
pub(super) fn restore(mut parts: Vec<Value>) -> Vec<Value> {
    for at in 1..parts.len() {
        if let [Value::Object(before), Value::Object(part)] = &mut parts[at - 1..=at] {
            for (name, value) in before {
                part.entry(name).or_insert_with(|| value.clone());
            }
        }
    }
    parts
}

/// The bytes of a line that has not yet arrived in full.
#[derive(Default)]
pub(super) struct Inbox(Vec<u8>);

impl Inbox {
    /// Reads once, and returns the messages that this completes. A closed stream is an error.
    pub(super) fn read<M: DeserializeOwned>(
        &mut self,
        mut stream: &TcpStream,
        longest_line: usize,
    ) -> io::Result<Vec<M>> {
        let mut chunk = [0; 16 << 10];
        let read = match stream.read(&mut chunk) {
            Ok(0) => return Err(UnexpectedEof.into()),
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => 0,
            other => other?,
        };
        let known = self.0.len();
        self.0.extend_from_slice(&chunk[..read]);
        let whole =
            chunk[..read].iter().rposition(|&byte| byte == b'\n').map_or(0, |at| known + at + 1);
        let messages = serde_json::Deserializer::from_slice(&self.0[..whole]).into_iter();
        let messages = messages.collect::<Result<_, _>>()?;
        self.0.drain(..whole);
        if self.0.len() > longest_line {
            return Err(InvalidData.into());
        }
        Ok(messages)
    }
}
