//! The collectives on GPU memory: through NCCL, or else through pinned memory and the host's route.
//!
//! Each comes after the work that is queued on its data's stream, and before all that follows there.

use std::sync::Arc;

use rowferry_kernels::cuda::{Allocation, Event, Pinned, Span, fold};
use rowferry_tensor::{DType, ReduceOp};

use super::Turn;
use crate::signature::Kind;
use crate::{Result, Signature};

impl Turn<'_> {
    fn on_gpu(&self, kind: Kind, data: Span, dtype: DType) -> Signature {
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
        let call = self.on_gpu(Kind::Allreduce, data, dtype).with_op(op);
        if self.backend.nccl().is_none() {
            let mut staged = Pinned::receive(data)?;
            self.backend.allreduce(&call, &mut staged)?;
            return Ok(staged.send(&[data]).map(|()| None)?);
        }
        self.backend.agree(&call)?;
        let queue = |nccl: &mut crate::Nccl| {
            nccl.queue(&call, data.stream(), |all| all.allreduce(data, dtype, op))
        };
        self.backend.nccl().map(queue).transpose()
    }

    /// Replaces `data` with the root's.
    pub fn broadcast_cuda(mut self, data: Span, dtype: DType, root: usize) -> Result<()> {
        let call = self.on_gpu(Kind::Broadcast, data, dtype).with_root(root);
        self.agree_on_root(&call, root)?;
        if let Some(nccl) = self.backend.nccl() {
            return nccl.run(&call, data.stream(), |all| all.broadcast(data, root));
        }
        let mut staged = Pinned::receive(data)?;
        self.backend.broadcast(&call, root, &mut staged)?;
        Ok(staged.send(&[data])?)
    }

    /// Returns every rank's data, in rank order. The lengths may differ.
    pub fn allgather_cuda(self, data: Span, dtype: DType) -> Result<Vec<Allocation>> {
        let (call, stream) = (self.on_gpu(Kind::Allgather, data, dtype), data.stream());
        let allocate = |rank: &Signature| Ok(Allocation::new(stream, rank.len() * dtype.size())?);
        let parts: Vec<Allocation> =
            self.backend.agree(&call)?.iter().map(allocate).collect::<Result<_>>()?;
        let spans: Vec<Span> = parts.iter().map(Allocation::span).collect();
        if let Some(nccl) = self.backend.nccl() {
            return nccl.run(&call, stream, |all| all.allgather(data, &spans)).map(|()| parts);
        }
        let staged = spans.iter().map(|span| Ok(Pinned::new(stream, span.bytes())?));
        let mut staged: Vec<Pinned> = staged.collect::<Result<_>>()?;
        let mut outputs: Vec<&mut [u8]> = staged.iter_mut().map(|part| &mut **part).collect();
        self.backend.allgather(&call, &Pinned::receive(data)?, &mut outputs)?;
        staged.into_iter().zip(spans).try_for_each(|(part, span)| part.send(&[span]))?;
        Ok(parts)
    }

    /// Sends the `r`-th of `size` equal parts to rank `r`, and returns the parts received.
    pub fn all_to_all_cuda(mut self, data: Span, dtype: DType) -> Result<Allocation> {
        self.exchange_parts_cuda(&self.on_gpu(Kind::AllToAll, data, dtype), data)
    }

    /// Returns this rank's part, of `size` equal ones, of `op` over all ranks' data.
    pub fn reduce_scatter_cuda(
        mut self,
        data: Span,
        dtype: DType,
        op: ReduceOp,
    ) -> Result<Allocation> {
        let call = self.on_gpu(Kind::ReduceScatter, data, dtype).with_op(op);
        let received = self.exchange_parts_cuda(&call, data)?;
        let reduced = Allocation::new(data.stream(), data.bytes() / self.size)?;
        Ok(fold(received.span(), dtype, op, self.size, reduced.span()).map(|()| reduced)?)
    }

    fn exchange_parts_cuda(&mut self, call: &Signature, data: Span) -> Result<Allocation> {
        self.agree_on_parts(call)?;
        let (stream, received) = (data.stream(), Allocation::new(data.stream(), data.bytes())?);
        if let Some(nccl) = self.backend.nccl() {
            return nccl
                .run(call, stream, |all| all.all_to_all(data, received.span()))
                .map(|()| received);
        }
        let mut staged = Pinned::new(stream, data.bytes())?;
        self.backend.all_to_all(call, &Pinned::receive(data)?, &mut staged)?;
        Ok(staged.send(&[received.span()]).map(|()| received)?)
    }
}
