//! Tensors whose rows form nested sequences.

use crate::{Tensor, TensorError};

/// A tensor whose rows are grouped into sequences, and those into sequences in turn.
///
/// Each "level of detail" is a list of offsets from 0 into the next level, outermost first. The
/// last level points into the tensor's rows.
///
/// ```
/// # use rowferry_tensor::{LoDTensor, Tensor};
/// // Two users, with two visits and one; the visits hold one, two and two clicks.
/// let clicks = Tensor::from_vec(&[5], vec![7i64, 3, 9, 4, 4])?;
/// let users = LoDTensor::new(clicks, vec![vec![0, 2, 3], vec![0, 1, 3, 5]])?;
/// assert_eq!(users.lod().len(), 2);
/// # Ok::<(), rowferry_tensor::TensorError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct LoDTensor {
    tensor: Tensor,
    lod: Vec<Vec<usize>>,
}

impl LoDTensor {
    /// Fails unless there is a level, and each starts at 0, never decreases and covers exactly what
    /// lies beneath it. A sequence may be empty.
    pub fn new(tensor: Tensor, lod: Vec<Vec<usize>>) -> Result<Self, TensorError> {
        check_lod(&lod, tensor.row_count()?)?;
        Ok(Self { tensor, lod })
    }

    /// The offsets of each level, outermost first.
    pub fn lod(&self) -> &[Vec<usize>] {
        &self.lod
    }

    /// The rows of all sequences, end to end.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// The tensor and its offsets.
    pub fn into_parts(self) -> (Tensor, Vec<Vec<usize>>) {
        (self.tensor, self.lod)
    }
}

/// The check behind [`LoDTensor::new`], for callers that do not have the `rows` rows yet.
pub fn check_lod(lod: &[Vec<usize>], rows: usize) -> Result<(), TensorError> {
    if lod.is_empty() {
        return Err(TensorError::LodEmpty);
    }
    let mut beneath = rows;
    for (level, offsets) in lod.iter().enumerate().rev() {
        if offsets.first() != Some(&0) {
            return Err(TensorError::LodStart { level, found: offsets.first().copied() });
        }
        if let Some(pair) = offsets.windows(2).find(|pair| pair[1] < pair[0]) {
            return Err(TensorError::LodOrder { level, previous: pair[0], found: pair[1] });
        }
        let sequences = offsets.len() - 1;
        let found = offsets[sequences];
        if found != beneath {
            return Err(TensorError::LodEnd { level, expected: beneath, found });
        }
        beneath = sequences;
    }
    Ok(())
}
