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
