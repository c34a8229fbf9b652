//! A saved model, loaded into this process: `predict`, `eval` and `export`. Start at `model`.

mod export;
mod model;

pub use model::TrainedModel;
