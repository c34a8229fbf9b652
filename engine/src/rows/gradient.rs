//! The gradient of a batch's distinct rows.

use std::sync::Arc;

use rowferry_kernels::{Adjustment, first_beyond, largest_magnitude, scale};
use rowferry_pserver::{BagGradient, Gradient, Selection};
use rowferry_serialization::Shared;

use super::layout::Layout;
use crate::table::Table;
use crate::{Error, Result, wire};

#[derive(Clone, Debug)]
enum Values {
    /// One for each distinct id.
    Rows(Shared<f32>),
    /// Left for the shards to merge.
    Bags(Arc<BagGradient>),
}

/// The gradient of each distinct id of a batch, from
/// [`PreparedIds::merge`](crate::PreparedIds::merge). A clone shares the values.
#[derive(Clone, Debug)]
pub struct RowGradient {
    pub(crate) table: Table,
    selection: Arc<Selection>,
    values: Values,
    /// No value is larger. It is found while they are in the cache, and spares later checks a pass.
    largest: f32,
    adjustment: Adjustment,
}

impl RowGradient {
    pub(super) fn of(table: &Table, selection: Arc<Selection>, values: Shared<f32>) -> Self {
        let (largest, values) = (largest_magnitude(&values), Values::Rows(values));
        Self { table: table.clone(), selection, values, largest, adjustment: Adjustment::default() }
    }

    pub(super) fn of_bags(table: &Table, selection: Arc<Selection>, bags: BagGradient) -> Self {
        let (largest, values) = (bags.bound, Values::Bags(Arc::new(bags)));
        Self { table: table.clone(), selection, values, largest, adjustment: Adjustment::default() }
    }

    fn rows(&self) -> Shared<f32> {
        match &self.values {
            Values::Rows(rows) => rows.clone(),
            Values::Bags(bags) => {
                bags.merge(self.table.state.executor(), self.table.width(), &self.selection).into()
            }
        }
    }

    /// One row for each of `ids`, which need not have been fetched. Repeated ids add up.
    pub fn new(table: &Table, ids: &[u64], values: &[f32]) -> Result<Self> {
        table.check_length("gradient", values, ids.len())?;
        table.prepare(ids)?.merge(Layout::Each, values, table.width())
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

    pub(crate) fn is_finite_times(&self, factor: f32) -> bool {
        let Adjustment { l1, l2, .. } = self.adjustment;
        [l1, l2, self.largest].iter().all(|value| (value * factor).is_finite())
    }

    pub(crate) fn scaled(&self, factor: f32) -> Self {
        if factor == 1.0 {
            return self.clone();
        }
        let mut values = self.rows().to_vec();
        scale(&mut values, factor);
        Self {
            largest: largest_magnitude(&values),
            values: Values::Rows(values.into()),
            adjustment: self.adjustment.scaled(factor),
            ..self.clone()
        }
    }

    /// A gradient of no rows. In a round, it still counts as a step of the table.
    pub fn empty(table: &Table) -> Result<Self> {
        Ok(Self::of(table, Arc::new(table.select(&[])?), Vec::new().into()))
    }

    /// Leaves one id out, such as the padding. Even a gradient of zeros would update its row.
    pub fn without(self, id: u64) -> Result<Self> {
        let Some(at) = self.selection.ids().iter().position(|&other| other == id) else {
            return Ok(self);
        };
        // The other ids keep their order.
        let mut others = self.selection.ids().to_vec();
        others.remove(at);
        let rows = self.rows();
        let (before, rest) = rows.split_at(at * self.table.width());
        let values = [before, &rest[self.table.width()..]].concat();
        Ok(Self::of(&self.table, Arc::new(self.table.select(&others)?), values.into()))
    }

    /// The form in which it travels. A value that is out of range ends the job.
    pub(crate) fn check(self) -> Result<Gradient> {
        let Self { table, selection, values, largest, adjustment } = self;
        let optimizer = table.optimizer_for_step()?;
        let values = match values {
            Values::Rows(rows) => rows,
            Values::Bags(bags) => {
                return Ok(Gradient::of_bags(table.spec.clone(), optimizer, selection, bags));
            }
        };
        let monitor = table.state.monitor();
        let limit = optimizer.rule().largest_gradient();
        if let Some(at) = first_beyond(&[largest], limit).and_then(|_| first_beyond(&values, limit))
        {
            let id = selection.ids()[at / table.width()];
            let what = format_args!("the gradient of id {id} in table {:?}", table.name());
            return Err(monitor.fail(Error::non_finite(what, values[at])));
        }
        let penalties = [adjustment.l1, adjustment.l2];
        if let Some(at) = first_beyond(&penalties, limit) {
            let what = format_args!("a penalty on table {:?}", table.name());
            return Err(monitor.fail(Error::non_finite(what, penalties[at])));
        }
        wire::check_range(&[largest], table.wire, table.name())
            .map_err(|error| monitor.fail(error))?;
        Ok(Gradient::new(table.spec.clone(), optimizer, selection, values, table.wire)
            .adjusted(adjustment))
    }
}
