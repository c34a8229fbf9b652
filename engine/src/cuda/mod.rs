//! GPUs: a `tensor` on a stream, `collectives` on such tensors, and fetched `rows` in them.

mod collectives;
mod foreign;
mod rows;
mod tables;
mod tensor;

pub use collectives::CudaSum;
pub use rows::CudaRows;
pub use tables::{CudaWindow, merge_cuda, write_cuda};
pub use tensor::{CudaTensor, Gpu};
