//! A saved model, loaded into this process: `predict`, `eval` and `export`. Start at `model`.

mod export;
mod model;
mod predictions;

pub use model::TrainedModel;
