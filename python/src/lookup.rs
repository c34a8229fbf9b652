//! The rows of one call of a module, in the form that it returns, and their way back.

use std::sync::Arc;

use pyo3::prelude::*;
use rowferry::internal::bindings;
use rowferry::{Pooling, Rows};
use rowferry_kernels::Bagging;
use rowferry_kernels::cuda::{Allocation, Index, Pinned, Span, Sums};
use rowferry_kernels::{Executor, gather, pool_backward, scatter_add};

use crate::cuda::OnGpu;
use crate::memory::Memory;
use crate::rank::{exception, invalid};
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

    fn keep(&self, mut merged: Vec<f32>) -> rowferry::Result<()> {
        let (table, width) = (self.table.get(), self.table.get().table.width());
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
    }

    fn bagging(&self) -> Option<Bagging<'_>> {
        let Form::Bags { offsets, weights, pooling } = &self.form else { return None };
        Some(Bagging { offsets, weights: weights.as_deref(), pooling: *pooling })
    }

    /// The tensor's memory, and the width of a row.
    fn on_gpu(&self, described: &OnGpu) -> PyResult<(Span, usize)> {
        let span = bindings::span_of(&described.tensor()?);
        Ok((span, self.check_size(span.bytes() / size_of::<f32>())?))
    }

    /// The width of a row, if this form has so many `values`.
    fn check_size(&self, values: usize) -> PyResult<usize> {
        let width = self.table.get().table.width();
        let rows = match &self.form {
            Form::Each => self.rows.len(),
            Form::Distinct => self.rows.distinct_ids().len(),
            Form::Bags { offsets, .. } => offsets.len() - 1,
        };
        let wrong = || invalid(format!("expected {rows} rows of {width} float32 values"));
        (values == rows * width).then_some(width).ok_or_else(wrong)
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
        let out = out.values_mut::<f32>()?;
        let (width, distinct, index) =
            (self.check_size(out.len())?, self.rows.distinct_values(), self.rows.index());
        py.detach(|| match &self.form {
            Form::Each => gather(distinct, width, width, index, out),
            Form::Distinct => out.copy_from_slice(distinct),
            Form::Bags { .. } => {
                Executor::serial().pool(distinct, width, index, self.bagging().unwrap(), out)
            }
        });
        Ok(())
    }

    fn add_gradient(&self, py: Python<'_>, gradient: Memory) -> PyResult<()> {
        let (gradient, table) = (gradient.values::<f32>()?, self.table.get());
        let (width, index) = (self.check_size(gradient.len())?, self.rows.index());
        table.rank.call(py, |_| {
            let mut merged = vec![0.0; self.rows.distinct_values().len()];
            match &self.form {
                Form::Each => scatter_add(gradient, width, index, 1.0, &mut merged),
                Form::Distinct => merged.copy_from_slice(gradient),
                Form::Bags { .. } => {
                    pool_backward(gradient, width, index, self.bagging().unwrap(), &mut merged)
                }
            }
            self.keep(merged)
        })
    }

    /// Like `read`, but only the distinct rows go to the GPU.
    fn read_cuda(&self, py: Python<'_>, out: OnGpu) -> PyResult<()> {
        let (out, width) = self.on_gpu(&out)?;
        let (stream, distinct, index) =
            (out.stream(), self.rows.distinct_values(), self.rows.index());
        let read = || {
            if let Form::Distinct = self.form {
                return out.upload(distinct);
            }
            let source = Allocation::of(stream, distinct)?;
            match self.bagging() {
                None => Index::new(stream, index)?.gather(source.span(), width, out),
                Some(bags) => Sums::pooling(stream, index, bags)?.run(source.span(), width, out),
            }
        };
        py.detach(read).map_err(|why| exception("Error", why))
    }

    /// Like `add_gradient`, but only the merged rows leave the GPU.
    fn add_gradient_cuda(&self, py: Python<'_>, gradient: OnGpu) -> PyResult<()> {
        let ((gradient, width), count) = (self.on_gpu(&gradient)?, self.rows.distinct_ids().len());
        let merge = || {
            if let Form::Distinct = self.form {
                return Pinned::receive(gradient).map(|rows| bytemuck::cast_slice(&rows).to_vec());
            }
            let mut merged = vec![0.0; count * width];
            let sums = Sums::merging(gradient.stream(), self.rows.index(), count, self.bagging())?;
            sums.run_to_host(gradient, width, &mut merged).map(|()| merged)
        };
        let merged = py.detach(merge).map_err(|why| exception("Error", why))?;
        self.table.get().rank.call(py, |_| self.keep(merged))
    }
}
