//! Element types, as Rust types.

use std::fmt::Debug;

use bytemuck::{NoUninit, Pod, Zeroable};
use half::{bf16, f16};

use crate::DType;

/// A type that a tensor can hold: `f32`, `f64`, `i32`, `i64`, `bool`, [`f16`](struct@f16) or
/// [`bf16`]. The trait is sealed.
pub trait Element:
    Sealed + NoUninit + Zeroable + Copy + Default + Debug + PartialOrd + Send + Sync + 'static
{
    /// This type as a run-time value.
    const DTYPE: DType;
}

/// An [`Element`] for which every bit pattern is a value: all but `bool`. The trait is sealed.
pub trait Number: Element + Pod {}

/// A vector of any one element type. It is `pub` for the sake of `Sealed`, and is not exported.
#[derive(Clone, Debug, PartialEq)]
pub enum Storage {
    F32(Vec<f32>),
    F64(Vec<f64>),
    I32(Vec<i32>),
    I64(Vec<i64>),
    Bool(Vec<bool>),
    F16(Vec<f16>),
    BF16(Vec<bf16>),
}

/// Evaluates `$body` with `$values` bound to the typed vector in a `Storage`.
macro_rules! with_values {
    ($storage:expr, $values:ident => $body:expr) => {
        match $storage {
            $crate::element::Storage::F32($values) => $body,
            $crate::element::Storage::F64($values) => $body,
            $crate::element::Storage::I32($values) => $body,
            $crate::element::Storage::I64($values) => $body,
            $crate::element::Storage::Bool($values) => $body,
            $crate::element::Storage::F16($values) => $body,
            $crate::element::Storage::BF16($values) => $body,
        }
    };
}
pub(crate) use with_values;

pub trait Sealed: Sized {
    fn into_storage(values: Vec<Self>) -> Storage;
    fn from_storage(storage: Storage) -> Option<Vec<Self>>;
    fn in_storage(storage: &Storage) -> Option<&[Self]>;
}

macro_rules! elements {
    ($($element:ty => $variant:ident),*) => {
        $(
            impl Element for $element {
                const DTYPE: DType = DType::$variant;
            }

            impl Sealed for $element {
                fn into_storage(values: Vec<Self>) -> Storage {
                    Storage::$variant(values)
                }

                fn from_storage(storage: Storage) -> Option<Vec<Self>> {
                    if let Storage::$variant(values) = storage { Some(values) } else { None }
                }

                fn in_storage(storage: &Storage) -> Option<&[Self]> {
                    if let Storage::$variant(values) = storage { Some(values) } else { None }
                }
            }
        )*

        impl Storage {
            pub(crate) fn dtype(&self) -> DType {
                match self {
                    $(Self::$variant(_) => DType::$variant,)*
                }
            }
        }
    };
}
elements!(f32 => F32, f64 => F64, i32 => I32, i64 => I64, bool => Bool, f16 => F16, bf16 => BF16);

impl Number for f32 {}
impl Number for f64 {}
impl Number for i32 {}
impl Number for i64 {}
impl Number for f16 {}
impl Number for bf16 {}
