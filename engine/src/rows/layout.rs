//! The forms in which a model takes rows: one for each id, or pooled in bags.

use rowferry_kernels::Bagging;

use crate::{Error, LoDTensor, Pooling, Result};

/// Which rows an array of a batch's rows, or of their gradients, has.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Layout<'a> {
    /// One for each id asked for, in order.
    Each,
    /// One for each distinct id, in the order of [`Rows::distinct_ids`](crate::Rows::distinct_ids).
    Distinct,
    /// One for each bag.
    Bags {
        /// Where each bag starts among the ids asked for, and at last their number.
        offsets: &'a [usize],
        /// A factor for each id asked for.
        weights: Option<&'a [f32]>,
        /// How a bag's rows become one.
        pooling: Pooling,
    },
}

impl<'a> Layout<'a> {
    pub(crate) fn bagging(self) -> Option<Bagging<'a>> {
        let Self::Bags { offsets, weights, pooling } = self else { return None };
        Some(Bagging { offsets, weights, pooling })
    }
}

/// Bags of ids, as `torch.nn.EmbeddingBag` takes them.
///
/// Fetch [`ids`](Self::ids) like any others. [`Rows::pool`](crate::Rows::pool) then gives one row
/// for each bag, and [`Step::pooled_rows`](crate::Step::pooled_rows) takes their gradients.
///
/// ```
/// use rowferry::{Bags, LoDTensor, Pooling, Tensor};
///
/// # let job = rowferry::Job::init()?;
/// let tags = job.table("tags", 1).build()?;
/// tags.set(&[7, 8], &[1.0, 3.0])?;
///
/// // The bags are [7, 8], [] and [8].
/// let ids = LoDTensor::new(Tensor::from_vec(&[3], vec![7i64, 8, 8])?, vec![vec![0, 2, 2, 3]])?;
/// let bags = Bags::new(&ids, Pooling::Mean)?;
/// assert_eq!(tags.prefetch(bags.ids())?.wait()?.pool(&bags)?, [2.0, 0.0, 3.0]);
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Bags<'a> {
    ids: &'a [u64],
    offsets: &'a [usize],
    weights: Option<&'a [f32]>,
    pooling: Pooling,
}

impl<'a> Bags<'a> {
    /// The innermost sequences of an i64 tensor with one id in each row. Ids are bit-cast to u64.
    pub fn new(ids: &'a LoDTensor, pooling: Pooling) -> Result<Self> {
        let values = ids.tensor().as_slice::<i64>();
        let values = values.map_err(|error| Error::invalid(format!("bags of ids: {error}")))?;
        let offsets = ids.lod().last().filter(|offsets| offsets.last() == Some(&values.len()));
        let offsets = offsets.ok_or_else(|| {
            Error::invalid(format!(
                "bags need one id in each row, but the tensor has the shape {:?}",
                ids.tensor().shape()
            ))
        })?;
        Ok(Self { ids: bytemuck::cast_slice(values), offsets, weights: None, pooling })
    }

    /// Multiplies each id's row by its weight. A mean still divides by the number of ids.
    pub fn weighted(self, weights: &'a [f32]) -> Result<Self> {
        if weights.len() != self.ids.len() {
            let why =
                format!("the bags have {} ids, but {} weights", self.ids.len(), weights.len());
            return Err(Error::invalid(why));
        }
        Ok(Self { weights: Some(weights), ..self })
    }

    /// The ids of all bags, one bag after another.
    pub fn ids(&self) -> &'a [u64] {
        self.ids
    }

    pub(super) fn layout(&self) -> Layout<'a> {
        Layout::Bags { offsets: self.offsets, weights: self.weights, pooling: self.pooling }
    }
}
