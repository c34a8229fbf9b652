//! The rows of one call of a module, and the way back for their gradient.

use pyo3::prelude::*;
use rowferry::framework::{Layout, RowGradient};
use rowferry::{Pooling, Result, Rows};

use crate::cuda::OnGpu;
use crate::memory::Memory;
use crate::rank::to_exception;
use crate::table::Table;

/// A [`Layout`] that owns its arrays.
pub(crate) enum OwnedLayout {
    Each,
    Distinct,
    Bags { offsets: Vec<usize>, weights: Option<Vec<f32>>, pooling: Pooling },
}

impl OwnedLayout {
    fn get(&self) -> Layout<'_> {
        match self {
            Self::Each => Layout::Each,
            Self::Distinct => Layout::Distinct,
            Self::Bags { offsets, weights, pooling } => {
                Layout::Bags { offsets, weights: weights.as_deref(), pooling: *pooling }
            }
        }
    }
}

#[pyclass]
pub(crate) struct Lookup {
    pub table: Py<Table>,
    pub rows: Rows,
    pub padding: Option<u64>,
    pub layout: OwnedLayout,
}

impl Lookup {
    fn accumulate(
        &self,
        py: Python<'_>,
        merge: impl FnOnce() -> Result<RowGradient> + Send,
    ) -> PyResult<()> {
        let table = self.table.get();
        table.rank.call(py, |_| {
            let mut gradient = merge()?;
            if let Some(padding) = self.padding {
                gradient = gradient.without(padding)?;
            }
            table.gradient.lock().add(gradient);
            Ok(())
        })
    }
}

#[pymethods]
impl Lookup {
    /// Pools the rows into bags, unless the offsets do not cut the ids into such.
    fn as_bags(
        &mut self,
        offsets: Memory,
        has_last: bool,
        weights: Option<Memory>,
        is_mean: bool,
    ) -> PyResult<bool> {
        let mut offsets: Vec<usize> =
            offsets.values::<u64>()?.iter().map(|&at| at as usize).collect();
        if !has_last {
            offsets.push(self.rows.len());
        }
        let weights = weights.map(|weights| weights.values().map(<[f32]>::to_vec)).transpose()?;
        let pooling = if is_mean { Pooling::Mean } else { Pooling::Sum };
        let layout = OwnedLayout::Bags { offsets, weights, pooling };
        let fits = self.rows.count(layout.get()).is_ok_and(|bags| bags > 0);
        if fits {
            self.layout = layout;
        }
        Ok(fits)
    }

    /// Writes each id's place among the distinct ones. Returns their number, and the padding's place.
    fn as_distinct(&mut self, mut index: Memory) -> PyResult<(usize, Option<usize>)> {
        for (place, &at) in index.values_mut::<i64>()?.iter_mut().zip(self.rows.index()) {
            *place = at.into();
        }
        self.layout = OwnedLayout::Distinct;
        let ids = self.rows.distinct_ids();
        Ok((ids.len(), self.padding.and_then(|padding| ids.iter().position(|&id| id == padding))))
    }

    fn read(&self, py: Python<'_>, mut out: Memory) -> PyResult<()> {
        let out = out.values_mut()?;
        py.detach(|| self.rows.write(self.layout.get(), out)).map_err(to_exception)
    }

    fn read_cuda(&self, py: Python<'_>, out: OnGpu) -> PyResult<()> {
        let mut out = out.tensor()?;
        py.detach(|| self.rows.write_cuda(self.layout.get(), &mut out)).map_err(to_exception)
    }

    fn add_gradient(&self, py: Python<'_>, gradient: Memory) -> PyResult<()> {
        let gradient = gradient.values()?;
        self.accumulate(py, || self.rows.merge(self.layout.get(), gradient))
    }

    fn add_gradient_cuda(&self, py: Python<'_>, gradient: OnGpu) -> PyResult<()> {
        let gradient = gradient.tensor()?;
        self.accumulate(py, || self.rows.merge_cuda(self.layout.get(), &gradient))
    }
}
