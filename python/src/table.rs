//! A table, and the gradient that this rank has for it.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rowferry::internal::bindings::{self, RowGradient};
use rowferry::internal::state_when_declared;
use rowferry::{Result, Rows};
use rowferry_kernels::{first_non_finite, scale};

use crate::memory::Memory;
use crate::optimizer::Optimizer;
use crate::rank::{Rank, exception, raised};

/// The gradient from one look-up: a row for each distinct id, times `factor`.
struct Term {
    ids: Arc<Rows>,
    values: Vec<f32>,
    factor: f32,
    /// Whether this rank's share of the mean is not yet part of the factor.
    is_local: bool,
    is_finite: bool,
}

#[pyclass(frozen)]
pub(crate) struct Table {
    pub rank: Rank,
    pub table: rowferry::Table,
    height: Option<u64>,
    terms: Mutex<Vec<Term>>,
}

impl Table {
    pub(crate) fn new(rank: Rank, table: rowferry::Table, height: Option<u64>) -> Self {
        Self { rank, table, height, terms: Mutex::default() }
    }

    /// The ids in `memory`. Past the height, they are an `IndexError` as in torch.
    pub(crate) fn ids<'a>(&self, memory: &'a Memory) -> PyResult<&'a [u64]> {
        let ids: &[u64] = memory.values()?;
        match self.height.and_then(|height| Some((ids.iter().find(|&&id| id >= height)?, height))) {
            Some((&id, height)) => Err(exception(
                "RangeError",
                format!(
                    "index out of range: {} has {height} rows, and no row {}",
                    self.table.name(),
                    id as i64
                ),
            )),
            None => Ok(ids),
        }
    }

    pub(crate) fn add_gradient(&self, ids: Arc<Rows>, values: Vec<f32>) {
        let is_finite = first_non_finite(&values).is_none();
        self.terms.lock().push(Term { ids, values, factor: 1.0, is_local: true, is_finite });
    }

    /// This rank's part of the mean gradient, times `factor`. It stays, as `grad` does after a step.
    pub(crate) fn gradients(&self, factor: f32) -> Result<Vec<RowGradient>> {
        let terms = self.terms.lock();
        let shared: Vec<&Term> = terms.iter().filter(|term| !term.is_local).collect();
        // With no term, the table's step count must still grow.
        if shared.is_empty() || factor == 0.0 {
            return Ok(vec![RowGradient::new(&bindings::only_ids(&self.table, &[])?, Vec::new())?]);
        }
        let scaled = |term: &Term| {
            let mut values = term.values.clone();
            if term.factor * factor != 1.0 {
                scale(&mut values, term.factor * factor);
            }
            RowGradient::new(&term.ids, values)
        };
        shared.into_iter().map(scaled).collect()
    }
}

#[pymethods]
impl Table {
    /// The rows that the servers had when this rank declared it, and the steps that it had taken.
    #[getter]
    fn when_declared(&self) -> (u64, u64) {
        let state = state_when_declared(&self.table);
        (state.rows, state.steps)
    }

    fn set_optimizer(&self, optimizer: &Optimizer) -> PyResult<()> {
        self.table.set_optimizer(optimizer.0).map_err(raised)
    }

    fn set_initial(&self, py: Python<'_>, ids: Memory, values: Memory) -> PyResult<()> {
        let (ids, values) = (self.ids(&ids)?, values.values()?);
        self.rank.call(py, |_| bindings::set_initial(&self.table, ids, values))
    }

    fn set_optimizer_state(
        &self,
        py: Python<'_>,
        ids: Memory,
        state: Memory,
        steps: u64,
    ) -> PyResult<()> {
        let (ids, state) = (self.ids(&ids)?, state.values()?);
        self.rank.call(py, |_| bindings::set_optimizer_state(&self.table, ids, state, steps))
    }

    /// The ids and the values of all stored rows.
    fn scan<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyByteArray>, Bound<'py, PyByteArray>)> {
        let (mut ids, mut values) = (Vec::new(), Vec::new());
        self.rank.call(py, |_| {
            self.table.scan().try_for_each(|page| {
                page.map(|page| {
                    ids.extend(page.ids);
                    values.extend(page.values);
                })
            })
        })?;
        let bytes = [bytemuck::cast_slice(&ids), bytemuck::cast_slice(&values)];
        Ok(bytes.map(|bytes| PyByteArray::new(py, bytes)).into())
    }

    /// Scales what was added since `share_gradient`. A factor of 0 removes the rows, as zeroing a
    /// sparse tensor does.
    fn scale_local_gradient(&self, factor: f32) {
        let mut terms = self.terms.lock();
        terms.retain(|term| !term.is_local || factor != 0.0);
        terms.iter_mut().filter(|term| term.is_local).for_each(|term| term.factor *= factor);
    }

    fn local_gradient_is_finite(&self) -> bool {
        self.terms.lock().iter().all(|term| !term.is_local || term.is_finite)
    }

    /// Makes this rank's part of the mean `earlier` times what it was, plus `share` times what was
    /// added since.
    fn share_gradient(&self, earlier: f32, share: f32) {
        self.terms.lock().retain_mut(|term| {
            let factor = if term.is_local { share } else { earlier };
            (term.factor, term.is_local) = (term.factor * factor, false);
            factor != 0.0
        });
    }
}
