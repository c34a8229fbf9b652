//! A batch's ids once they are deduplicated, which is all that merging a gradient needs.

use std::sync::Arc;

use rowferry_kernels::strided_len;
use rowferry_pserver::proto::Precision;
use rowferry_pserver::{BagGradient, Selection};
use rowferry_serialization::Shared;

use super::gradient::RowGradient;
use super::layout::Layout;
use crate::table::Table;
use crate::{Error, Result};

/// A batch's ids, deduplicated and grouped by shard.
#[derive(Clone, Debug)]
pub struct PreparedIds {
    pub(crate) table: Table,
    pub(super) selection: Arc<Selection>,
}

impl Table {
    /// Does the part of a prefetch that needs no server, so that another thread can do it early.
    pub fn prepare(&self, ids: &[u64]) -> Result<PreparedIds> {
        Ok(PreparedIds { table: self.clone(), selection: Arc::new(self.select(ids)?) })
    }
}

impl PreparedIds {
    /// [`Rows::distinct_ids`](crate::Rows::distinct_ids).
    pub fn distinct(&self) -> &[u64] {
        self.selection.ids()
    }

    /// [`Rows::index`](crate::Rows::index).
    pub fn index(&self) -> &[u32] {
        self.selection.index()
    }

    /// Like [`Table::look_ahead`].
    pub fn look_ahead(&self) {
        self.table.look_ahead_to(&self.selection);
    }

    /// The number of rows in `layout`. It fails if that has bags which do not fit the ids.
    pub fn count(&self, layout: Layout<'_>) -> Result<usize> {
        let len = self.index().len();
        match layout {
            Layout::Each => Ok(len),
            Layout::Distinct => Ok(self.distinct().len()),
            Layout::Bags { offsets: offsets @ [0, ..], weights, .. }
                if offsets.last() == Some(&len)
                    && offsets.is_sorted()
                    && weights.is_none_or(|weights| weights.len() == len) =>
            {
                Ok(offsets.len() - 1)
            }
            Layout::Bags { .. } => Err(Error::invalid(format!(
                "table {:?}: the bags' offsets must rise from 0 to the {len} ids, and any weights must be as many",
                self.table.name()
            ))),
        }
    }

    /// Like `count`, for an array of `len` values in which the rows start `stride` apart.
    pub(crate) fn count_in(
        &self,
        what: &str,
        len: usize,
        layout: Layout<'_>,
        stride: usize,
    ) -> Result<usize> {
        let count = self.count(layout)?;
        let width = self.table.width();
        let fits = stride >= width && stride.checked_mul(count).is_some();
        if fits && strided_len(count, width, stride) <= len {
            return Ok(count);
        }
        Err(Error::invalid(format!(
            "table {:?}: the {what} has {len} values, but needs {count} rows of {width}, {stride} apart",
            self.table.name()
        )))
    }

    /// Takes a gradient in `layout`, whose rows start `stride` apart, back to the distinct rows.
    pub fn merge(&self, layout: Layout, gradient: &[f32], stride: usize) -> Result<RowGradient> {
        let count = self.count_in("gradient", gradient.len(), layout, stride)?;
        let width = self.table.width();
        let gradient = &gradient[..strided_len(count, width, stride)];
        // A 16-bit wire rounds the merged rows, which only this rank can then make.
        if let Some(bags) = layout.bagging().filter(|_| self.table.wire == Precision::F32)
            && let Some(bags) = BagGradient::new((gradient, stride), width, &self.selection, bags)
        {
            return Ok(RowGradient::of_bags(&self.table, self.selection.clone(), bags));
        }
        let sums = match layout {
            Layout::Distinct => {
                gradient.chunks(stride).flat_map(|row| &row[..width]).copied().collect()
            }
            _ => self.table.state.executor().merge(
                (gradient, stride),
                width,
                self.index(),
                layout.bagging(),
                self.distinct().len(),
            ),
        };
        Ok(self.gradient_of(sums))
    }

    pub(crate) fn gradient_of(&self, values: impl Into<Shared<f32>>) -> RowGradient {
        RowGradient::of(&self.table, self.selection.clone(), values.into())
    }
}
