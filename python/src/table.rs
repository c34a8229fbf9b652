//! A table, and the gradient that this rank has for it.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rowferry::framework::GradientAccumulator;

use crate::memory::Memory;
use crate::optimizer::Optimizer;
use crate::rank::{Rank, exception, to_exception};

#[pyclass(frozen)]
pub(crate) struct Table {
    pub rank: Rank,
    pub table: rowferry::Table,
    pub gradient: Mutex<GradientAccumulator>,
    pub height: Option<u64>,
}

impl Table {
    /// The ids in `memory`. Past the height, they are an `IndexError` as in torch.
    pub(crate) fn ids<'a>(&self, memory: &'a Memory) -> PyResult<&'a [u64]> {
        let ids: &[u64] = memory.values()?;
        if let Some(height) = self.height
            && let Some(&id) = ids.iter().find(|&&id| id >= height)
        {
            let name = self.table.name();
            let message =
                format!("index out of range: {name} has {height} rows, and no row {}", id as i64);
            return Err(exception("RangeError", message));
        }
        Ok(ids)
    }
}

#[pymethods]
impl Table {
    /// The rows that the servers had when this rank declared it, and the steps that it had taken.
    #[getter]
    fn when_declared(&self) -> (u64, u64) {
        let state = self.table.when_declared();
        (state.rows, state.steps)
    }

    fn set_optimizer(&self, optimizer: &Optimizer) -> PyResult<()> {
        self.table.set_optimizer(optimizer.0).map_err(to_exception)
    }

    fn set_initial(&self, py: Python<'_>, ids: Memory, values: Memory) -> PyResult<()> {
        let ids = self.ids(&ids)?;
        let values = values.values()?;
        self.rank.call(py, |_| self.table.set_initial(ids, values))
    }

    fn set_optimizer_state(
        &self,
        py: Python<'_>,
        ids: Memory,
        state: Memory,
        steps: u64,
    ) -> PyResult<()> {
        let ids = self.ids(&ids)?;
        let state = state.values()?;
        self.rank.call(py, |_| self.table.set_optimizer_state(ids, state, steps))
    }

    /// The ids and the values of all stored rows.
    fn scan<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyByteArray>, Bound<'py, PyByteArray>)> {
        let mut ids = Vec::new();
        let mut values = Vec::new();
        self.rank.call(py, |_| {
            for page in self.table.scan() {
                let page = page?;
                ids.extend(page.ids);
                values.extend(page.values);
            }
            Ok(())
        })?;
        let bytes = [bytemuck::cast_slice(&ids), bytemuck::cast_slice(&values)];
        Ok(bytes.map(|bytes| PyByteArray::new(py, bytes)).into())
    }

    fn scale_local_gradient(&self, factor: f32) {
        self.gradient.lock().scale_local(factor);
    }

    fn local_gradient_is_finite(&self) -> bool {
        self.gradient.lock().local_is_finite()
    }

    fn share_gradient(&self, earlier: f32, share: f32) {
        self.gradient.lock().share(earlier, share);
    }
}
