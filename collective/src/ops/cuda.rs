//! The collectives on GPU memory: through NCCL, or else through pinned memory and the host's route.
//!
//! Each comes after the work that is queued on its data's stream, and before all that follows there.

use std::sync::Arc;

use rowferry_kernels::cuda::{Allocation, Event, Pinned, Span, fold};
use rowferry_tensor::{DType, ReduceOp};

use super::host::Collectives;
use crate::signature::Kind;
use crate::{Result, Signature};

impl Collectives<'_> {
    fn gpu_signature(&self, kind: Kind, data: Span, dtype: DType) -> Signature {
        // Ranks with their data in different places would wait for each other on different routes.
        let name =
            format!("on the GPU{}{}", if self.name.is_empty() { "" } else { ": " }, self.name);
        self.begin(kind, &name).of(dtype, data.bytes() / dtype.size())
    }

    /// Queues an allreduce in place. If there is an event, the data's stream must follow it.
    pub fn start_allreduce_cuda(
        self,
        data: Span,
        dtype: DType,
        op: ReduceOp,
    ) -> Result<Option<Arc<Event>>> {
        let call = self.gpu_signature(Kind::Allreduce, data, dtype).with_op(op);
        if self.backend.nccl().is_none() {
            let mut staged = Pinned::receive(data)?;
            self.backend.allreduce(&call, &mut staged)?;
            staged.send(&[data])?;
            return Ok(None);
        }
        self.backend.agree(&call)?;
        let Some(nccl) = self.backend.nccl() else { return Ok(None) };
        nccl.queue(&call, data.stream(), |transfer| transfer.allreduce(data, dtype, op)).map(Some)
    }

    /// Replaces `data` with the root's.
    pub fn broadcast_cuda(mut self, data: Span, dtype: DType, root: usize) -> Result<()> {
        let call = self.gpu_signature(Kind::Broadcast, data, dtype).with_root(root);
        self.agree_on_root(&call, root)?;
        if let Some(nccl) = self.backend.nccl() {
            return nccl.run(&call, data.stream(), |transfer| transfer.broadcast(data, root));
        }
        let mut staged = Pinned::receive(data)?;
        self.backend.broadcast(&call, root, &mut staged)?;
        Ok(staged.send(&[data])?)
    }

    /// Returns every rank's data, in rank order. The lengths may differ.
    pub fn allgather_cuda(self, data: Span, dtype: DType) -> Result<Vec<Allocation>> {
        let call = self.gpu_signature(Kind::Allgather, data, dtype);
        let stream = data.stream();
        let allocate = |rank: &Signature| Ok(Allocation::new(stream, rank.len() * dtype.size())?);
        let parts: Vec<Allocation> =
            self.backend.agree(&call)?.iter().map(allocate).collect::<Result<_>>()?;
        let spans: Vec<Span> = parts.iter().map(Allocation::span).collect();
        if let Some(nccl) = self.backend.nccl() {
            nccl.run(&call, stream, |transfer| transfer.allgather(data, &spans))?;
            return Ok(parts);
        }
        let staged = spans.iter().map(|span| Ok(Pinned::new(stream, span.bytes())?));
        let mut staged: Vec<Pinned> = staged.collect::<Result<_>>()?;
        let mut outputs: Vec<&mut [u8]> = staged.iter_mut().map(|part| &mut **part).collect();
        self.backend.allgather(&call, &Pinned::receive(data)?, &mut outputs)?;
        for (part, span) in staged.into_iter().zip(spans) {
            part.send(&[span])?;
        }
        Ok(parts)
    }

    /// Sends the `r`-th of `size` equal parts to rank `r`, and returns the parts received.
    pub fn all_to_all_cuda(mut self, data: Span, dtype: DType) -> Result<Allocation> {
        self.exchange_parts_cuda(&self.gpu_signature(Kind::AllToAll, data, dtype), data)
    }

    /// Returns this rank's part, of `size` equal ones, of `op` over all ranks' data.
    pub fn reduce_scatter_cuda(
        mut self,
        data: Span,
        dtype: DType,
        op: ReduceOp,
    ) -> Result<Allocation> {
        let call = self.gpu_signature(Kind::ReduceScatter, data, dtype).with_op(op);
        let received = self.exchange_parts_cuda(&call, data)?;
        let reduced = Allocation::new(data.stream(), data.bytes() / self.size)?;
        fold(received.span(), dtype, op, self.size, reduced.span())?;
        Ok(reduced)
    }

    fn exchange_parts_cuda(&mut self, call: &Signature, data: Span) -> Result<Allocation> {
        self.agree_on_parts(call)?;
        let stream = data.stream();
        let received = Allocation::new(stream, data.bytes())?;
        if let Some(nccl) = self.backend.nccl() {
            nccl.run(call, stream, |transfer| transfer.all_to_all(data, received.span()))?;
            return Ok(received);
        }
        let mut staged = Pinned::new(stream, data.bytes())?;
        self.backend.all_to_all(call, &Pinned::receive(data)?, &mut staged)?;
        staged.send(&[received.span()])?;
        Ok(received)
    }
}
