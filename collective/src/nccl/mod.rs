//! Collectives on GPU memory, through NCCL.
//!
//! The ranks first compare their call on the host's route, as for any collective. The data then moves
//! on a stream of ours, which events order against the caller's. `watchdog` ends what gets stuck.

mod backend;
#[allow(unsafe_code)]
mod library;
mod transfer;
mod watchdog;

use std::sync::Arc;

pub use backend::WithNccl;
pub use library::{NcclLibrary, UniqueId};
use rowferry_kernels::cuda::{Event, Stream};
pub(crate) use transfer::Transfer;
use watchdog::Watched;

use crate::{CollectiveError, Result, Signature, WaitPolicy};

/// One rank's seat in NCCL. It touches its GPU only at the first collective.
#[allow(missing_docs)]
pub struct NcclSeat {
    pub id: UniqueId,
    pub rank: usize,
    pub size: usize,
    pub gpu: usize,
    pub wait_policy: WaitPolicy,
    /// Ends the job. The watchdog calls it, since the program may be blocked on its GPU.
    pub fail: Arc<dyn Fn(&str) + Send + Sync>,
}

/// A seat, and its communicator once there is one.
pub struct Nccl {
    seat: NcclSeat,
    running: Option<(Stream, Arc<Watched>)>,
}

impl Nccl {
    fn start(&mut self, call: &Signature) -> Result<(Stream, Arc<Watched>)> {
        if let Some(running) = &self.running {
            return Ok(running.clone());
        }
        let stream = Stream::default_of(self.seat.gpu)?.beside()?;
        stream.prepare()?;
        let watched = Watched::start(&self.seat, stream, call)?;
        Ok(self.running.insert((stream, watched)).clone())
    }

    /// Queues `work` after all that `caller` has queued, and returns the event of its end.
    pub(crate) fn queue(
        &mut self,
        call: &Signature,
        caller: Stream,
        work: impl FnOnce(&Transfer<'_>) -> Result<()>,
    ) -> Result<Arc<Event>> {
        let (own, given) = (self.seat.gpu, caller.ordinal());
        if own != given {
            return Err(CollectiveError::Invalid(format!(
                "{call}: the data is on GPU {given}, but rank {} has GPU {own}; put it where the job says",
                self.seat.rank
            )));
        }
        let (stream, watched) = self.start(call)?;
        stream.follow(&caller.record()?)?;
        let outcome = work(&Transfer { seat: &self.seat, stream, watched: &watched, call });
        if let Err(error) = outcome {
            watched.abort();
            // Part of the work may be queued, on memory that the caller is about to free.
            caller.follow(&stream.record()?)?;
            return Err(error);
        }
        let done = Arc::new(stream.record()?);
        watched.expect(call, done.clone());
        Ok(done)
    }

    /// Like `queue`, and what `caller` queues next comes after it.
    pub(crate) fn run(
        &mut self,
        call: &Signature,
        caller: Stream,
        work: impl FnOnce(&Transfer<'_>) -> Result<()>,
    ) -> Result<()> {
        Ok(caller.follow(&*self.queue(call, caller, work)?)?)
    }

    /// Fails if a collective was aborted, and so has left nonsense in its output.
    fn check(&self) -> Result<()> {
        self.running.as_ref().map_or(Ok(()), |(_, watched)| watched.check())
    }
}
