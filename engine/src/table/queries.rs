//! Reading a table's optimizer state, and having the shards compute with all of its rows.

use rowferry_kernels::first_non_finite;
use rowferry_pserver::{PendingCall, limits};

use super::handle::Table;
use crate::{Error, Result};

/// Of a table's weights, or of its gradient. They have the same bits at any number of shards.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Norms {
    /// The sum of the magnitudes.
    pub magnitudes: f64,
    /// The sum of the squares.
    pub squares: f64,
    /// The largest magnitude.
    pub largest: f64,
}

impl Norms {
    pub(crate) fn of(norms: rowferry_pserver::Norms) -> Self {
        Self { magnitudes: norms.magnitudes, squares: norms.squares, largest: norms.largest }
    }
}

/// How [`Table::top_k`] scores a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// Its dot product with the query.
    Dot,
    /// The cosine of their angle, or 0 if one is all zeros.
    Cosine,
}

/// A row that [`Table::top_k`] has found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Match {
    /// The row's id.
    pub id: u64,
    /// Its score.
    pub score: f32,
}

impl Table {
    /// Makes a call that sees this rank's committed steps.
    pub(super) fn query<T>(&self, call: impl FnOnce() -> PendingCall<T>) -> Result<T> {
        self.state.monitor().check_running("a read of a table")?;
        self.check_exists()?;
        self.state.check_no_rows_are_lost()?;
        self.state.wait_for_last_round()?;
        self.state.monitor().wait(&call())
    }

    /// The norms of all rows below the height or, without one, of all that are stored. Each shard
    /// makes a pass over its own. This is no collective call.
    pub fn norms(&self) -> Result<Norms> {
        self.query(|| self.state.client().measure(self.name())).map(Norms::of)
    }

    /// For each of the `queries`, which are rows, the `count` best of the rows that
    /// [`norms`](Self::norms) covers. The best comes first, and of equal scores the lower id.
    pub fn top_k(&self, queries: &[f32], count: usize, metric: Metric) -> Result<Vec<Vec<Match>>> {
        let name = self.name();
        self.check_length("queries", queries, queries.len().div_ceil(self.width()))?;
        if let Some(at) = first_non_finite(queries) {
            return Err(Error::invalid(format!("table {name:?}: a query has {}", queries[at])));
        }
        if !(1..=limits::MATCHES).contains(&count) {
            let most = limits::MATCHES;
            return Err(Error::invalid(format!(
                "table {name:?}: k is {count}, but must be 1 to {most}"
            )));
        }
        let is_cosine = metric == Metric::Cosine;
        let found = self.query(|| {
            self.state.client().top_k(self.spec.clone(), queries.to_vec(), count, is_cosine)
        })?;
        let own = |it: rowferry_pserver::Match| Match { id: it.id, score: it.score };
        Ok(found.into_iter().map(|best| best.into_iter().map(own).collect()).collect())
    }

    /// What [`set_optimizer_state`](Self::set_optimizer_state) takes: the state of `ids`, and the
    /// table's step count.
    pub fn optimizer_state(&self, ids: &[u64]) -> Result<(Vec<f32>, u64)> {
        let selection = self.select(ids)?;
        self.query(|| self.state.client().get_state(self.spec.clone(), selection))
    }
}
