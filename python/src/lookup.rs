//! The rows of one call of a module, in the form that it returns, and their way back.

use std::sync::Arc;

use pyo3::prelude::*;
use rowferry::internal::bindings;
use rowferry::{Pooling, Rows};
use rowferry_kernels::{gather, pool, pool_backward, scatter_add};

use crate::memory::Memory;
use crate::rank::invalid;
use crate::table::Table;

enum Form {
    /// A row for each id.
    Each,
    /// A row for each distinct id.
    Distinct,
    Bags {
        offsets: Vec<usize>,
        weights: Option<Vec<f32>>,
        pooling: Pooling,
    },
}

#[pyclass]
pub(crate) struct Lookup {
    table: Py<Table>,
    rows: Arc<Rows>,
    /// The place of the padding id among the distinct ones, if the batch has it.
    padding: Option<usize>,
    form: Form,
}

impl Lookup {
    pub(crate) fn new(table: Py<Table>, rows: Rows, padding: Option<u64>) -> Self {
        let padding =
            padding.and_then(|padding| rows.distinct_ids().iter().position(|&id| id == padding));
        Self { table, rows: Arc::new(rows), padding, form: Form::Each }
    }

    /// The width of a row, if `values` has this form's size.
    fn check_size(&self, values: &[f32]) -> PyResult<usize> {
        let width = self.table.get().table.width();
        let rows = match &self.form {
            Form::Each => self.rows.len(),
            Form::Distinct => self.rows.distinct_ids().len(),
            Form::Bags { offsets, .. } => offsets.len() - 1,
        };
        let wrong = || invalid(format!("expected {rows} rows of {width} float32 values"));
        (values.len() == rows * width).then_some(width).ok_or_else(wrong)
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
        let count = self.rows.len();
        let offsets = offsets.values::<u64>()?.iter().map(|&offset| offset as usize);
        let offsets: Vec<usize> = offsets.chain((!has_last).then_some(count)).collect();
        let weights = weights.map(|weights| weights.values().map(<[f32]>::to_vec)).transpose()?;
        let fits = matches!(offsets[..], [0, .., last] if last == count)
            && offsets.is_sorted()
            && weights.as_ref().is_none_or(|weights| weights.len() == count);
        if fits {
            let pooling = if is_mean { Pooling::Mean } else { Pooling::Sum };
            self.form = Form::Bags { offsets, weights, pooling };
        }
        Ok(fits)
    }

    /// Writes each id's place among the distinct ones. Returns their number, and the padding's place.
    fn as_distinct(&mut self, mut index: Memory) -> PyResult<(usize, Option<usize>)> {
        let places = index.values_mut::<i64>()?.iter_mut().zip(self.rows.index());
        places.for_each(|(place, &at)| *place = at.into());
        self.form = Form::Distinct;
        Ok((self.rows.distinct_ids().len(), self.padding))
    }

    fn read(&self, py: Python<'_>, mut out: Memory) -> PyResult<()> {
        let out = out.values_mut()?;
        let (width, distinct, index) =
            (self.check_size(out)?, self.rows.distinct_values(), self.rows.index());
        py.detach(|| match &self.form {
            Form::Each => gather(distinct, width, width, index, out),
            Form::Distinct => out.copy_from_slice(distinct),
            Form::Bags { offsets, weights, pooling } => {
                pool(distinct, width, index, offsets, weights.as_deref(), *pooling, out)
            }
        });
        Ok(())
    }

    fn add_gradient(&self, py: Python<'_>, gradient: Memory) -> PyResult<()> {
        let (gradient, table) = (gradient.values()?, self.table.get());
        let (width, index) = (self.check_size(gradient)?, self.rows.index());
        table.rank.call(py, |_| {
            let mut merged = vec![0.0; self.rows.distinct_values().len()];
            match &self.form {
                Form::Each => scatter_add(gradient, width, index, 1.0, &mut merged),
                Form::Distinct => merged.copy_from_slice(gradient),
                Form::Bags { offsets, weights, pooling } => pool_backward(
                    gradient,
                    width,
                    index,
                    offsets,
                    weights.as_deref(),
                    *pooling,
                    &mut merged,
                ),
            }
            let mut ids = self.rows.clone();
            if let Some(padding) = self.padding {
                // Even a gradient of zeros would count as a touch. The other ids keep their order.
                let mut others = ids.distinct_ids().to_vec();
                others.remove(padding);
                merged.drain(padding * width..(padding + 1) * width);
                ids = Arc::new(bindings::only_ids(&table.table, &others)?);
            }
            table.add_gradient(ids, merged);
            Ok(())
        })
    }
}
