//! Dense tensors.

use ndarray::ArrayViewD;

use crate::element::{Storage, with_values};
use crate::{DType, Element, TensorError};

/// Where a tensor's values live.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// Host memory.
    #[default]
    Cpu,
    /// The GPU with this number, as `CUDA_VISIBLE_DEVICES` counts them.
    Cuda(usize),
}

/// A shape and the values that fill it, in row-major order. The empty shape is a scalar.
///
/// ```
/// # use rowferry_tensor::{DType, Tensor};
/// let tensor = Tensor::from_vec(&[2, 3], vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
/// assert_eq!(tensor.dtype(), DType::F32);
/// assert_eq!(tensor.view::<f32>()?[[1, 0]], 4.0);
/// # Ok::<(), rowferry_tensor::TensorError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    shape: Vec<usize>,
    storage: Storage,
}

impl Tensor {
    /// Takes over `values`, without a copy. Fails unless they fill `shape` exactly.
    pub fn from_vec<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self, TensorError> {
        let expected = element_count(T::DTYPE, shape)?;
        let shape = shape.to_vec();
        if values.len() != expected {
            return Err(TensorError::ValueCount { shape, expected, found: values.len() });
        }
        Ok(Self { shape, storage: T::into_storage(values) })
    }

    /// Gives the values back, without a copy. Fails unless they are of type `T`.
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>, TensorError> {
        let wrong_type = self.wrong_type::<T>();
        T::from_storage(self.storage).ok_or(wrong_type)
    }

    /// The values in row-major order. Fails unless they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T], TensorError> {
        T::in_storage(&self.storage).ok_or_else(|| self.wrong_type::<T>())
    }

    /// The values as an `ndarray` view. Fails unless they are of type `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>, TensorError> {
        let view = ArrayViewD::from_shape(self.shape(), self.as_slice()?);
        Ok(view.expect("the shape was checked on construction"))
    }

    /// The values as they lie in memory.
    pub fn as_bytes(&self) -> &[u8] {
        with_values!(&self.storage, values => bytemuck::cast_slice(values))
    }

    /// The length of each dimension, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    /// Where the values live.
    pub fn place(&self) -> Place {
        Place::Cpu
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.storage
    }

    pub(crate) fn row_count(&self) -> Result<usize, TensorError> {
        self.shape.first().copied().ok_or(TensorError::Scalar)
    }

    fn wrong_type<T: Element>(&self) -> TensorError {
        TensorError::WrongType { expected: T::DTYPE, found: self.dtype() }
    }
}

/// The number of elements in `shape`, provided that their size in bytes fits an `isize`.
///
/// A dimension of 0 does not excuse the others, so the product of any part of a shape that passes
/// is safe to compute too.
pub fn element_count(dtype: DType, shape: &[usize]) -> Result<usize, TensorError> {
    shape
        .iter()
        .try_fold(dtype.size(), |bytes, &length| bytes.checked_mul(length.max(1)))
        .filter(|&bytes| isize::try_from(bytes).is_ok())
        .map(|_| shape.iter().product())
        .ok_or_else(|| TensorError::ShapeOverflow { dtype, shape: shape.to_vec() })
}
