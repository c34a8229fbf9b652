//! A route for host data, with NCCL beside it.

use std::sync::Arc;

use bytemuck::cast_slice_mut;
use rowferry_kernels::cuda::{Allocation, Pinned, Span, Stream};
use rowferry_kernels::{narrow, scale, widen};
use rowferry_serialization::Rope;
use rowferry_tensor::{DType, ReduceOp};

use crate::backend::SliceUpdate;
use crate::buffer::Region;
use crate::nccl::{Nccl, NcclConfig, Transfer};
use crate::{Backend, Fold, Result, Signature};

/// Host data goes through a GPU this much at a time.
const STAGED_BYTES: usize = 16 << 20;

/// GPU data goes through NCCL. Host data stays on the host's route, unless NCCL was asked for.
pub struct WithNccl {
    host: Box<dyn Backend>,
    nccl: Nccl,
    carries_host_data: bool,
}

impl WithNccl {
    /// `host` always carries the ranks' comparison of their calls.
    pub fn new(host: Box<dyn Backend>, config: NcclConfig, carries_host_data: bool) -> Self {
        Self { host, nccl: Nccl::new(config), carries_host_data }
    }

    fn stream(&self) -> Result<Stream> {
        Ok(Stream::default_of(self.nccl.config.gpu)?)
    }

    fn receive(&self, source: Span, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&Pinned::receive(source)?);
        self.nccl.check()
    }

    fn in_place(
        &mut self,
        call: &Signature,
        data: &mut [u8],
        work: impl Fn(&Transfer<'_>, Span) -> Result<()>,
    ) -> Result<()> {
        let stream = self.stream()?;
        for chunk in data.chunks_mut(STAGED_BYTES) {
            let staged = Allocation::of(stream, chunk)?;
            self.nccl.run(call, stream, |transfer| work(transfer, staged.span()))?;
            self.receive(staged.span(), chunk)?;
        }
        Ok(())
    }

    fn weighted_sum(&mut self, call: &Signature, values: &mut [f32], share: f32) -> Result<()> {
        if share == 0.0 {
            values.fill(0.0)
        } else {
            scale(values, share)
        }
        self.in_place(call, cast_slice_mut(values), |transfer, data| {
            transfer.allreduce(data, DType::F32, ReduceOp::Sum)
        })
    }
}

impl Backend for WithNccl {
    fn agree(&mut self, call: &Signature) -> Result<Vec<Signature>> {
        self.nccl.check()?;
        self.host.agree(call)
    }

    fn allreduce(&mut self, call: &Signature, data: &mut [u8]) -> Result<Fold> {
        if self.carries_host_data {
            self.agree_then_reduce(call, data)
        } else {
            self.host.allreduce(call, data)
        }
    }

    fn reduce(&mut self, call: &Signature, fold: &Fold, data: &mut [u8]) -> Result<()> {
        let dtype = call.wire_dtype();
        let rank = self.nccl.config.rank;
        match fold {
            _ if !self.carries_host_data => self.host.reduce(call, fold, data),
            &Fold::Plain(op) => {
                self.in_place(call, data, |transfer, data| transfer.allreduce(data, dtype, op))
            }
            Fold::Weighted { shares, .. } if dtype == DType::F32 => {
                self.weighted_sum(call, cast_slice_mut(data), shares[rank])
            }
            Fold::Weighted { shares, .. } => {
                let mut wide = vec![0.0; data.len() / dtype.size()];
                widen(dtype, data, &mut wide);
                self.weighted_sum(call, &mut wide, shares[rank])?;
                narrow(dtype, &wide, data);
                Ok(())
            }
        }
    }

    fn broadcast(&mut self, call: &Signature, root: usize, data: &mut [u8]) -> Result<()> {
        if !self.carries_host_data {
            return self.host.broadcast(call, root, data);
        }
        self.in_place(call, data, |transfer, data| transfer.broadcast(data, root))
    }

    fn allgather(
        &mut self,
        call: &Signature,
        data: &[u8],
        outputs: &mut [&mut [u8]],
    ) -> Result<()> {
        if !self.carries_host_data {
            return self.host.allgather(call, data, outputs);
        }
        let stream = self.stream()?;
        let own = Allocation::of(stream, data)?;
        let parts = outputs.iter().map(|output| Allocation::new(stream, output.len()));
        let parts = parts.collect::<std::result::Result<Vec<_>, _>>()?;
        let spans: Vec<Span> = parts.iter().map(Allocation::span).collect();
        self.nccl.run(call, stream, |transfer| transfer.allgather(own.span(), &spans))?;
        spans.into_iter().zip(outputs).try_for_each(|(part, output)| self.receive(part, output))
    }

    fn update_slices(
        &mut self,
        call: &Signature,
        data: &mut [u8],
        update: SliceUpdate<'_>,
    ) -> Result<Fold> {
        self.host.update_slices(call, data, update)
    }

    fn exchange_messages(
        &mut self,
        call: &Signature,
        outgoing: Vec<Rope>,
    ) -> Result<Option<Vec<Vec<u8>>>> {
        self.host.exchange_messages(call, outgoing)
    }

    fn all_to_all(&mut self, call: &Signature, data: &[u8], output: &mut [u8]) -> Result<()> {
        if !self.carries_host_data {
            return self.host.all_to_all(call, data, output);
        }
        let stream = self.stream()?;
        let sent = Allocation::of(stream, data)?;
        let received = Allocation::new(stream, data.len())?;
        self.nccl
            .run(call, stream, |transfer| transfer.all_to_all(sent.span(), received.span()))?;
        self.receive(received.span(), output)
    }

    fn allocate(&mut self, call: &Signature, bytes: usize) -> Result<Option<Arc<Region>>> {
        if self.carries_host_data { Ok(None) } else { self.host.allocate(call, bytes) }
    }

    fn nccl(&mut self) -> Option<&mut Nccl> {
        Some(&mut self.nccl)
    }

    fn runs_on_any_thread(&self) -> bool {
        self.host.runs_on_any_thread()
    }

    fn drain(&mut self) -> Result<()> {
        self.nccl.drain()
    }

    fn leave(&mut self) -> Result<()> {
        self.nccl.leave();
        self.host.leave()
    }
}
