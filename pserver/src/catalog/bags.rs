//! A pooled gradient that a worker has left to this shard to merge.

use rowferry_kernels::{Bagging, Executor, Pooling, largest_magnitude};
use rowferry_serialization::{DecodeError, Envelope, Shared};

use crate::{limits, proto};

pub(crate) struct Bags {
    pub ids: Shared<u64>,
    rows: Shared<f32>,
    offsets: Vec<usize>,
    index: Shared<i32>,
    factors: Option<Shared<f32>>,
}

impl Bags {
    pub(super) fn check(rows: &Envelope, lists: proto::Bags, width: usize) -> Result<Self, String> {
        let bags = Self::decode(rows, lists).map_err(|error| error.to_string())?;
        let entries = bags.index.len();
        let shape = rows.layout().map_err(|error| error.to_string())?.shape().to_vec();
        let offsets = &bags.offsets;
        if offsets.first() != Some(&0) || offsets.last() != Some(&entries) || !offsets.is_sorted() {
            return Err(format!("its bags' offsets must rise from 0 to the {entries} entries"));
        }
        if shape != [offsets.len() - 1, width] {
            return Err(format!("expected a row of {width} for each bag, but got {shape:?}"));
        }
        let highest = bags.index().iter().fold(0, |highest, &place| highest.max(place));
        let lacks_ids = entries > 0 && highest as usize >= bags.ids.len();
        if lacks_ids || bags.factors.as_ref().is_some_and(|factors| factors.len() != entries) {
            return Err("each entry of its bags needs an id, and a factor if any has one".into());
        }
        if bags.ids.len() * width * size_of::<f32>() > limits::MESSAGE_BYTES {
            return Err("the rows of its bags' ids would not fit a message; send fewer".into());
        }
        Ok(bags)
    }

    fn decode(rows: &Envelope, lists: proto::Bags) -> Result<Self, DecodeError> {
        let offsets = lists.offsets.unwrap_or_default().values::<i32>()?;
        Ok(Self {
            ids: lists.ids.unwrap_or_default().values::<i64>()?.cast(),
            rows: rows.values()?,
            offsets: offsets.iter().map(|&offset| offset as usize).collect(),
            index: lists.index.unwrap_or_default().values()?,
            factors: lists.factors.map(|factors| factors.values()).transpose()?,
        })
    }

    fn index(&self) -> &[u32] {
        bytemuck::cast_slice(&self.index)
    }

    /// No merged value is larger, but for rounding. It is not finite if an input is not.
    pub(super) fn bound(&self) -> f32 {
        let factor = self.factors.as_deref().map_or(1.0, largest_magnitude);
        largest_magnitude(&self.rows) * factor * self.index.len() as f32
    }

    /// One row for each id.
    pub(crate) fn merge(&self, executor: &Executor, width: usize) -> Vec<f32> {
        let weights = self.factors.as_deref();
        let bags = Bagging { offsets: &self.offsets, weights, pooling: Pooling::Sum };
        executor.merge((&self.rows, width), width, self.index(), Some(bags), self.ids.len())
    }
}
