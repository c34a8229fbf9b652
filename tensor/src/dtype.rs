//! Element types, as run-time values.

use std::fmt;

/// The type of a tensor's elements. It displays as the Rust type's name, such as `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 double precision.
    F64,
    /// Signed 32-bit integer.
    I32,
    /// Signed 64-bit integer.
    I64,
    /// One byte that is 0 or 1.
    Bool,
    /// IEEE 754 half precision: 11 significant bits, up to 65,504.
    F16,
    /// Brain float: 8 significant bits, with the range of `f32`.
    BF16,
}

impl DType {
    /// Every element type.
    pub const ALL: &'static [Self] =
        &[Self::F32, Self::F64, Self::I32, Self::I64, Self::Bool, Self::F16, Self::BF16];

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F64 | Self::F16 | Self::BF16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::Bool => "bool",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
        })
    }
}
