//! Why bytes are not a variable.

use rowferry_tensor::{DType, TensorError};

/// Why a meta and its attachment do not make a variable, or not the one asked for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("variable type {found} is not supported; expected 0 (tensor) or 1 (selected rows)")]
    UnknownKind { found: i32 },

    #[error(
        "data type {found} is not supported; expected 0 (bool), 2 (i32), 3 (i64), 4 (f16), \
         5 (f32), 6 (f64) or 22 (bf16)"
    )]
    UnknownType { found: i32 },

    #[error("`{field}` holds {found}; expected a size, which is not negative")]
    NotASize { field: &'static str, found: i64 },

    #[error("`lod_level` is {declared}, but `lod` has {found} levels")]
    LodLevels { declared: i64, found: usize },

    #[error("selected rows came with {found} LoD levels; expected none")]
    LodOnRows { found: usize },

    #[error("the meta holds {found} bytes of payload; expected all of it in the attachment")]
    InlinePayload { found: usize },

    #[error("the attachment has {found} bytes, but {dtype} of shape {shape:?} needs {expected}")]
    AttachmentLength { dtype: DType, shape: Vec<usize>, expected: u128, found: usize },

    #[error("found record {found}; expected record {expected} (8 is values, 9 is row ids)")]
    RecordNumber { expected: u32, found: u32 },

    #[error("record {record} has {found} bytes; expected {expected} (8 is values, 9 is row ids)")]
    RecordLength { record: u32, expected: usize, found: u64 },

    #[error("bool number {position} is the byte {found}; expected 0 or 1")]
    NotABool { position: usize, found: u8 },

    #[error("found a tensor without row ids; expected selected rows")]
    NotRows,

    #[error("the variable has {found} bytes of values; the destination expects {expected}")]
    DestinationLength { expected: usize, found: usize },

    #[error(transparent)]
    Tensor(#[from] TensorError),
}
