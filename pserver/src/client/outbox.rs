//! Calls and replies between the workers of a host, gathered into one message for each worker.

use std::collections::HashMap;

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;
use prost::Message;
use rowferry_serialization::{Rope, RopeWriter};
use tokio::sync::oneshot;
use tonic::{Code, Status};

use crate::shard::Call;

/// Comes before each call and each reply.
#[derive(Message)]
struct Header {
    #[prost(uint64, tag = 1)]
    call: u64,
    /// Empty in a reply.
    #[prost(string, tag = 2)]
    method: String,
    #[prost(int32, tag = 3)]
    code: i32,
    #[prost(string, tag = 4)]
    refusal: String,
    /// Of the request or the reply that follows.
    #[prost(uint64, tag = 5)]
    bytes: u64,
}

/// A call from another worker to this one's shard.
pub(super) struct Request {
    pub(super) worker: usize,
    pub(super) call: u64,
    pub(super) method: String,
    pub(super) bytes: Bytes,
}

pub(super) struct Outbox(Mutex<State>);

struct State {
    /// By worker.
    messages: Vec<RopeWriter>,
    calls: u64,
    unanswered: HashMap<u64, oneshot::Sender<Result<Bytes, Status>>>,
}

impl State {
    fn start(&mut self, worker: usize, header: &Header) -> &mut RopeWriter {
        let message = &mut self.messages[worker];
        message.put_slice(&header.encode_length_delimited_to_vec());
        message
    }
}

fn garbled(why: prost::DecodeError) -> Status {
    Status::internal(why.to_string())
}

impl Outbox {
    pub(super) fn new(workers: usize) -> Self {
        let messages = (0..workers).map(|_| RopeWriter::default()).collect();
        Self(Mutex::new(State { messages, calls: 0, unanswered: HashMap::new() }))
    }

    pub(super) async fn call<C: Call>(
        &self,
        worker: usize,
        request: &C,
    ) -> Result<C::Reply, Status> {
        let (sender, reply) = oneshot::channel();
        {
            let mut state = self.0.lock();
            state.calls += 1;
            let call = state.calls;
            state.unanswered.insert(call, sender);
            let bytes = request.encoded_len() as u64;
            let header = Header { call, method: C::METHOD.to_owned(), bytes, ..Header::default() };
            request.encode_raw(state.start(worker, &header));
        }
        let reply = reply.await.map_err(|_| Status::cancelled("the round has ended"))??;
        C::Reply::decode(reply).map_err(garbled)
    }

    pub(super) fn reply(&self, worker: usize, call: u64, reply: Result<Rope, Status>) {
        let mut state = self.0.lock();
        let header = Header { call, ..Header::default() };
        match reply {
            Ok(reply) => state
                .start(worker, &Header { bytes: reply.remaining() as u64, ..header })
                .put(reply),
            Err(status) => {
                let refusal = status.message().to_owned();
                state.start(worker, &Header { code: status.code().into(), refusal, ..header });
            }
        }
    }

    /// What has been gathered for each worker.
    pub(super) fn take(&self) -> Vec<Rope> {
        self.0.lock().messages.iter_mut().map(|message| std::mem::take(message).finish()).collect()
    }

    /// Hands the replies in a worker's message to their calls, and returns its requests.
    pub(super) fn receive(
        &self,
        worker: usize,
        mut message: Bytes,
    ) -> Result<Vec<Request>, Status> {
        let mut requests = Vec::new();
        while message.has_remaining() {
            let header = Header::decode_length_delimited(&mut message).map_err(garbled)?;
            let Header { call, method, code, refusal, bytes } = header;
            let bytes = message.split_to(message.len().min(bytes as usize));
            if !method.is_empty() {
                requests.push(Request { worker, call, method, bytes });
            } else if let Some(sender) = self.0.lock().unanswered.remove(&call) {
                // Its caller may have given up, when another shard refused.
                let _ = sender.send(match Code::from(code) {
                    Code::Ok => Ok(bytes),
                    code => Err(Status::new(code, refusal)),
                });
            }
        }
        Ok(requests)
    }

    /// Forgets all that a failed round has left.
    pub(super) fn clear(&self) {
        self.take();
        self.0.lock().unanswered.clear();
    }
}
