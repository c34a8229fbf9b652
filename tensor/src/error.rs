//! Why a tensor could not be built or read.

use crate::DType;

/// Why a tensor could not be built or read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum TensorError {
    /// The number of values is not the product of the shape.
    #[error("shape {shape:?} needs {expected} values, but {found} were given")]
    ValueCount { shape: Vec<usize>, expected: usize, found: usize },

    /// The shape's size in bytes does not fit an `isize`.
    #[error("shape {shape:?} of {dtype} overflows: a tensor holds at most {} bytes", isize::MAX)]
    ShapeOverflow { dtype: DType, shape: Vec<usize> },

    /// The values were asked for as a type that they do not have.
    #[error("the tensor holds {found}, but {expected} was asked for")]
    WrongType { expected: DType, found: DType },

    /// A scalar was given where rows are needed.
    #[error("rows need a tensor of at least one dimension, but a scalar was given")]
    Scalar,

    /// A `LoDTensor` was given no offsets.
    #[error("a LoDTensor needs at least one level of offsets; without any, use a plain Tensor")]
    LodEmpty,

    /// A level of offsets is empty or does not start at 0.
    #[error("LoD level {level} must start with offset 0, but {}", match found {
        Some(offset) => format!("starts with {offset}"),
        None => "is empty".to_owned(),
    })]
    LodStart { level: usize, found: Option<usize> },

    /// An offset is less than the one before it.
    #[error("LoD level {level} must not decrease, but offset {found} follows {previous}")]
    LodOrder { level: usize, previous: usize, found: usize },

    /// A level does not cover the next level's sequences, or the tensor's rows, exactly.
    #[error("LoD level {level} ends at {found}, but there are {expected} items beneath it")]
    LodEnd { level: usize, expected: usize, found: usize },

    /// There is not exactly one id for each row.
    #[error("{ids} ids were given for {rows} rows; each row needs one id")]
    IdCount { ids: usize, rows: usize },

    /// An id lies outside a bounded table.
    #[error("row id {id} is outside a table of height {height}")]
    IdOutOfRange { id: u64, height: u64 },

    /// A bounded table's height is 0 or above `i64::MAX`.
    #[error("height {height} is not between 1 and {}; an unbounded table has no height", i64::MAX)]
    Height { height: u64 },

    /// Rows of an unbounded table have no dense form.
    #[error("rows of an unbounded table have no dense form; give them a height")]
    Unbounded,

    /// The system refused the memory for a dense form.
    #[error("cannot allocate {bytes} bytes for shape {shape:?}; keep the rows sparse")]
    OutOfMemory { shape: Vec<usize>, bytes: usize },
}
