//! The rows that a model has asked one table for, and the way back for their gradient.

use pyo3::prelude::*;
use rowferry::framework::{Layout, RowGradient, RowPieces};
use rowferry::{Pooling, PreparedIds, Result};

use crate::memory::Memory;
use crate::rank::invalid;
use crate::table::Table;

/// A [`Layout`] that owns its arrays.
enum OwnedLayout {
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
    pub ids: PreparedIds,
    /// Until they are read. Backward needs only the ids.
    rows: Option<RowPieces>,
    padding: Option<u64>,
    layout: OwnedLayout,
}

impl Lookup {
    pub(crate) fn new(
        table: Py<Table>,
        ids: PreparedIds,
        rows: Option<RowPieces>,
        padding: Option<i128>,
    ) -> Self {
        Self { table, ids, rows, padding: padding.map(|id| id as u64), layout: OwnedLayout::Each }
    }

    pub(crate) fn layout(&self) -> Layout<'_> {
        self.layout.get()
    }

    pub(crate) fn take_rows(&mut self) -> PyResult<RowPieces> {
        self.rows.take().ok_or_else(|| invalid("these rows have been read"))
    }

    pub(crate) fn accumulate(&self, mut gradient: RowGradient, factor: f32) -> Result<()> {
        if let Some(padding) = self.padding {
            gradient = gradient.without(padding)?;
        }
        self.table.get().gradient.lock().add(gradient, factor);
        Ok(())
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
            offsets.push(self.ids.index().len());
        }
        let weights = weights.map(|weights| weights.values().map(<[f32]>::to_vec)).transpose()?;
        let pooling = if is_mean { Pooling::Mean } else { Pooling::Sum };
        let layout = OwnedLayout::Bags { offsets, weights, pooling };
        let fits = self.ids.count(layout.get()).is_ok();
        if fits {
            self.layout = layout;
        }
        Ok(fits)
    }

    /// Writes each id's place among the distinct ones. Returns their number, and the padding's place.
    fn as_distinct(&mut self, mut index: Memory) -> PyResult<(usize, Option<usize>)> {
        for (place, &at) in index.values_mut::<i64>()?.iter_mut().zip(self.ids.index()) {
            *place = at.into();
        }
        self.layout = OwnedLayout::Distinct;
        let ids = self.ids.distinct();
        Ok((ids.len(), self.padding.and_then(|padding| ids.iter().position(|&id| id == padding))))
    }
}
