//! The few operations on bytes from which every collective is made.

use std::ops::Range;
use std::sync::Arc;

use rowferry_serialization::Rope;

use crate::buffer::Region;
use crate::{CollectiveError, Fold, Nccl, Result, Signature};

/// Gets the fold, the place of this rank's slice, and its bytes.
pub type SliceUpdate<'a> = &'a mut dyn FnMut(&Fold, Range<usize>, &mut [u8]);

pub(crate) fn needs_shared_memory(call: &Signature) -> CollectiveError {
    CollectiveError::Invalid(format!("{call}: that needs shared memory"))
}

/// A way to move bytes among the ranks.
///
/// Every call starts with [`agree`](Self::agree), so the other methods may trust that all ranks
/// passed matching lengths. Buffers are aligned to their elements.
pub trait Backend: Send {
    /// Waits for all ranks, and returns their signatures in rank order if they match.
    fn agree(&mut self, call: &Signature) -> Result<Vec<Signature>>;

    /// Replaces `data` with the fold of all ranks' data.
    fn reduce(&mut self, call: &Signature, fold: &Fold, data: &mut [u8]) -> Result<()>;

    /// Agrees and reduces. A backend that has a quicker way to do both overrides this.
    fn allreduce(&mut self, call: &Signature, data: &mut [u8]) -> Result<Fold> {
        self.agree_then_reduce(call, data)
    }

    /// The plain way to allreduce.
    fn agree_then_reduce(&mut self, call: &Signature, data: &mut [u8]) -> Result<Fold> {
        let fold = Fold::agreed(&self.agree(call)?);
        self.reduce(call, &fold, data)?;
        Ok(fold)
    }

    /// Like `allreduce` on memory from `allocate`, but each rank has `update` replace the fold of
    /// its slice before the others get that.
    fn update_slices(
        &mut self,
        call: &Signature,
        _data: &mut [u8],
        _update: SliceUpdate<'_>,
    ) -> Result<Fold> {
        Err(needs_shared_memory(call))
    }

    /// Replaces `data` with the root's.
    fn broadcast(&mut self, call: &Signature, root: usize, data: &mut [u8]) -> Result<()>;

    /// Fills `outputs[r]` with the data of rank `r`, whose length it already has.
    fn allgather(&mut self, call: &Signature, data: &[u8], outputs: &mut [&mut [u8]])
    -> Result<()>;

    /// Sends the `r`-th of the equal parts of `data` to rank `r`, and receives that rank's part
    /// for this one as the `r`-th part of `output`.
    fn all_to_all(&mut self, call: &Signature, data: &[u8], output: &mut [u8]) -> Result<()>;

    /// Agrees, sends `outgoing[r]` to each other rank `r`, and returns what each has sent to this
    /// one. It returns `None` if no rank sent anything.
    fn exchange_messages(
        &mut self,
        call: &Signature,
        _outgoing: Vec<Rope>,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        Err(needs_shared_memory(call))
    }

    /// Zeroed memory that this backend reduces without copying, if it has such a thing.
    fn allocate(&mut self, _call: &Signature, _bytes: usize) -> Result<Option<Arc<Region>>> {
        Ok(None)
    }

    /// What carries GPU memory, if it does not go through the host.
    fn nccl(&mut self) -> Option<&mut Nccl> {
        None
    }

    /// Waits for calls that have returned but are not yet done.
    fn drain(&mut self) -> Result<()> {
        Ok(())
    }

    /// If not, calls that would run in the background run at once, on the caller's thread.
    fn runs_on_any_thread(&self) -> bool {
        true
    }

    /// Ends the backend's part once all ranks have finished. A failed job never gets here.
    fn leave(&mut self) -> Result<()> {
        Ok(())
    }
}
