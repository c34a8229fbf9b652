//! Rows that have arrived: expanding them for a model, and merging its gradient.

use std::sync::Arc;

use rowferry_kernels::{pool_backward, scatter_add};
use rowferry_pserver::Selection;
use rowferry_serialization::Shared;

use super::gradient::RowGradient;
use super::layout::{Bags, Layout};
use crate::table::Table;
use crate::{Error, Result};

/// The rows of one batch of ids. Each distinct id's row is held once.
///
/// ```
/// # let job = rowferry::Job::init()?;
/// let items = job.table("items", 1).build()?;
/// items.set(&[7, 8], &[0.7, 0.8])?;
/// let rows = items.prefetch(&[8, 7, 8])?.wait()?;
/// assert_eq!(rows.expand(), [0.8, 0.7, 0.8]);
/// assert_eq!(rows.distinct_values().len(), 2);
/// assert_eq!(rows.distinct_ids()[rows.index()[2] as usize], 8);
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rows {
    pub(crate) table: Table,
    pub(super) selection: Arc<Selection>,
    pub(super) values: Shared<f32>,
}

impl Rows {
    /// The number of ids asked for, repeats included.
    pub fn len(&self) -> usize {
        self.index().len()
    }

    /// Whether no id was asked for.
    pub fn is_empty(&self) -> bool {
        self.index().is_empty()
    }

    /// The row of each id asked for, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        let width = self.table.width();
        self.index().iter().map(move |&at| &self.values[at as usize * width..][..width])
    }

    /// The row of each id asked for, in order, as one array.
    pub fn expand(&self) -> Vec<f32> {
        self.table.state.executor().expand(&self.values, self.table.width(), self.index())
    }

    /// One row for each bag, whose ids these rows were fetched for. An empty bag gives zeros.
    pub fn pool(&self, bags: &Bags<'_>) -> Result<Vec<f32>> {
        let layout = self.layout_of(bags)?;
        let mut pooled = vec![0.0; self.count(layout)? * self.table.width()];
        self.write(layout, &mut pooled)?;
        Ok(pooled)
    }

    pub(crate) fn layout_of<'a>(&self, bags: &Bags<'a>) -> Result<Layout<'a>> {
        let distinct = self.distinct_ids();
        if self.index().iter().map(|&at| &distinct[at as usize]).eq(bags.ids()) {
            return Ok(bags.layout());
        }
        Err(Error::invalid(format!(
            "table {:?}: these rows were not fetched for `bags.ids()`",
            self.table.name()
        )))
    }

    /// The number of rows in `layout`. It fails if that has bags which do not fit the ids.
    pub fn count(&self, layout: Layout<'_>) -> Result<usize> {
        match layout {
            Layout::Each => Ok(self.len()),
            Layout::Distinct => Ok(self.distinct_ids().len()),
            Layout::Bags { offsets: offsets @ [0, ..], weights, .. }
                if offsets.last() == Some(&self.len())
                    && offsets.is_sorted()
                    && weights.is_none_or(|weights| weights.len() == self.len()) =>
            {
                Ok(offsets.len() - 1)
            }
            Layout::Bags { .. } => Err(Error::invalid(format!(
                "table {:?}: the bags' offsets must rise from 0 to the {} ids, and any weights must be as many",
                self.table.name(),
                self.len()
            ))),
        }
    }

    /// Writes the rows in `layout` to `out`.
    pub fn write(&self, layout: Layout<'_>, out: &mut [f32]) -> Result<()> {
        self.table.check_length("out", out, self.count(layout)?)?;
        let executor = self.table.state.executor();
        let width = self.table.width();
        match (layout, layout.bagging()) {
            (_, Some(bags)) => executor.pool(&self.values, width, self.index(), bags, out),
            (Layout::Distinct, _) => out.copy_from_slice(&self.values),
            _ => executor.expand_into(&self.values, width, self.index(), out),
        }
        Ok(())
    }

    /// Takes a gradient in `layout` back to the distinct rows. Repeated ids add up, in order.
    pub fn merge(&self, layout: Layout<'_>, gradient: &[f32]) -> Result<RowGradient> {
        self.table.check_length("gradient", gradient, self.count(layout)?)?;
        if let Layout::Distinct = layout {
            return Ok(self.gradient_of(gradient.to_vec()));
        }
        let width = self.table.width();
        let mut merged = self.zero_gradient();
        match layout.bagging() {
            Some(bags) => pool_backward(gradient, width, self.index(), bags, &mut merged.values),
            None => self.table.state.executor().by_target(
                (gradient, width),
                self.index(),
                (&mut merged.values, width),
                |rows, index, sums| scatter_add(rows, width, index, 1.0, sums),
            ),
        }
        Ok(merged)
    }

    pub(crate) fn zero_gradient(&self) -> RowGradient {
        let executor = self.table.state.executor();
        self.gradient_of(executor.zeros(self.distinct_ids().len(), self.table.width()))
    }

    pub(crate) fn gradient_of(&self, values: Vec<f32>) -> RowGradient {
        RowGradient::of(&self.table, self.selection.clone(), values)
    }

    /// The distinct ids. Their order depends on the number of shards.
    pub fn distinct_ids(&self) -> &[u64] {
        self.selection.ids()
    }

    /// The row of each distinct id, as one array.
    pub fn distinct_values(&self) -> &[f32] {
        &self.values
    }

    /// For each id asked for, its position among the distinct ones.
    pub fn index(&self) -> &[u32] {
        self.selection.index()
    }
}
