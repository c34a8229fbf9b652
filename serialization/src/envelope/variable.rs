//! From an envelope to an owned variable.

use bytemuck::Pod;
use rowferry_tensor::{DType, LoDTensor, Number, SelectedRows, Tensor, Variable, bf16, f16};

use super::parts::Envelope;
use crate::attachment::{self, HEADER_BYTES};
use crate::layout::Kind;
use crate::{DecodeError, Layout, unaligned};

impl Envelope {
    /// Copies the variable out, once, straight from the chunks that it arrived in. Nothing is
    /// allocated for one that is refused.
    pub fn to_variable(&self) -> Result<Variable, DecodeError> {
        let layout = self.layout()?;
        let values = match layout.dtype() {
            DType::F32 => self.numbers::<f32>(&layout),
            DType::F64 => self.numbers::<f64>(&layout),
            DType::I32 => self.numbers::<i32>(&layout),
            DType::I64 => self.numbers::<i64>(&layout),
            DType::F16 => self.numbers::<f16>(&layout),
            DType::BF16 => self.numbers::<bf16>(&layout),
            DType::Bool => self.bools(&layout),
            other => unreachable!("{other} has a type number but no reader"),
        }?;
        let ids_start = attachment::ids_start(&layout);
        Ok(match layout.into_kind() {
            Kind::Dense => values.into(),
            Kind::LoD(lod) => LoDTensor::new(values, lod)?.into(),
            Kind::Rows { height } => {
                let ids = self.copy_at(ids_start, values.shape()[0]);
                SelectedRows::new(ids, values, height)?.into()
            }
        })
    }

    fn numbers<T: Number>(&self, layout: &Layout) -> Result<Tensor, DecodeError> {
        Ok(Tensor::from_vec(layout.shape(), self.copy_at::<T>(HEADER_BYTES, layout.value_count()))?)
    }

    fn bools(&self, layout: &Layout) -> Result<Tensor, DecodeError> {
        let bytes = self.copy_at::<u8>(HEADER_BYTES, layout.value_count());
        // Collecting between types of one size reuses the allocation.
        Ok(Tensor::from_vec(layout.shape(), bytes.into_iter().map(|byte| byte == 1).collect())?)
    }

    fn copy_at<T: Pod>(&self, start: usize, count: usize) -> Vec<T> {
        let mut values = Vec::with_capacity(count);
        unaligned::append(&mut self.attachment_from(start), count, &mut values);
        values
    }
}
