//! The error of every call to a GPU.

/// Why a GPU or one of its libraries cannot do something.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct CudaError(pub String);

pub(super) type Result<T> = std::result::Result<T, CudaError>;
