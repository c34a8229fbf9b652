//! Calls and replies between the processes of a host, gathered into one message for each.

use std::collections::HashMap;

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;
use prost::Message;
use rowferry_serialization::{Rope, RopeWriter};
use tokio::sync::{Notify, oneshot};
use tonic::{Code, Status};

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

/// A call from another process.
pub(crate) struct Request {
    pub(crate) from: ReturnAddress,
    pub(crate) method: String,
    pub(crate) body: Rope,
}

pub(crate) struct ReturnAddress {
    process: usize,
    call: u64,
}

pub(crate) struct Outbox {
    state: Mutex<State>,
    /// Tells that there is something to [`take`](Self::take).
    pub(super) has_mail: Notify,
}

struct State {
    /// By process.
    messages: Vec<RopeWriter>,
    calls: u64,
    unanswered: HashMap<u64, oneshot::Sender<Result<Rope, Status>>>,
}

pub(crate) fn garbled(why: prost::DecodeError) -> Status {
    Status::internal(why.to_string())
}

impl Outbox {
    pub(crate) fn new(processes: usize) -> Self {
        let messages = (0..processes).map(|_| RopeWriter::default()).collect();
        let state = State { messages, calls: 0, unanswered: HashMap::new() };
        Self { state: Mutex::new(state), has_mail: Notify::new() }
    }

    fn post(&self, process: usize, header: &Header, write_body: impl FnOnce(&mut RopeWriter)) {
        let mut state = self.state.lock();
        let message = &mut state.messages[process];
        message.put_slice(&header.encode_length_delimited_to_vec());
        write_body(message);
        self.has_mail.notify_one();
    }

    pub(crate) async fn call<R: Message + Default>(
        &self,
        process: usize,
        method: &str,
        request: &impl Message,
    ) -> Result<R, Status> {
        let (sender, reply) = oneshot::channel();
        let call = {
            let mut state = self.state.lock();
            state.calls += 1;
            let call = state.calls;
            state.unanswered.insert(call, sender);
            call
        };
        let bytes = request.encoded_len() as u64;
        let header = Header { call, method: method.to_owned(), bytes, ..Header::default() };
        self.post(process, &header, |message| request.encode_raw(message));
        let reply = reply.await.map_err(|_| Status::cancelled("the round has ended"))??;
        R::decode(reply).map_err(garbled)
    }

    pub(crate) fn reply(&self, to: ReturnAddress, reply: Result<Rope, Status>) {
        let mut header = Header { call: to.call, ..Header::default() };
        let body = reply.unwrap_or_else(|status| {
            header.code = status.code().into();
            header.refusal = status.message().to_owned();
            Rope::default()
        });
        header.bytes = body.remaining() as u64;
        self.post(to.process, &header, |message| message.append(body));
    }

    /// What has been gathered for each process: nothing, or a packed message.
    pub(crate) fn take(&self) -> Vec<Rope> {
        let pack = |message: &mut RopeWriter| match message.written() {
            0 => Rope::default(),
            _ => std::mem::take(message).finish().pack(),
        };
        self.state.lock().messages.iter_mut().map(pack).collect()
    }

    /// Hands the replies in what another process has taken to their calls, and returns its requests.
    pub(crate) fn receive(&self, process: usize, packed: Bytes) -> Vec<Request> {
        let mut requests = Vec::new();
        let mut message = if packed.is_empty() { Rope::default() } else { Rope::unpack(packed) };
        while message.has_remaining() {
            let Header { call, method, code, refusal, bytes } =
                Header::decode_length_delimited(&mut message).expect("an outbox wrote it");
            let body = message.split_to(bytes as usize);
            if !method.is_empty() {
                requests.push(Request { from: ReturnAddress { process, call }, method, body });
            } else if let Some(sender) = self.state.lock().unanswered.remove(&call) {
                // Its caller may have given up, when another shard refused.
                let _ = sender.send(match Code::from(code) {
                    Code::Ok => Ok(body),
                    code => Err(Status::new(code, refusal)),
                });
            }
        }
        requests
    }

    /// Forgets all that a failed round has left.
    pub(crate) fn clear(&self) {
        self.take();
        self.state.lock().unanswered.clear();
    }
}

pub(crate) fn encode(message: &impl Message) -> Rope {
    let mut encoded = RopeWriter::default();
    message.encode_raw(&mut encoded);
    encoded.finish()
}
