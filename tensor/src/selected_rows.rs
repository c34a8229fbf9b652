//! A few rows of a tall table.

use std::collections::HashMap;
use std::convert::identity;
use std::ops::{Add, BitOr};

use half::{bf16, f16};

use crate::element::{Storage, with_values};
use crate::{Element, Tensor, TensorError, element_count};

/// Some rows of a table, each with its id: the form that an embedding's gradient takes.
///
/// Ids may come in any order and may repeat. Repeated rows add up.
///
/// ```
/// # use rowferry_tensor::{SelectedRows, Tensor};
/// let values = Tensor::from_vec(&[3, 1], vec![1.0f32, 2.0, 4.0])?;
/// let rows = SelectedRows::new(vec![2, 0, 2], values, Some(4))?;
/// assert_eq!(rows.merged().ids(), [2, 0]);
/// assert_eq!(rows.to_dense()?.as_slice::<f32>()?, [2.0, 0.0, 5.0, 0.0]);
/// # Ok::<(), rowferry_tensor::TensorError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct SelectedRows {
    ids: Vec<u64>,
    values: Tensor,
    height: Option<u64>,
}

impl SelectedRows {
    /// Row `i` of `values` belongs to `ids[i]`. A `height` is from 1 to `i64::MAX`, and every id must
    /// be below it; `None` is an unbounded table, where any id is valid.
    pub fn new(ids: Vec<u64>, values: Tensor, height: Option<u64>) -> Result<Self, TensorError> {
        let rows = values.row_count()?;
        if ids.len() != rows {
            return Err(TensorError::IdCount { ids: ids.len(), rows });
        }
        if let Some(height) = height {
            // The wire holds a height as an i64, and keeps 0 for "unbounded".
            if height == 0 || i64::try_from(height).is_err() {
                return Err(TensorError::Height { height });
            }
            if let Some(&id) = ids.iter().find(|&&id| id >= height) {
                return Err(TensorError::IdOutOfRange { id, height });
            }
        }
        Ok(Self { ids, values, height })
    }

    /// The id of each row.
    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// The rows, in the order of [`ids`](Self::ids).
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// The number of rows in the whole table, or `None` if it is unbounded.
    pub fn height(&self) -> Option<u64> {
        self.height
    }

    /// The ids, the values and the height.
    pub fn into_parts(self) -> (Vec<u64>, Tensor, Option<u64>) {
        (self.ids, self.values, self.height)
    }

    /// The same table with each id once, in order of first appearance.
    ///
    /// Repeated rows are added in order, by the rules of [`ReduceOp::Sum`](crate::ReduceOp::Sum).
    #[must_use]
    pub fn merged(&self) -> Self {
        let mut ids = Vec::new();
        let mut position_of = HashMap::with_capacity(self.ids.len());
        let mut position = |id| {
            *position_of.entry(id).or_insert_with(|| {
                ids.push(id);
                ids.len() - 1
            })
        };
        let targets: Vec<usize> = self.ids.iter().map(|&id| position(id)).collect();
        let merge = Merge { targets: &targets, shape: self.shape_with_rows(ids.len()) };
        let values = match self.values.storage() {
            Storage::F32(values) => merge.sum(values, identity, f32::add, identity),
            Storage::F64(values) => merge.sum(values, identity, f64::add, identity),
            Storage::I32(values) => merge.sum(values, identity, i32::wrapping_add, identity),
            Storage::I64(values) => merge.sum(values, identity, i64::wrapping_add, identity),
            Storage::Bool(values) => merge.sum(values, identity, bool::bitor, identity),
            Storage::F16(values) => merge.sum(values, f16::to_f32, f32::add, f16::from_f32),
            Storage::BF16(values) => merge.sum(values, bf16::to_f32, f32::add, bf16::from_f32),
        };
        Self { ids, values, height: self.height }
    }

    /// The whole table, with zeros in the rows that are not selected.
    ///
    /// Fails, without aborting, if the table is unbounded or too large to allocate.
    pub fn to_dense(&self) -> Result<Tensor, TensorError> {
        let height = self.height.ok_or(TensorError::Unbounded)?;
        let shape = self.shape_with_rows(usize::try_from(height).unwrap_or(usize::MAX));
        let merged = self.merged();
        with_values!(merged.values.storage(), values => spread(&merged.ids, values, shape))
    }

    fn shape_with_rows(&self, rows: usize) -> Vec<usize> {
        [&[rows], &self.values.shape()[1..]].concat()
    }
}

/// Where each row goes. A row that opens a new target has the next target in sequence.
struct Merge<'a> {
    targets: &'a [usize],
    shape: Vec<usize>,
}

impl Merge<'_> {
    fn sum<T: Element, Sum: Copy>(
        &self,
        values: &[T],
        widen: impl Fn(T) -> Sum,
        add: impl Fn(Sum, Sum) -> Sum,
        round: impl Fn(Sum) -> T,
    ) -> Tensor {
        let width: usize = self.shape[1..].iter().product();
        let mut sums = Vec::with_capacity(self.shape[0] * width);
        for (position, &target) in self.targets.iter().enumerate() {
            let row = values[position * width..][..width].iter().map(|&value| widen(value));
            if target * width == sums.len() {
                sums.extend(row);
            } else {
                for (sum, value) in sums[target * width..].iter_mut().zip(row) {
                    *sum = add(*sum, value);
                }
            }
        }
        Tensor::from_vec(&self.shape, sums.into_iter().map(round).collect())
            .expect("each target has one row")
    }
}

/// Places rows with distinct ids in a table of zeros.
fn spread<T: Element>(ids: &[u64], rows: &[T], shape: Vec<usize>) -> Result<Tensor, TensorError> {
    let count = element_count(T::DTYPE, &shape)?;
    let Ok(mut dense) = bytemuck::try_zeroed_vec::<T>(count) else {
        return Err(TensorError::OutOfMemory { shape, bytes: count * size_of::<T>() });
    };
    let width: usize = shape[1..].iter().product();
    for (position, &id) in ids.iter().enumerate() {
        dense[id as usize * width..][..width].copy_from_slice(&rows[position * width..][..width]);
    }
    Tensor::from_vec(&shape, dense)
}
