//! An envelope: made from a variable or its parts, and read in place or copied out.

use std::fmt;

use bytemuck::Pod;
use bytes::{Buf, Bytes};
use rowferry_tensor::{
    DType, LoDTensor, Number, SelectedRows, Tensor, TensorError, Variable, bf16, f16,
};

use crate::attachment::{self, HEADER_BYTES};
use crate::chunks::{Cursor, bytes_of, share};
use crate::layout::Kind;
use crate::sendrecv::VariableMessage;
use crate::{DecodeError, Layout, Shared, unaligned};

/// A named variable in transit. On the wire it is this protobuf message:
///
/// ```text
/// message Envelope { sendrecv.VariableMessage meta = 1; bytes attachment = 2; }
/// ```
///
/// Building or cloning one copies no payload, and one decoded from [`Bytes`] keeps a slice of them.
/// What arrives is unchecked, so every method that reads the payload checks it first.
///
/// ```
/// # use prost::Message;
/// # use rowferry_serialization::{Envelope, bytes_of};
/// # use rowferry_tensor::DType;
/// let ids = bytes_of(vec![7u64]);
/// let values = bytes_of(vec![0.5f32, 2.0]);
/// let wire = Envelope::rows("w", DType::F32, 2, ids, values)?.encode_to_vec();
///
/// let mut gradient = Vec::<f32>::new();
/// Envelope::decode(wire.as_slice())?.append_values(&mut gradient)?;
/// assert_eq!(gradient, [0.5, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Envelope {
    pub(crate) meta: VariableMessage,
    pub(crate) attachment: Vec<Bytes>,
    has_distinct_ids: bool,
}

impl Envelope {
    pub fn new(name: &str, variable: Variable) -> Self {
        let layout = Layout::of(&variable);
        let (values, ids) = match variable {
            Variable::Dense(values) => (values, None),
            Variable::LoD(sequences) => (sequences.into_parts().0, None),
            Variable::Rows(rows) => {
                let (ids, values, _) = rows.into_parts();
                (values, Some(bytes_of(ids)))
            }
        };
        Self::framed(name, &layout, share(values, Tensor::as_bytes), ids)
            .expect("a variable fills its own layout")
    }

    /// A dense tensor. Fails unless `values` fills `shape` exactly.
    pub fn dense(
        name: &str,
        dtype: DType,
        shape: &[usize],
        values: Bytes,
    ) -> Result<Self, DecodeError> {
        Self::framed(name, &Layout::new(dtype, shape.to_vec(), Kind::Dense)?, values, None)
    }

    /// Rows of an unbounded table. Fails unless `ids` is whole `u64`s and `values` has a row of
    /// `width` elements for each.
    pub fn rows(
        name: &str,
        dtype: DType,
        width: usize,
        ids: Bytes,
        values: Bytes,
    ) -> Result<Self, DecodeError> {
        let shape = vec![ids.len() / size_of::<u64>(), width];
        let layout = Layout::new(dtype, shape, Kind::Rows { height: None })?;
        Self::framed(name, &layout, values, Some(ids))
    }

    /// From a message that has its payload in fields 8 and 9. Fails unless their lengths fit it.
    pub fn from_inline(mut message: VariableMessage) -> Result<Self, DecodeError> {
        let values = std::mem::take(&mut message.serialized);
        let ids = std::mem::take(&mut message.rows);
        Self::framed(&message.varname, &Layout::from_meta(&message)?, values, Some(ids))
    }

    /// A message that has the payload in fields 8 and 9.
    pub fn to_inline(&self) -> Result<VariableMessage, DecodeError> {
        let values = self.value_bytes()?;
        let mut rows = Bytes::new();
        if self.layout()?.is_rows() {
            let ids = self.ids()?;
            rows = ids.bytes(0..ids.len());
        }
        Ok(VariableMessage { serialized: values.bytes(0..values.len()), rows, ..self.meta.clone() })
    }

    fn framed(
        name: &str,
        layout: &Layout,
        values: Bytes,
        ids: Option<Bytes>,
    ) -> Result<Self, DecodeError> {
        let attachment = attachment::frame(layout, values, ids)?;
        Ok(Self { meta: layout.to_meta(name), attachment, has_distinct_ids: false })
    }

    /// Notes that no id repeats. The note is not encoded, so only this process can rely on it.
    pub fn with_distinct_ids(self) -> Self {
        Self { has_distinct_ids: true, ..self }
    }

    /// Whether it is known that no id repeats.
    pub fn has_distinct_ids(&self) -> bool {
        self.has_distinct_ids
    }

    pub fn name(&self) -> &str {
        &self.meta.varname
    }

    /// Checks the meta and the attachment against each other, and allocates no payload.
    pub fn layout(&self) -> Result<Layout, DecodeError> {
        let layout = Layout::from_meta(&self.meta)?;
        attachment::check(&layout, self.attachment())?;
        Ok(layout)
    }

    fn count_of<T: Number>(&self) -> Result<usize, DecodeError> {
        let layout = self.layout()?;
        if layout.dtype() != T::DTYPE {
            return Err(TensorError::WrongType { expected: T::DTYPE, found: layout.dtype() }.into());
        }
        Ok(layout.value_count())
    }

    /// Copies the values, which must be of type `T`, to the end of `out`. An error leaves it as is.
    pub fn append_values<T: Number>(&self, out: &mut Vec<T>) -> Result<(), DecodeError> {
        let count = self.count_of::<T>()?;
        unaligned::append(&mut self.attachment_from(HEADER_BYTES), count, out);
        Ok(())
    }

    /// The values, which must be of type `T`. They are copied only if they are not aligned.
    pub fn values<T: Number>(&self) -> Result<Shared<T>, DecodeError> {
        Ok(self.values_at(HEADER_BYTES, self.count_of::<T>()?))
    }

    /// The values' bytes, whatever their type and alignment.
    pub fn value_bytes(&self) -> Result<Shared<u8>, DecodeError> {
        Ok(self.values_at(HEADER_BYTES, self.layout()?.value_bytes()))
    }

    /// The ids of selected rows. They are copied only if they are not aligned.
    pub fn ids(&self) -> Result<Shared<u64>, DecodeError> {
        let layout = self.layout()?;
        let count = layout.id_count().ok_or(DecodeError::NotRows)?;
        Ok(self.values_at(attachment::ids_start(&layout), count))
    }

    /// Copies the values' bytes over `out`, which they must fill exactly. An error leaves it as is.
    pub fn copy_values(&self, out: &mut [u8]) -> Result<(), DecodeError> {
        let found = self.layout()?.value_bytes();
        if found != out.len() {
            return Err(DecodeError::DestinationLength { expected: out.len(), found });
        }
        self.attachment_from(HEADER_BYTES).copy_to_slice(out);
        Ok(())
    }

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
        Ok(match layout.kind {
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

    /// The attachment, unchecked.
    pub(crate) fn attachment(&self) -> impl Buf + '_ {
        Cursor::new(&self.attachment)
    }

    fn attachment_from(&self, start: usize) -> impl Buf + '_ {
        let mut attachment = self.attachment();
        attachment.advance(start);
        attachment
    }

    fn values_at<T: Pod + Send>(&self, start: usize, count: usize) -> Shared<T> {
        Shared::take(&self.attachment, self.attachment_from(start), count)
    }
}

/// Compares contents, however they are split into chunks.
impl PartialEq for Envelope {
    fn eq(&self, other: &Self) -> bool {
        self.meta == other.meta
            && self.attachment.iter().flatten().eq(other.attachment.iter().flatten())
    }
}

/// Leaves the payload out: it can be megabytes.
impl fmt::Debug for Envelope {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Envelope")
            .field("meta", &self.meta)
            .field("attachment_bytes", &self.attachment().remaining())
            .finish()
    }
}
