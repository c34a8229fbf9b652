//! GPUs: a `tensor` on a stream, `collectives` on such tensors, and fetched `rows` in them.

mod collectives;
mod foreign;
mod rows;
mod tensor;

pub use collectives::CudaSum;
pub use rows::CudaRows;
pub use tensor::{CudaTensor, Gpu};
