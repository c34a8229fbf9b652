//! The public collectives on GPU tensors.

use std::fmt;
use std::sync::Arc;

use rowferry_kernels::cuda::{self, Allocation, Event, Span};

use super::tensor::{CudaTensor, Gpu};
use crate::job::Group;
use crate::{DType, Error, ReduceOp, Result};

/// With NCCL, each of these returns once all ranks have made the call and it is queued. Without, the
/// data goes through pinned memory and the host's route, and the call waits for the tensor's stream.
impl Group {
    /// [`allreduce`](Self::allreduce) on a GPU.
    pub fn allreduce_cuda(&self, data: &mut CudaTensor, op: ReduceOp) -> Result<()> {
        let span = data.ready_span()?;
        self.run(|ops| match ops.start_allreduce_cuda(span, data.dtype, op)? {
            Some(done) => Ok(span.stream().follow(&done)?),
            None => Ok(()),
        })
    }

    /// [`broadcast`](Self::broadcast) on a GPU.
    pub fn broadcast_cuda(&self, data: &mut CudaTensor, root: usize) -> Result<()> {
        let span = data.ready_span()?;
        self.run(|ops| ops.broadcast_cuda(span, data.dtype, root))
    }

    /// [`allgather`](Self::allgather) on a GPU. The tensors are flat.
    pub fn allgather_cuda(&self, data: &CudaTensor) -> Result<Vec<CudaTensor>> {
        let span = data.ready_span()?;
        let parts = self.run(|ops| ops.allgather_cuda(span, data.dtype))?;
        Ok(parts.into_iter().map(|part| CudaTensor::flat(part, data.dtype)).collect())
    }

    /// [`reduce_scatter`](Self::reduce_scatter) on a GPU. The tensor is flat.
    pub fn reduce_scatter_cuda(&self, data: &CudaTensor, op: ReduceOp) -> Result<CudaTensor> {
        let span = data.ready_span()?;
        let part = self.run(|ops| ops.reduce_scatter_cuda(span, data.dtype, op))?;
        Ok(CudaTensor::flat(part, data.dtype))
    }

    /// [`all_to_all`](Self::all_to_all) on a GPU. The tensor is flat.
    pub fn all_to_all_cuda(&self, data: &CudaTensor) -> Result<CudaTensor> {
        let span = data.ready_span()?;
        let parts = self.run(|ops| ops.all_to_all_cuda(span, data.dtype))?;
        Ok(CudaTensor::flat(parts, data.dtype))
    }

    /// Starts to sum `share` times each of `tensors` over the ranks, as one bucket of f32, while
    /// their stream goes on with other work. They are of f32, f16 or bf16, and on one stream.
    ///
    /// With `share` as this rank's part of all examples, that is the gradient of the joined batch.
    /// A share of 0 leaves this rank's values out, even if they are NaN.
    pub fn start_sum_cuda(&self, tensors: &[&CudaTensor], share: f32) -> Result<CudaSum> {
        let first = tensors.first().ok_or_else(|| Error::invalid("a bucket needs a tensor"))?;
        let stream = first.ready_span()?.stream();
        let members = members(tensors.iter().copied(), stream)?;
        self.run(|ops| {
            let bucket = Allocation::new(stream, size_of::<f32>() * cuda::bucket_len(&members))?;
            cuda::pack(&members, share, bucket.span())?;
            let done = ops.start_allreduce_cuda(bucket.span(), DType::F32, ReduceOp::Sum)?;
            Ok(CudaSum { group: self.clone(), lengths: lengths(&members), done, bucket })
        })
    }
}

fn members<'a>(
    tensors: impl Iterator<Item = &'a CudaTensor>,
    stream: cuda::Stream,
) -> Result<Vec<(Span, DType)>> {
    let member = |tensor: &CudaTensor| match tensor.dtype {
        DType::F32 | DType::F16 | DType::BF16 if tensor.span.stream() == stream => {
            Ok((tensor.span, tensor.dtype))
        }
        _ => Err(Error::invalid(format!(
            "a bucket takes tensors of f32, f16 or bf16 on one GPU and stream, but got {tensor:?} on {:?}",
            tensor.gpu()
        ))),
    };
    tensors.map(member).collect()
}

fn lengths(members: &[(Span, DType)]) -> Vec<usize> {
    members.iter().map(|(span, dtype)| span.bytes() / dtype.size()).collect()
}

/// A bucket that is being summed, from [`Group::start_sum_cuda`].
#[must_use = "the sums arrive through `finish`"]
pub struct CudaSum {
    group: Group,
    lengths: Vec<usize>,
    done: Option<Arc<Event>>,
    bucket: Allocation,
}

impl CudaSum {
    /// Queues the sums' way into `tensors`, which are as long as those that went in, and on the same
    /// GPU. The host does not wait.
    pub fn finish(self, tensors: &mut [&mut CudaTensor]) -> Result<()> {
        self.group.state.monitor().check_running("a collective")?;
        let home = self.bucket.span().stream();
        let stream = tensors.first().map_or(home, |tensor| tensor.span.stream());
        Gpu(stream).check_runs_work()?;
        let members = members(tensors.iter().map(|tensor| &**tensor), stream)?;
        if lengths(&members) != self.lengths || stream.ordinal() != home.ordinal() {
            let due = &self.lengths;
            let gpu = home.ordinal();
            return Err(Error::invalid(format!(
                "the bucket has {due:?} values on GPU {gpu}, but got {tensors:?}"
            )));
        }
        let unpack = || {
            match &self.done {
                Some(done) => stream.follow(done)?,
                None => stream.follow(&home.record()?)?,
            }
            cuda::unpack(self.bucket.span().on(stream), &members)?;
            // The bucket is freed on the stream that packed it.
            home.follow_stream(stream)
        };
        unpack().map_err(|error| self.group.state.monitor().fail(Error::from_cuda(error)))
    }
}

impl Drop for CudaSum {
    fn drop(&mut self) {
        // The bucket must outlive the sum, also if nobody wants that.
        if let Some(done) = &self.done {
            let _ = self.bucket.span().stream().follow(done);
        }
    }
}

impl fmt::Debug for CudaSum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaSum({:?} values)", self.lengths)
    }
}
