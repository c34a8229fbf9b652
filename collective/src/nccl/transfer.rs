//! Each collective, made of NCCL's operations and our own fold.

use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t};
use rowferry_kernels::cuda::{Allocation, Span, Stream, fold};
use rowferry_tensor::{DType, ReduceOp};

use super::config::NcclConfig;
use super::library::Operation;
use super::watchdog::WatchedCommunicator;
use crate::{Result, Signature, chunks};

/// The most scratch memory for a reduction that goes through our own fold.
const GATHERED_BYTES: usize = 64 << 20;

/// Queues one collective on NCCL's stream. All ranks have agreed on the lengths.
pub(crate) struct Transfer<'a> {
    pub(super) config: &'a NcclConfig,
    pub(super) stream: Stream,
    pub(super) watched: &'a WatchedCommunicator,
    pub(super) call: &'a Signature,
}

/// NCCL's own reduction, where it gives what the other routes give. It would round 16-bit sums at
/// every hop, and lose NaN in a minimum or a maximum.
fn native(dtype: DType, op: ReduceOp) -> Option<(ncclDataType_t, ncclRedOp_t)> {
    let op = match op {
        ReduceOp::Sum | ReduceOp::Mean => ncclRedOp_t::ncclSum,
        ReduceOp::Min if !dtype.is_float() => ncclRedOp_t::ncclMin,
        ReduceOp::Max if !dtype.is_float() => ncclRedOp_t::ncclMax,
        _ => return None,
    };
    let dtype = match dtype {
        DType::F32 => ncclDataType_t::ncclFloat32,
        DType::F64 => ncclDataType_t::ncclFloat64,
        DType::I32 => ncclDataType_t::ncclInt32,
        DType::I64 => ncclDataType_t::ncclInt64,
        _ => return None,
    };
    Some((dtype, op))
}

impl Transfer<'_> {
    fn issue(&self, operations: &[Operation]) -> Result<()> {
        if operations.is_empty() { Ok(()) } else { self.watched.issue(self.call, operations) }
    }

    pub(crate) fn allreduce(&self, data: Span, dtype: DType, op: ReduceOp) -> Result<()> {
        let data = data.on(self.stream);
        let size = self.config.size;
        if data.bytes() > 0
            && let Some((own, reduction)) = native(dtype, op)
        {
            let count = data.bytes() / dtype.size();
            self.issue(&[Operation::Allreduce { data, count, dtype: own, op: reduction }])?;
            if op == ReduceOp::Mean {
                fold(data, dtype, op, size, data)?;
            }
            return Ok(());
        }
        for chunk in chunks(data.bytes(), (GATHERED_BYTES / size).next_multiple_of(8)) {
            let own = data.slice(chunk.clone());
            let all = Allocation::new(self.stream, chunk.len() * size)?;
            self.issue(&[Operation::Allgather { own, all: all.span() }])?;
            fold(all.span(), dtype, op, size, own)?;
        }
        Ok(())
    }

    pub(crate) fn broadcast(&self, data: Span, root: usize) -> Result<()> {
        if data.bytes() == 0 { Ok(()) } else { self.issue(&[Operation::Broadcast { data, root }]) }
    }

    pub(crate) fn allgather(&self, own: Span, outputs: &[Span]) -> Result<()> {
        outputs[self.config.rank].on(self.stream).copy_from(own)?;
        let parts = outputs.iter().enumerate().filter(|(_, part)| part.bytes() > 0);
        self.issue(
            &parts.map(|(root, &data)| Operation::Broadcast { data, root }).collect::<Vec<_>>(),
        )
    }

    pub(crate) fn all_to_all(&self, data: Span, output: Span) -> Result<()> {
        let bytes = data.bytes() / self.config.size;
        let send_and_receive = |peer: usize| {
            let part = |whole: Span| whole.slice(peer * bytes..(peer + 1) * bytes);
            [
                Operation::Send { data: part(data), peer },
                Operation::Receive { data: part(output), peer },
            ]
        };
        self.issue(
            &(0..self.config.size)
                .filter(|_| bytes > 0)
                .flat_map(send_and_receive)
                .collect::<Vec<_>>(),
        )
    }
}
