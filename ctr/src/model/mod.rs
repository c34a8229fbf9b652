//! The models of `rowferry train`: forward and backward on the CPU.
//!
//! Start at `interface`, which is all that training and scoring know of a model. `deepfm` and `dcn`
//! implement it, and share the perceptron in `mlp`. The vector arithmetic is in `rowferry_kernels`;
//! this module decides what is computed when.
//!
//! Results have the same bits for any number of threads and any order of the batch's rows: work
//! is cut into pieces of fixed size, and every sum runs in the order of examples and fields.

mod activation;
mod architecture;
mod cross;
mod dcn;
mod deepfm;
mod dense;
mod fields;
mod first_layer;
mod groups;
mod init;
mod interface;
mod loss;
mod matrix;
mod mlp;

pub use architecture::{Architecture, Kind, Norm};
pub use interface::{Input, Model, Role, Tensor, Training, Variable};
pub use loss::cross_entropy;

/// A model of this architecture. Its buffers grow to fit the largest batch that it sees.
///
/// # Panics
/// If it has a perceptron with no fields, a `dim` of 0 or a hidden layer of width 0.
pub fn build(architecture: &Architecture) -> Box<dyn Model> {
    match architecture.kind {
        Kind::DeepFm | Kind::Fm | Kind::Lr => Box::new(deepfm::DeepFm::new(architecture)),
        Kind::DcnV2 => Box::new(dcn::DcnV2::new(architecture)),
    }
}
