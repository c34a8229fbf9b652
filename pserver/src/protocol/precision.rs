//! Rows are f32 in a table and in a model, and may be 16 bits in between.

use bytes::Bytes;
use rowferry_kernels::{narrow, widen};
use rowferry_serialization::{DecodeError, Envelope, Shared, bytes_of};
use rowferry_tensor::DType;

use crate::proto::Precision;

impl Precision {
    /// The type of the values on the wire.
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
            Self::Bf16 => DType::BF16,
        }
    }

    pub(crate) fn encode(self, values: Shared<f32>) -> Bytes {
        if self == Self::F32 {
            return values.bytes(0..values.len());
        }
        let mut halves = vec![0u16; values.len()];
        narrow(self.dtype(), &values, bytemuck::cast_slice_mut(&mut halves));
        bytes_of(halves)
    }
}

/// The values of an f32, f16 or bf16 variable.
pub(crate) fn floats(variable: &Envelope) -> Result<Shared<f32>, DecodeError> {
    let layout = variable.layout()?;
    if !matches!(layout.dtype(), DType::F16 | DType::BF16) {
        return variable.values();
    }
    let mut halves = vec![0u16; layout.value_count()];
    let mut values = vec![0.0; layout.value_count()];
    variable.copy_values(bytemuck::cast_slice_mut(&mut halves))?;
    widen(layout.dtype(), bytemuck::cast_slice(&halves), &mut values);
    Ok(values.into())
}
