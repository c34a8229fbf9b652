//! A table, and the gradient that this rank has for it.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rowferry::framework::{GradientAccumulator, RowGradient};
use rowferry::{Metric, Norms, Page};

use crate::lookup::Lookup;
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

/// Ids, and values that go with them.
type Arrays<'py> = (Bound<'py, PyByteArray>, Bound<'py, PyByteArray>);

fn arrays<'py>(py: Python<'py>, ids: &[u64], values: &[f32]) -> Arrays<'py> {
    [bytemuck::cast_slice(ids), bytemuck::cast_slice(values)]
        .map(|bytes| PyByteArray::new(py, bytes))
        .into()
}

pub(crate) fn as_tuple(norms: Norms) -> (f64, f64, f64) {
    (norms.magnitudes, norms.squares, norms.largest)
}

/// The pages of a table's stored rows.
#[pyclass(frozen)]
pub(crate) struct Scan {
    rank: Rank,
    pages: Mutex<Box<dyn Iterator<Item = rowferry::Result<Page>> + Send>>,
}

#[pymethods]
impl Scan {
    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Arrays<'py>>> {
        let page = self.rank.call(py, |_| self.pages.lock().next().transpose())?;
        Ok(page.map(|page| arrays(py, &page.ids, &page.values)))
    }
}

impl Table {
    pub(crate) fn new(rank: &Rank, table: rowferry::Table, height: Option<u64>) -> Self {
        let gradient = Mutex::new(GradientAccumulator::new(&table));
        Self { rank: rank.clone(), table, gradient, height }
    }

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

    fn set(&self, py: Python<'_>, ids: Memory, values: Memory, keeps_state: bool) -> PyResult<()> {
        let ids = self.ids(&ids)?;
        let values = values.values()?;
        let set = if keeps_state { rowferry::Table::set_weights } else { rowferry::Table::set };
        self.rank.call(py, |_| set(&self.table, ids, values))
    }

    fn delete(&self, py: Python<'_>, ids: Memory) -> PyResult<()> {
        let ids = self.ids(&ids)?;
        self.rank.call(py, |_| self.table.delete(ids))
    }

    fn remove(&self, py: Python<'_>) -> PyResult<()> {
        self.rank.call(py, |job| job.drop_table(&self.table))
    }

    fn release(&self, py: Python<'_>) {
        py.detach(|| self.table.release());
    }

    fn scan(&self) -> Scan {
        Scan { rank: self.rank.clone(), pages: Mutex::new(Box::new(self.table.scan())) }
    }

    fn norms(&self, py: Python<'_>) -> PyResult<(f64, f64, f64)> {
        self.rank.call(py, |_| self.table.norms()).map(as_tuple)
    }

    /// The ids and the scores, query by query.
    fn top_k<'py>(
        &self,
        py: Python<'py>,
        queries: Memory,
        count: usize,
        is_cosine: bool,
    ) -> PyResult<Arrays<'py>> {
        let queries = queries.values()?;
        let metric = if is_cosine { Metric::Cosine } else { Metric::Dot };
        let found = self.rank.call(py, |_| self.table.top_k(queries, count, metric))?;
        let (ids, scores): (Vec<_>, Vec<_>) =
            found.iter().flatten().map(|it| (it.id, it.score)).unzip();
        Ok(arrays(py, &ids, &scores))
    }

    fn optimizer_state<'py>(
        &self,
        py: Python<'py>,
        ids: Memory,
    ) -> PyResult<(Bound<'py, PyByteArray>, u64)> {
        let ids = self.ids(&ids)?;
        let (state, steps) = self.rank.call(py, |_| self.table.optimizer_state(ids))?;
        Ok((PyByteArray::new(py, bytemuck::cast_slice(&state)), steps))
    }

    /// A look-up that fetches nothing, to add a gradient through.
    fn prepare(
        this: Py<Self>,
        py: Python<'_>,
        ids: Memory,
        padding: Option<i128>,
    ) -> PyResult<Lookup> {
        let Self { rank, table, .. } = this.get();
        let ids = ids.values()?;
        let ids = rank.call(py, |_| table.prepare(ids))?;
        Ok(Lookup::new(this, ids, None, padding))
    }

    fn add_gradient(&self, py: Python<'_>, ids: Memory, values: Memory) -> PyResult<()> {
        let ids = self.ids(&ids)?;
        let values = values.values()?;
        let gradient = self.rank.call(py, |_| RowGradient::new(&self.table, ids, values))?;
        self.gradient.lock().add(gradient, 1.0);
        Ok(())
    }

    fn add_penalty(&self, l1: f32, l2: f32) -> PyResult<()> {
        let penalty = RowGradient::penalty(&self.table, l1, l2).map_err(to_exception)?;
        self.gradient.lock().add(penalty, 1.0);
        Ok(())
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
