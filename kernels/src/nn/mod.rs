//! The loops of the model that `rowferry train` fits, apart from its matrix products.
//!
//! `batch` holds a batch's embedding rows, and `fm` is the factorization machine over them. `layers`
//! and `norm` have the perceptron's loops, and `cross` those of DCN. Each runs on the calling thread.

mod batch;
mod cross;
mod fm;
mod layers;
mod norm;

pub use batch::{Batch, RowGradients, average_bags};
pub use cross::{cross_backward, cross_forward};
pub use fm::{FmBackward, fm_forward};
pub use layers::{
    add_groups, add_to_groups, dot_rows, fill_rows, relu, relu_backward, sum_groups, sum_rows,
};
pub use norm::*;
