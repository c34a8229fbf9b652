//! A round among workers that each hold a shard and share a host, with no hand-over between threads.
//!
//! Each worker runs its own part of the round and answers the others' calls to its shard, until it
//! can do no more. All then exchange their outboxes, and go on. A plain round takes one exchange for
//! the gradients and one for the next rows. A third shows that nobody has anything left to say.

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
use super::outbox::Request;
use super::pending::PendingCall;
use super::send::Contribution;
use crate::host::InlineCompute;
use crate::shard::answer_bytes;
use crate::transport::ClientError;

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

impl Client {
    /// Like [`send`](Self::send), but all workers must call it together, each in its
    /// [turn](Self::take_turn), and the round has ended when it returns.
    ///
    /// `exchange` gives each other worker its message and returns theirs, or `None` if no worker
    /// had any. Its error ends the round.
    ///
    /// # Panics
    /// If this worker holds no shard.
    pub fn send_in_lockstep<E>(
        &self,
        _turn: Turn,
        contribution: Contribution,
        lookups: Vec<Lookup>,
        mut exchange: impl FnMut(Vec<Rope>) -> Result<Option<Vec<Vec<u8>>>, E>,
    ) -> Result<PendingCall<()>, E> {
        // Calls have deadlines, which need its timers.
        let _context = self.runtime.enter();
        let _inline = InlineCompute::begin();
        let session = &self.lockstep;
        let outbox = &self.outbox;
        let shard =
            session.links[session.settings.worker].local().expect("each worker has a shard");
        // The caller may be in a task of a runtime of its own, whose budget these must not use up.
        let answer = |Request { worker, call, method, bytes }| {
            unconstrained(async move {
                outbox.reply(worker, call, answer_bytes(shard, &method, bytes).await);
            })
        };
        outbox.clear();
        let mut own = pin!(unconstrained(session.send(contribution, lookups)).fuse());
        let mut outcome = None;
        let mut answers = FuturesUnordered::new();
        let woken = Arc::new(Woken::default());
        let waker = Waker::from(woken.clone());
        let mut context = Context::from_waker(&waker);
        let stuck = 'round: loop {
            loop {
                while let Poll::Ready(Some(())) = answers.poll_next_unpin(&mut context) {}
                if let Poll::Ready(result) = own.poll_unpin(&mut context) {
                    outcome = Some(result);
                }
                if !woken.0.swap(false, SeqCst) {
                    break;
                }
            }
            let Some(messages) = exchange(outbox.take())? else {
                break "another rank's part of the round was refused".to_owned();
            };
            for (worker, message) in messages.into_iter().enumerate() {
                match outbox.receive(worker, message.into()) {
                    Ok(requests) => answers.extend(requests.into_iter().map(&answer)),
                    Err(status) => break 'round status.message().to_owned(),
                }
            }
        };
        let (sender, pending) = PendingCall::channel("a row update");
        sender.send(
            outcome.unwrap_or_else(|| Err(session.fail(ClientError::new(Code::Aborted, stuck)))),
        );
        Ok(pending)
    }
}
