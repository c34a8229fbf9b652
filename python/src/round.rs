//! The tables' gradients as one round.

use pyo3::prelude::*;
use rowferry::framework::{self, Round};

use crate::table::Table;

/// A round with these tables' gradients, each times its factor.
pub(crate) fn collect(
    job: &rowferry::Job,
    optimizer: &str,
    tables: &[(Py<Table>, f32)],
) -> rowferry::Result<Round> {
    // All ranks count alike, since each has scaled its gradients by its own weight.
    let mut round = job.round(optimizer, 1.0)?;
    for (table, factor) in tables {
        table.get().gradient.lock().add_to(&mut round, *factor)?;
    }
    Ok(round)
}

/// Gradients that the servers have merged, and hold until `Job.commit`.
#[pyclass(frozen)]
pub(crate) struct HeldRound {
    #[pyo3(get)]
    pub squared_norm: f64,
    pub round: parking_lot::Mutex<Option<framework::HeldRound>>,
}
