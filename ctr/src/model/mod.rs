//! DeepFM, the factorization machine and logistic regression: forward and backward on the CPU.
//!
//! A logit is the sum of two parts that read the same embedding rows: the linear and pairwise
//! terms, and either a multi-layer perceptron (`mlp`) or a plain bias. Start at `deepfm`. The
//! vector arithmetic is in `rowferry_kernels`; this module decides what is computed when.
//!
//! Results have the same bits for any number of threads and any order of the batch's rows: work
//! is cut into pieces of fixed size, and every sum runs in the order of examples and fields.

mod architecture;
mod deepfm;
mod dense;
mod fields;
mod first_layer;
mod groups;
mod init;
mod loss;
mod matrix;
mod mlp;

pub use architecture::{Architecture, Kind};
pub use deepfm::Model;
pub use fields::Input;
pub use init::Layer;
