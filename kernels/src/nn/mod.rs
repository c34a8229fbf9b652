//! The loops of the model that `rowferry train` fits, apart from its matrix products.
//!
//! `batch` holds a batch's embedding rows, `fm` is the factorization machine over them, and `layers`
//! has the perceptron's loops. Each runs on the calling thread.

mod batch;
mod fm;
mod layers;

pub use batch::{Batch, RowGradients, average_bags};
pub use fm::{FmBackward, fm_forward};
pub use layers::{add_to_groups, dot_rows, fill_rows, relu, relu_backward, sum_groups, sum_rows};
