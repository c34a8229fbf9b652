//! Torch's tensors on a GPU, as rowferry's.

use pyo3::prelude::*;
use rowferry::{CudaTensor, DType, Gpu, Place};

use crate::rank::{Rank, invalid, to_exception};

/// What `describe` in `_comm/cuda.py` says of a tensor: its GPU, stream, address, type and length.
#[derive(FromPyObject)]
pub(crate) struct OnGpu(usize, usize, u64, String, usize);

impl OnGpu {
    #[allow(unsafe_code)]
    pub(crate) fn tensor(&self) -> PyResult<CudaTensor> {
        let Self(ordinal, stream, address, dtype, len) = self;
        let known = DType::ALL.iter().find(|known| known.to_string() == *dtype);
        let dtype = *known.ok_or_else(|| invalid(format!("a GPU tensor cannot be of {dtype}")))?;
        let gpu = Gpu::new(Place::Cuda(*ordinal)).map_err(to_exception)?;
        // SAFETY: the package describes a live tensor with torch's current stream. Torch gives its
        // memory to another tensor only in that stream's order, and never destroys its streams.
        unsafe { gpu.with_stream(*stream as *mut _).wrap(*address, dtype, &[*len]) }
            .map_err(to_exception)
    }
}

pub(crate) fn tensors(described: &[OnGpu]) -> PyResult<Vec<CudaTensor>> {
    described.iter().map(OnGpu::tensor).collect()
}

/// Has a GPU's `stream` wait for all that the `earlier` ones have queued.
#[pyfunction]
#[allow(unsafe_code)]
pub(crate) fn follow_streams(ordinal: usize, stream: usize, earlier: Vec<usize>) -> PyResult<()> {
    let gpu = Gpu::new(Place::Cuda(ordinal)).map_err(to_exception)?;
    // SAFETY: these are torch's streams of this GPU, which it never destroys.
    let on = |stream: usize| unsafe { gpu.with_stream(stream as *mut _) };
    earlier.into_iter().try_for_each(|other| on(stream).follow(on(other))).map_err(to_exception)
}

/// What each rank has given to an allgather.
#[pyclass(frozen)]
pub(crate) struct CudaParts(pub Vec<CudaTensor>);

#[pymethods]
impl CudaParts {
    #[getter]
    fn lengths(&self) -> Vec<usize> {
        self.0.iter().map(|part| part.shape()[0]).collect()
    }

    fn copy_to(&self, outputs: Vec<OnGpu>) -> PyResult<()> {
        let mut pairs = tensors(&outputs)?.into_iter().zip(&self.0);
        pairs.try_for_each(|(mut output, part)| output.copy_from(part)).map_err(to_exception)
    }
}

/// A bucket of gradients that is being summed.
#[pyclass]
pub(crate) struct CudaSum {
    pub rank: Rank,
    pub sum: Option<rowferry::CudaSum>,
}

#[pymethods]
impl CudaSum {
    fn finish(&mut self, py: Python<'_>, outputs: Vec<OnGpu>) -> PyResult<()> {
        let mut outputs = tensors(&outputs)?;
        let sum = self.sum.take().ok_or_else(|| invalid("this sum has been finished"))?;
        self.rank.call(py, |_| sum.finish(&mut outputs.iter_mut().collect::<Vec<_>>()))
    }
}
