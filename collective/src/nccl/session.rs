//! One rank's use of NCCL, which starts at its first collective.

use std::sync::Arc;

use rowferry_kernels::cuda::{Event, Stream};

use super::config::NcclConfig;
use super::transfer::Transfer;
use super::watchdog::WatchedCommunicator;
use crate::{CollectiveError, Result, Signature};

/// NCCL on one rank. It touches its GPU only at the first collective.
pub struct Nccl {
    pub(crate) config: NcclConfig,
    running: Option<(Stream, Arc<WatchedCommunicator>)>,
}

impl Nccl {
    pub(crate) fn new(config: NcclConfig) -> Self {
        Self { config, running: None }
    }

    fn start(&mut self, call: &Signature) -> Result<(Stream, Arc<WatchedCommunicator>)> {
        if let Some(running) = &self.running {
            return Ok(running.clone());
        }
        let stream = Stream::default_of(self.config.gpu)?.beside()?;
        stream.prepare()?;
        let watched = WatchedCommunicator::start(&self.config, stream, call)?;
        Ok(self.running.insert((stream, watched)).clone())
    }

    /// Queues `work` after all that `caller` has queued, and returns the event of its end.
    pub(crate) fn queue(
        &mut self,
        call: &Signature,
        caller: Stream,
        work: impl FnOnce(&Transfer<'_>) -> Result<()>,
    ) -> Result<Arc<Event>> {
        let own = self.config.gpu;
        let given = caller.ordinal();
        if own != given {
            return Err(CollectiveError::Invalid(format!(
                "{call}: the data is on GPU {given}, but rank {} has GPU {own}; put it where the job says",
                self.config.rank
            )));
        }
        let (stream, watched) = self.start(call)?;
        stream.follow(&caller.record()?)?;
        let outcome = work(&Transfer { config: &self.config, stream, watched: &watched, call });
        if let Err(error) = outcome {
            watched.abort();
            // Part of the work may be queued, on memory that the caller is about to free.
            caller.follow(&stream.record()?)?;
            return Err(error);
        }
        let done = Arc::new(stream.record()?);
        watched.track(call, done.clone());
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
    pub(crate) fn check(&self) -> Result<()> {
        let Some((_, watched)) = &self.running else { return Ok(()) };
        watched.check()
    }

    /// Waits for all collectives that are in flight.
    pub(crate) fn drain(&self) -> Result<()> {
        let Some((_, watched)) = &self.running else { return Ok(()) };
        watched.drain()
    }

    pub(crate) fn leave(&mut self) {
        if let Some((_, watched)) = self.running.take() {
            watched.abort();
        }
    }
}
