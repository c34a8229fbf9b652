//! A pooled gradient as it is, with a row for each bag. The shards take it back to their ids' rows,
//! with the bits that the worker would have got, and far fewer bytes travel.

use std::ops::Range;

use rowferry_kernels::{Bagging, Executor, Pooling, largest_magnitude};
use rowferry_serialization::{DecodeError, Envelope, Shared, bytes_of};
use rowferry_tensor::DType;

use super::selection::Selection;
use crate::{limits, proto};

/// One shard's part is never cut, so it must be small beside a message.
const MOST_BYTES: usize = 8 << 20;
/// Far inside every optimizer's range, even once it is summed over all ranks.
const MOST_MAGNITUDE: f32 = 1e10;

#[derive(Debug)]
pub struct BagGradient {
    rows: Shared<f32>,
    offsets: Vec<usize>,
    factors: Option<Vec<f32>>,
    /// No merged value is larger.
    pub bound: f32,
}

impl BagGradient {
    /// None if the merged rows would be about as short, or if they might be out of range.
    pub fn new(
        (gradient, stride): (&[f32], usize),
        width: usize,
        selection: &Selection,
        bags: Bagging<'_>,
    ) -> Option<Self> {
        let Bagging { offsets, weights, pooling } = bags;
        let entries = selection.index().len();
        let distinct = selection.ids().len();
        let values = (offsets.len() - 1) * width;
        let sent = selection.shards() * (values + offsets.len()) + 2 * entries;
        let fits = most_bytes(values, offsets, selection) <= MOST_BYTES
            && 4 * distinct * width <= limits::MESSAGE_BYTES;
        if !fits || 2 * sent > distinct * width {
            return None;
        }
        let rows = gradient.chunks(stride).map(|row| &row[..width]).collect::<Vec<_>>().concat();
        let largest = largest_magnitude(&rows) * weights.map_or(1.0, largest_magnitude);
        let bound = 2.0 * largest * entries as f32;
        let factors = match pooling {
            Pooling::Mean => Some(mean_factors(offsets, weights)),
            _ => weights.map(<[f32]>::to_vec),
        };
        (bound <= MOST_MAGNITUDE).then(|| Self {
            rows: rows.into(),
            offsets: offsets.to_vec(),
            factors,
            bound,
        })
    }

    /// One row for each distinct id.
    pub fn merge(&self, executor: &Executor, width: usize, selection: &Selection) -> Vec<f32> {
        let Self { rows, offsets, factors, .. } = self;
        let bags = Bagging { offsets, weights: factors.as_deref(), pooling: Pooling::Sum };
        executor.merge((rows, width), width, selection.index(), Some(bags), selection.ids().len())
    }

    /// The most that one shard is sent.
    pub(super) fn bytes(&self, selection: &Selection) -> usize {
        most_bytes(self.rows.len(), &self.offsets, selection)
    }

    /// The rows, and the entries of the distinct ids in `own`.
    pub(super) fn for_shard(
        &self,
        table: &proto::Table,
        selection: &Selection,
        own: Range<usize>,
    ) -> Result<(Envelope, proto::Bags), DecodeError> {
        let all = selection.index();
        let mut index = vec![0; all.len()];
        let mut factors = self.factors.as_ref().map(|_| vec![0.0f32; all.len()]);
        let mut offsets = vec![0u32];
        let mut count = 0;
        for bag in self.offsets.windows(2) {
            for entry in bag[0]..bag[1] {
                // Writing every entry and keeping some spares a branch that cannot be predicted.
                index[count] = all[entry].wrapping_sub(own.start as u32);
                if let (Some(kept), Some(given)) = (&mut factors, &self.factors) {
                    kept[count] = given[entry];
                }
                count += usize::from(index[count] < own.len() as u32);
            }
            offsets.push(count as u32);
        }

        let list = |dtype: DType, len: usize, bytes: bytes::Bytes| {
            Envelope::dense("", dtype, &[len], bytes.slice(..len * dtype.size()))
        };
        let bags = proto::Bags {
            ids: Some(list(DType::I64, own.len(), selection.id_bytes(&own))?),
            offsets: Some(list(DType::I32, offsets.len(), bytes_of(offsets))?),
            index: Some(list(DType::I32, count, bytes_of(index))?),
            factors: factors.map(|all| list(DType::F32, count, bytes_of(all))).transpose()?,
        };
        let shape = [self.offsets.len() - 1, table.width as usize];
        let rows = self.rows.bytes(0..self.rows.len());
        Ok((Envelope::dense(&table.name, DType::F32, &shape, rows)?, bags))
    }
}

fn most_bytes(values: usize, offsets: &[usize], selection: &Selection) -> usize {
    4 * (values + offsets.len() + 2 * (selection.index().len() + selection.ids().len()))
}

fn mean_factors(offsets: &[usize], weights: Option<&[f32]>) -> Vec<f32> {
    let of_bag = |bag: &[usize]| {
        let count = (bag[1] - bag[0]) as f32;
        (bag[0]..bag[1]).map(move |entry| weights.map_or(1.0, |weights| weights[entry]) / count)
    };
    offsets.windows(2).flat_map(of_bag).collect()
}
