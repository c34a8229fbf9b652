//! The ways to combine one value from each rank.

use std::fmt;

/// How a reduction combines its inputs, element by element. It displays in lower case.
///
/// `f16` and `bf16` are combined in `f32` and rounded once. For `bool`, `Sum` and `Max` ask whether
/// any input is true, and the others whether all are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap around.
    Sum,
    /// The sum divided by the number of inputs. Integers round towards zero.
    Mean,
    /// The least input, or NaN if any input is NaN.
    Min,
    /// The greatest input, or NaN if any input is NaN.
    Max,
    /// The product. Integers wrap around.
    Product,
}

impl ReduceOp {
    /// Every operation.
    pub const ALL: &'static [Self] = &[Self::Sum, Self::Mean, Self::Min, Self::Max, Self::Product];
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Min => "min",
            Self::Max => "max",
            Self::Product => "product",
        })
    }
}
