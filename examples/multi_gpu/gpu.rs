//! The head on a GPU. Its own kernels go through cudarc, on the stream that rowferry uses.

use std::ffi::{CStr, CString};

use anyhow::{Result, bail};
use cudarc::driver::{result as driver, sys};
use rowferry::{CudaTensor, DType, Gpu, Job, Place, Rows, Step, Tensor};

use crate::{Head, WIDTH};

pub struct GpuHead {
    gpu: Gpu,
    weights: CudaTensor,
    module: sys::CUmodule,
}

impl GpuHead {
    pub fn new(place: Place, initial: Vec<f32>) -> Result<Self> {
        let (Place::Cuda(ordinal), gpu) = (place, Gpu::new(place)?) else {
            bail!("{place:?} is no GPU")
        };
        // SAFETY: it only tries to load the library.
        if !unsafe { cudarc::nvrtc::sys::is_culib_present() } {
            bail!("the example's kernels need NVRTC; put libnvrtc on LD_LIBRARY_PATH");
        }
        let ptx = CString::new(cudarc::nvrtc::compile_ptx(include_str!("model.cu"))?.to_src())?;
        // SAFETY: the primary context is retained for good, and the PTX ends in NUL.
        let module = unsafe {
            driver::ctx::set_current(driver::primary_ctx::retain(driver::device::get(
                ordinal as i32,
            )?)?)?;
            driver::module::load_data(ptx.as_ptr().cast())?
        };
        Ok(Self { gpu, weights: gpu.upload(&Tensor::from_vec(&[WIDTH], initial)?)?, module })
    }

    fn launch(&self, kernel: &CStr, mut arguments: Vec<u64>) -> Result<()> {
        let mut pointers: Vec<_> =
            arguments.iter_mut().map(|at| std::ptr::from_mut(at).cast()).collect();
        // SAFETY: the callers pass each kernel's own arguments, which all have 64 bits.
        unsafe {
            let function = driver::module::get_function(self.module, kernel.to_owned())?;
            let (threads, stream) = ((WIDTH as u32, 1, 1), self.gpu.stream().cast());
            Ok(driver::launch_kernel(function, (1, 1, 1), threads, 0, stream, &mut pointers)?)
        }
    }
}

impl Head for GpuHead {
    fn train(
        &mut self,
        job: &Job,
        step: &mut Step<'_>,
        rows: &Rows,
        targets: &[f32],
        share: f32,
    ) -> Result<()> {
        let (gpu, examples) = (self.gpu, targets.len());
        let inputs = rows.to_gpus(&[gpu])?[0].expand()?;
        let targets = gpu.upload(&Tensor::from_vec(&[examples], targets.to_vec())?)?;
        let (row_gradients, mut gradient) =
            (gpu.zeros(DType::F32, inputs.shape())?, gpu.zeros(DType::F32, &[WIDTH])?);
        let [a, b, c, d, e] =
            [&inputs, &self.weights, &targets, &row_gradients, &gradient].map(CudaTensor::address);
        self.launch(c"backward", vec![a, b, c, examples as u64, d, e])?;

        // The head's gradient is summed while the rows' comes back to the host.
        let sum = job.start_sum_cuda(&[&gradient], share)?;
        step.rows_cuda(rows, &row_gradients)?;
        sum.finish(&mut [&mut gradient])?;
        self.launch(c"descend", vec![self.weights.address(), gradient.address()])
    }

    fn weights(&self) -> Result<Vec<f32>> {
        Ok(self.weights.to_vec()?)
    }
}
