//! The gradient of a batch's distinct rows.

use std::sync::Arc;

use rowferry_kernels::{Adjustment, first_beyond, first_non_finite, scale, scatter_add};
use rowferry_pserver::{Gradient, Selection};

use crate::table::Table;
use crate::{Error, Result, wire};

/// One gradient row for each distinct id of a batch, from [`Rows::merge`](crate::Rows::merge).
#[derive(Clone, Debug)]
pub struct RowGradient {
    pub(crate) table: Table,
    pub(super) selection: Arc<Selection>,
    pub(crate) values: Vec<f32>,
    pub(crate) adjustment: Adjustment,
}

impl RowGradient {
    pub(super) fn of(table: &Table, selection: Arc<Selection>, values: Vec<f32>) -> Self {
        Self { table: table.clone(), selection, values, adjustment: Adjustment::default() }
    }

    /// One row for each of `ids`, which need not have been fetched. Repeated ids add up.
    pub fn new(table: &Table, ids: &[u64], values: &[f32]) -> Result<Self> {
        table.check_length("gradient", values, ids.len())?;
        let selection = table.select(ids)?;
        let mut sums = vec![0.0; selection.ids().len() * table.width()];
        scatter_add(values, table.width(), selection.index(), 1.0, &mut sums);
        Ok(Self::of(table, Arc::new(selection), sums))
    }

    /// `l1 × sign(w) + l2 × w` for every weight `w`, as in [`Step::penalty`](crate::Step::penalty).
    pub fn penalty(table: &Table, l1: f32, l2: f32) -> Result<Self> {
        Ok(Self {
            adjustment: Adjustment { l1, l2, ..Adjustment::default() },
            ..Self::empty(table)?
        })
    }

    /// Has the shards clamp the table's merged gradient to this magnitude.
    pub fn limit(table: &Table, limit: f32) -> Result<Self> {
        let adjustment = Adjustment { limit: Some(limit), ..Adjustment::default() };
        Ok(Self { adjustment, ..Self::empty(table)? })
    }

    pub(crate) fn is_finite(&self) -> bool {
        let Adjustment { l1, l2, .. } = self.adjustment;
        l1.is_finite() && l2.is_finite() && first_non_finite(&self.values).is_none()
    }

    pub(crate) fn scale(&mut self, factor: f32) {
        scale(&mut self.values, factor);
        self.adjustment = self.adjustment.scaled(factor);
    }

    /// A gradient of no rows. In a round, it still counts as a step of the table.
    pub fn empty(table: &Table) -> Result<Self> {
        Ok(Self::of(table, Arc::new(table.select(&[])?), Vec::new()))
    }

    /// Leaves one id out, such as the padding. Even a gradient of zeros would update its row.
    pub fn without(mut self, id: u64) -> Result<Self> {
        let Some(at) = self.selection.ids().iter().position(|&other| other == id) else {
            return Ok(self);
        };
        // The other ids keep their order.
        let mut others = self.selection.ids().to_vec();
        others.remove(at);
        self.selection = Arc::new(self.table.select(&others)?);
        self.values.drain(at * self.table.width()..(at + 1) * self.table.width());
        Ok(self)
    }

    /// The form in which it travels. A value that is out of range ends the job.
    pub(crate) fn check(self) -> Result<Gradient> {
        let Self { table, selection, values, adjustment } = self;
        let optimizer = table.optimizer_for_step()?;
        let monitor = table.state.monitor();
        if let Some(at) = first_beyond(&values, optimizer.rule().largest_gradient()) {
            let id = selection.ids()[at / table.width()];
            let what = format_args!("the gradient of id {id} in table {:?}", table.name());
            return Err(monitor.fail(Error::non_finite(what, values[at])));
        }
        let penalties = [adjustment.l1, adjustment.l2];
        if let Some(at) = first_beyond(&penalties, optimizer.rule().largest_gradient()) {
            let what = format_args!("a penalty on table {:?}", table.name());
            return Err(monitor.fail(Error::non_finite(what, penalties[at])));
        }
        wire::check_range(&values, table.wire, table.name())
            .map_err(|error| monitor.fail(error))?;
        Ok(Gradient::new(table.spec.clone(), optimizer, selection, values, table.wire)
            .adjusted(adjustment))
    }
}
