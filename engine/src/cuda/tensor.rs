//! Tensors on a GPU, and the stream on which rowferry works with them.

use std::ffi::c_void;
use std::fmt;

use rowferry_kernels::cuda::{Allocation, Pinned, Span, Stream};
use rowferry_tensor::element_count;

use crate::{DType, Error, Number, Place, Result, Tensor};

/// A GPU, and one of its streams.
///
/// Whatever rowferry does with a tensor is queued after the work that is on the tensor's stream, and
/// before the work that is queued there later. It uses the GPU's primary context.
///
/// ```no_run
/// use rowferry::{Gpu, Job, ReduceOp, Tensor};
///
/// let job = Job::init()?;
/// let mut counts = Gpu::new(job.place())?.upload(&Tensor::from_vec(&[2], vec![1i32, 2])?)?;
/// job.allreduce_cuda(&mut counts, ReduceOp::Sum)?;
/// println!("{:?}", counts.to_vec::<i32>()?);
/// job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq)]
pub struct Gpu(pub(crate) Stream);

impl Gpu {
    /// The GPU at `place`, with its default stream. [`Job::place`](crate::Job::place) is this rank's.
    pub fn new(place: Place) -> Result<Self> {
        let Place::Cuda(ordinal) = place else {
            return Err(Error::invalid(format!(
                "{place:?} is no GPU; `rowferry doctor` lists them"
            )));
        };
        Stream::default_of(ordinal).map(Self).map_err(Error::from_cuda)
    }

    /// Which GPU this is.
    pub fn place(self) -> Place {
        Place::Cuda(self.0.ordinal())
    }

    /// The `CUstream`, for your own kernels.
    pub fn stream(self) -> *mut c_void {
        self.0.raw().cast()
    }

    /// Has later work on this stream wait for all that `other` has queued. The host does not wait.
    pub fn follow(self, other: Self) -> Result<()> {
        self.check_runs_work()?
            .0
            .follow_stream(other.check_runs_work()?.0)
            .map_err(Error::from_cuda)
    }

    /// A replay of a graph would repeat the GPU's part of a call without the host's.
    pub(crate) fn check_runs_work(self) -> Result<Self> {
        if self.0.is_capturing().map_err(Error::from_cuda)? {
            return Err(Error::invalid(format!(
                "{self:?} is capturing a CUDA graph, which cannot hold rowferry's look-ups or collectives; capture only the dense layers"
            )));
        }
        Ok(self)
    }

    pub(crate) fn allocate(self, dtype: DType, shape: &[usize]) -> Result<CudaTensor> {
        self.check_runs_work()?;
        let memory =
            Allocation::new(self.0, byte_count(dtype, shape)?).map_err(Error::from_cuda)?;
        Ok(CudaTensor::owning(memory, dtype, shape.to_vec()))
    }

    /// A new tensor of zeros.
    pub fn zeros(self, dtype: DType, shape: &[usize]) -> Result<CudaTensor> {
        let tensor = self.allocate(dtype, shape)?;
        tensor.span.zero().map_err(Error::from_cuda)?;
        Ok(tensor)
    }

    /// A copy of `tensor` on this GPU.
    pub fn upload(self, tensor: &Tensor) -> Result<CudaTensor> {
        let copy = self.allocate(tensor.dtype(), tensor.shape())?;
        copy.span.upload(tensor.as_bytes()).map_err(Error::from_cuda)?;
        Ok(copy)
    }
}

pub(super) fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    if dtype == DType::Bool {
        return Err(Error::invalid("a tensor on a GPU cannot be of bool; use i32"));
    }
    Ok(element_count(dtype, shape)? * dtype.size())
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({}, stream {:?})", self.0.ordinal(), self.stream())
    }
}

/// A dense, row-major tensor at [`Place::Cuda`]. Dropping it waits for nothing.
pub struct CudaTensor {
    pub(crate) span: Span,
    pub(super) dtype: DType,
    pub(super) shape: Vec<usize>,
    pub(super) _memory: Option<Allocation>,
}

impl CudaTensor {
    pub(super) fn owning(memory: Allocation, dtype: DType, shape: Vec<usize>) -> Self {
        Self { span: memory.span(), dtype, shape, _memory: Some(memory) }
    }

    pub(super) fn flat(memory: Allocation, dtype: DType) -> Self {
        let len = memory.span().bytes() / dtype.size();
        Self::owning(memory, dtype, vec![len])
    }

    /// Its memory, for work that is about to be queued.
    pub(super) fn ready_span(&self) -> Result<Span> {
        self.gpu().check_runs_work().map(|_| self.span)
    }

    /// Queues a copy of `source`, which has as many values of the same type, on the same stream.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        let kind = |tensor: &Self| (tensor.gpu(), tensor.dtype, tensor.span.bytes());
        if kind(self) != kind(source) {
            let why = format!("{self:?} needs its own type, size and stream, but got {source:?}");
            return Err(Error::invalid(why));
        }
        self.ready_span()?.copy_from(source.span).map_err(Error::from_cuda)
    }

    /// Its GPU and stream.
    pub fn gpu(&self) -> Gpu {
        Gpu(self.span.stream())
    }

    /// Where it lives.
    pub fn place(&self) -> Place {
        self.gpu().place()
    }

    /// The type of its values.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its size in each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The `CUdeviceptr` of its first value, for your own kernels.
    pub fn address(&self) -> u64 {
        self.span.address()
    }

    /// Waits for its stream, and returns its values, which must be of type `T`.
    ///
    /// A collective that was aborted leaves nonsense, and has ended the job. So trust the values
    /// only once a later call on the job has succeeded.
    pub fn to_vec<T: Number>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype {
            let why = format!("the tensor is of {}, not of {}", self.dtype, T::DTYPE);
            return Err(Error::invalid(why));
        }
        let received = Pinned::receive(self.ready_span()?).map_err(Error::from_cuda)?;
        Ok(bytemuck::cast_slice(&received).to_vec())
    }
}

impl fmt::Debug for CudaTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaTensor({:?} of {} at {:?})", self.shape, self.dtype, self.place())
    }
}
