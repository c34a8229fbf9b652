//! Anything that can travel under a name.

use crate::{LoDTensor, SelectedRows, Tensor};

/// Any of the three kinds of value that rowferry moves.
#[derive(Clone, Debug, PartialEq)]
pub enum Variable {
    /// A dense tensor.
    Dense(Tensor),
    /// Nested sequences of rows.
    LoD(LoDTensor),
    /// Some rows of a table.
    Rows(SelectedRows),
}

impl Variable {
    /// The values, without their offsets or ids.
    pub fn values(&self) -> &Tensor {
        match self {
            Self::Dense(tensor) => tensor,
            Self::LoD(sequences) => sequences.tensor(),
            Self::Rows(rows) => rows.values(),
        }
    }
}

impl From<Tensor> for Variable {
    fn from(tensor: Tensor) -> Self {
        Self::Dense(tensor)
    }
}

impl From<LoDTensor> for Variable {
    fn from(sequences: LoDTensor) -> Self {
        Self::LoD(sequences)
    }
}

impl From<SelectedRows> for Variable {
    fn from(rows: SelectedRows) -> Self {
        Self::Rows(rows)
    }
}
