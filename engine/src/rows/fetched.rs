//! Rows that have arrived: expanding them for a model, and merging its gradient.

use rowferry_kernels::strided_len;
use rowferry_serialization::Shared;

use super::gradient::RowGradient;
use super::layout::{Bags, Layout};
use super::prepared::PreparedIds;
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
    pub(crate) ids: PreparedIds,
    pub(crate) values: Shared<f32>,
}

/// [`Rows`] in the pieces that the shards sent.
#[derive(Debug)]
pub struct RowPieces {
    pub(crate) ids: PreparedIds,
    pub(crate) pieces: Vec<Shared<f32>>,
}

impl RowPieces {
    /// The ids that they were fetched for.
    pub fn ids(&self) -> &PreparedIds {
        &self.ids
    }

    /// Writes the rows in `layout` to `out`, each `stride` values after the one before it.
    pub fn write(&self, layout: Layout<'_>, out: &mut [f32], stride: usize) -> Result<()> {
        let Self { ids, pieces } = self;
        let count = ids.count_in("output", out.len(), layout, stride)?;
        let executor = ids.table.state.executor();
        let width = ids.table.width();
        let out = &mut out[..strided_len(count, width, stride)];
        let pieces: Vec<&[f32]> = pieces.iter().map(|piece| &**piece).collect();
        match (layout, layout.bagging(), &pieces[..]) {
            (_, Some(bags), _) => executor.pool(&pieces, width, ids.index(), bags, (out, stride)),
            (Layout::Distinct, ..) => {
                let rows = pieces.iter().flat_map(|piece| piece.chunks(width));
                for (out, row) in out.chunks_mut(stride).zip(rows) {
                    out[..width].copy_from_slice(row);
                }
            }
            (.., [whole]) => executor.expand_into(whole, width, ids.index(), (out, stride)),
            _ => executor.expand_into(&pieces.concat(), width, ids.index(), (out, stride)),
        }
        Ok(())
    }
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
        let width = self.ids.table.width();
        self.index().iter().map(move |&at| &self.values[at as usize * width..][..width])
    }

    /// The row of each id asked for, in order, as one array.
    pub fn expand(&self) -> Vec<f32> {
        self.ids.table.state.executor().expand(&self.values, self.ids.table.width(), self.index())
    }

    /// One row for each bag, whose ids these rows were fetched for. An empty bag gives zeros.
    pub fn pool(&self, bags: &Bags<'_>) -> Result<Vec<f32>> {
        let layout = self.layout_of(bags)?;
        let mut pooled = vec![0.0; self.ids.count(layout)? * self.ids.table.width()];
        let whole = RowPieces { ids: self.ids.clone(), pieces: vec![self.values.clone()] };
        whole.write(layout, &mut pooled, self.ids.table.width())?;
        Ok(pooled)
    }

    pub(crate) fn layout_of<'a>(&self, bags: &Bags<'a>) -> Result<Layout<'a>> {
        let distinct = self.distinct_ids();
        if self.index().iter().map(|&at| &distinct[at as usize]).eq(bags.ids()) {
            return Ok(bags.layout());
        }
        Err(Error::invalid(format!(
            "table {:?}: these rows were not fetched for `bags.ids()`",
            self.ids.table.name()
        )))
    }

    /// Takes a gradient that is just the rows of `layout` back to the distinct rows.
    pub(crate) fn merge(&self, layout: Layout<'_>, gradient: &[f32]) -> Result<RowGradient> {
        self.ids.table.check_length("gradient", gradient, self.ids.count(layout)?)?;
        self.ids.merge(layout, gradient, self.ids.table.width())
    }

    pub(crate) fn zeros(&self) -> Vec<f32> {
        self.ids.table.state.executor().zeros(self.distinct_ids().len(), self.ids.table.width())
    }

    /// The distinct ids. Their order depends on the number of shards.
    pub fn distinct_ids(&self) -> &[u64] {
        self.ids.distinct()
    }

    /// The row of each distinct id, as one array.
    pub fn distinct_values(&self) -> &[f32] {
        &self.values
    }

    /// For each id asked for, its position among the distinct ones.
    pub fn index(&self) -> &[u32] {
        self.ids.index()
    }
}
