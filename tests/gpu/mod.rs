//! GPUs and NCCL. On a machine with none, these run on the simulation in `support/gpu_simulator.cpp`.

mod choice;
mod streams;
mod twins;

use rowferry::{CudaTensor, Gpu, Number, Tensor};

fn upload<T: Number>(gpu: Gpu, values: &[T]) -> CudaTensor {
    gpu.upload(&Tensor::from_vec(&[values.len()], values.to_vec()).unwrap()).unwrap()
}
