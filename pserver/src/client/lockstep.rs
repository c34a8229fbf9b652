//! A round among workers that each hold a shard and share a host, with no hand-over between threads.
//!
//! Each worker runs its own part of the round and answers the others' calls to its shard, until it
//! can do no more. All then exchange their outboxes, and go on. A plain round takes one exchange for
//! the gradients and one for the next rows. A third shows that nobody has anything left to say.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use rowferry_serialization::Rope;
use tokio::task::coop::unconstrained;
use tonic::Code;

use super::handle::{Client, Turn};
use super::lookup::Lookup;
use super::pending::PendingCall;
use super::round::HeldNorms;
use super::send::Contribution;
use super::session::Session;
use crate::host::InlineCompute;
use crate::shard::answer_neighbour;
use crate::transport::ClientError;
use crate::transport::outbox::{Outbox, Request};

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A client's session, with `outbox` as the way to the other workers.
pub(super) struct Lockstep {
    session: Session,
    outbox: Arc<Outbox>,
}

/// One round, which all workers must make together. It has ended when its method returns.
pub struct LockstepRound<'a, X> {
    client: &'a Client,
    lockstep: &'a Lockstep,
    exchange: X,
    _turn: Turn,
}

impl Client {
    /// `exchange` gives each other worker its message and returns theirs, or `None` if no worker
    /// had any. Its error ends the round. Every worker must hold a shard.
    pub fn in_lockstep<X>(&self, turn: Turn, exchange: X) -> LockstepRound<'_, X> {
        let lockstep = self.lockstep.get_or_init(|| {
            let outbox = Arc::new(Outbox::new(self.shards()));
            Lockstep { session: self.session.through(&outbox), outbox }
        });
        LockstepRound { client: self, lockstep, exchange, _turn: turn }
    }

    /// [`prefetch`](Self::prefetch) on this thread, for a lone worker that holds its shard.
    pub fn prefetch_alone(&self, turn: Turn, lookups: Vec<Lookup>) {
        let alone = self.in_lockstep(turn, |_| Ok::<_, Infallible>(None));
        // The look-ups have pending calls of their own.
        let _ = alone.run(self.session.prefetch(lookups).map(Ok));
    }
}

impl<X, E> LockstepRound<'_, X>
where
    X: FnMut(Vec<Rope>) -> Result<Option<Vec<Vec<u8>>>, E>,
{
    /// [`Client::send`].
    pub fn send(
        self,
        contribution: Contribution,
        lookups: Vec<Lookup>,
    ) -> Result<PendingCall<()>, E> {
        let session = &self.lockstep.session;
        self.run(session.send(contribution, lookups))
    }

    /// [`Client::hold`].
    pub fn hold(
        self,
        contribution: Contribution,
        by_table: bool,
    ) -> Result<PendingCall<HeldNorms>, E> {
        let session = &self.lockstep.session;
        self.run(session.hold(contribution, by_table))
    }

    /// [`Client::commit`].
    pub fn commit(
        self,
        optimizer: &str,
        scale: Option<f32>,
        lookups: Vec<Lookup>,
    ) -> Result<PendingCall<()>, E> {
        let session = &self.lockstep.session;
        self.run(session.commit(optimizer, scale, lookups))
    }

    fn run<T>(
        mut self,
        own: impl Future<Output = Result<T, ClientError>>,
    ) -> Result<PendingCall<T>, E> {
        // Calls have deadlines, which need its timers.
        let _context = self.client.runtime.enter();
        let _inline = InlineCompute::begin();
        let Lockstep { session, outbox } = self.lockstep;
        let shard =
            session.links[session.settings.worker].local().expect("each worker has a shard");
        // The caller may be in a task of a runtime of its own, whose budget these must not use up.
        let answer = |Request { from, method, body }| {
            unconstrained(async move {
                outbox.reply(from, answer_neighbour(shard, &method, body).await);
            })
        };
        outbox.clear();
        let mut own = pin!(unconstrained(own).fuse());
        let mut outcome = None;
        let mut answers = FuturesUnordered::new();
        let woken = Arc::new(Woken::default());
        let waker = Waker::from(woken.clone());
        let mut context = Context::from_waker(&waker);
        loop {
            loop {
                while let Poll::Ready(Some(())) = answers.poll_next_unpin(&mut context) {}
                if let Poll::Ready(result) = own.poll_unpin(&mut context) {
                    outcome = Some(result);
                }
                if !woken.0.swap(false, SeqCst) {
                    break;
                }
            }
            let Some(messages) = (self.exchange)(outbox.take())? else { break };
            for (worker, message) in messages.into_iter().enumerate() {
                answers.extend(outbox.receive(worker, message.into()).into_iter().map(&answer));
            }
        }
        let stuck =
            || ClientError::new(Code::Aborted, "another rank's part of the round was refused");
        let (sender, pending) = PendingCall::channel("a row update");
        sender.send(outcome.unwrap_or_else(|| Err(session.fail(stuck()))));
        Ok(pending)
    }
}
