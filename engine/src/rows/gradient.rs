//! The gradient of a batch's distinct rows.

use std::sync::Arc;

use rowferry_kernels::first_beyond;
use rowferry_pserver::{Gradient, Selection};

use crate::table::Table;
use crate::{Error, Result, wire};

/// One gradient row for each distinct id of a batch, from [`Rows::merge`](crate::Rows::merge).
#[derive(Clone, Debug)]
pub struct RowGradient {
    pub(crate) table: Table,
    pub(super) selection: Arc<Selection>,
    pub(crate) values: Vec<f32>,
}

impl RowGradient {
    /// A gradient of no rows. In a round, it still counts as a step of the table.
    pub fn empty(table: &Table) -> Result<Self> {
        let selection = Arc::new(table.select(&[])?);
        Ok(Self { table: table.clone(), selection, values: Vec::new() })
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
        let Self { table, selection, values } = self;
        let optimizer = table.optimizer_for_step()?;
        let monitor = table.state.monitor();
        if let Some(at) = first_beyond(&values, optimizer.rule().largest_gradient()) {
            let id = selection.ids()[at / table.width()];
            let what = format_args!("the gradient of id {id} in table {:?}", table.name());
            return Err(monitor.fail(Error::non_finite(what, values[at])));
        }
        wire::check_range(&values, table.wire, table.name())
            .map_err(|error| monitor.fail(error))?;
        Ok(Gradient::new(table.spec.clone(), optimizer, selection, values, table.wire))
    }
}
