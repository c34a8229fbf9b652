//! Calls between the processes of a host, through shared memory.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use rowferry_serialization::Rope;
use rowferry_shm::Rings;
use tokio::net::unix::pipe;

use super::outbox::{Outbox, Request};
use super::spare::SpareBuffers;

/// The processes of a job that share memory with this one, numbered with the workers first.
pub struct Neighbours {
    pub(crate) own: usize,
    pub(crate) workers: usize,
    /// The process that holds each of the host's shards.
    pub(crate) holders: BTreeMap<u32, usize>,
    pub(crate) outbox: Arc<Outbox>,
    processes: usize,
}

impl Neighbours {
    /// `shards` has the number of each process's shard, if it holds one.
    pub fn new(own: usize, workers: usize, shards: &[Option<usize>]) -> Arc<Self> {
        let holder = |(process, shard): (usize, &Option<usize>)| Some(((*shard)? as u32, process));
        Arc::new(Self {
            own,
            workers,
            holders: shards.iter().enumerate().filter_map(holder).collect(),
            outbox: Arc::new(Outbox::new(shards.len())),
            processes: shards.len(),
        })
    }

    /// A task that moves the outbox into `rings`, and the others' requests to `answer`, for as long
    /// as its runtime lives. Must be called inside that.
    pub(crate) fn carry(
        self: Arc<Self>,
        mut rings: Rings,
        answer: impl Fn(Request),
    ) -> io::Result<impl Future<Output = ()>> {
        let doorbell = pipe::Receiver::from_file_unchecked(rings.doorbell()?)?;
        let spare = SpareBuffers::default();
        let stream = |_| Stream { spare: spare.clone(), ..Stream::default() };
        let mut streams: Vec<_> = (0..self.processes).map(stream).collect();
        Ok(async move {
            loop {
                if self.pass(&mut rings, &mut streams, &answer) {
                    tokio::task::yield_now().await;
                    continue;
                }
                rings.announce_sleep();
                if !self.pass(&mut rings, &mut streams, &answer) {
                    tokio::select! {
                        () = self.outbox.has_mail.notified() => {}
                        _ = doorbell.readable() => while doorbell.try_read(&mut [0; 64]).is_ok() {},
                    }
                }
            }
        })
    }

    /// Sends and receives what it can, and returns whether that was anything.
    fn pass(&self, rings: &mut Rings, streams: &mut [Stream], answer: impl Fn(Request)) -> bool {
        let mut has_moved = false;
        for (other, (stream, message)) in streams.iter_mut().zip(self.outbox.take()).enumerate() {
            if other == self.own {
                continue;
            }
            if message.has_remaining() {
                stream.unsent.push_back(message);
            }
            if let Some(message) = stream.unsent.front_mut() {
                has_moved |= rings.write(other, message);
                stream.unsent.pop_front_if(|message| !message.has_remaining());
            }
            has_moved |= rings.read(other, |mut bytes| {
                while let Some(message) = stream.assemble(&mut bytes) {
                    self.outbox.receive(other, message).into_iter().for_each(&answer);
                }
            });
        }
        has_moved
    }
}

/// The packed messages to and from one neighbour.
#[derive(Default)]
struct Stream {
    unsent: VecDeque<Rope>,
    /// The start of the next.
    received: Vec<u8>,
    spare: SpareBuffers,
}

impl Stream {
    /// Takes `bytes` up to the end of a message, and returns that if it is whole.
    fn assemble(&mut self, bytes: &mut &[u8]) -> Option<Bytes> {
        let len = loop {
            match Rope::packed_len(&self.received) {
                Some(len) => break len,
                None => self.received.push(bytes.try_get_u8().ok()?),
            }
        };
        let missing = len - self.received.len();
        if self.received.capacity() < len {
            let start = std::mem::replace(&mut self.received, self.spare.take(len));
            self.received.extend_from_slice(&start);
        }
        self.received.extend_from_slice(bytes.split_off(..missing.min(bytes.len()))?);
        (self.received.len() == len).then(|| self.spare.lend(std::mem::take(&mut self.received)))
    }
}
