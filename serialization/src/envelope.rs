//! A meta and its attachment, as one protobuf message.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType};
use rowferry_tensor::{DType, Number, Tensor, TensorError, Variable};

use crate::attachment::{self, HEADER_BYTES, Record};
use crate::chunks::{Cursor, bytes_of, share};
use crate::decode::read_variable;
use crate::layout::Kind;
use crate::sendrecv::VariableMessage;
use crate::{DecodeError, Layout, Shared, unaligned};

const META_FIELD: u32 = 1;
const ATTACHMENT_FIELD: u32 = 2;
const LOD_FIELD: u32 = 6;
/// An empty level is two bytes on the wire and far more in memory.
const MOST_LOD_LEVELS: usize = 1024;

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
/// let (ids, values) = (bytes_of(vec![7u64]), bytes_of(vec![0.5f32, 2.0]));
/// let wire = Envelope::rows("w", DType::F32, 2, ids, values)?.encode_to_vec();
///
/// let mut gradient = Vec::<f32>::new();
/// Envelope::decode(wire.as_slice())?.append_values(&mut gradient)?;
/// assert_eq!(gradient, [0.5, 2.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Envelope {
    meta: VariableMessage,
    attachment: Vec<Bytes>,
    has_distinct_ids: bool,
}

impl Envelope {
    /// Takes over `variable`.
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
        let (values, ids) =
            (std::mem::take(&mut message.serialized), std::mem::take(&mut message.rows));
        Self::framed(&message.varname, &Layout::from_meta(&message)?, values, Some(ids))
    }

    /// The way back.
    pub fn to_inline(&self) -> Result<VariableMessage, DecodeError> {
        let (values, ids) =
            (self.value_bytes()?, self.layout()?.is_rows().then(|| self.ids()).transpose()?);
        let rows = ids.map(|ids| ids.bytes(0..ids.len())).unwrap_or_default();
        Ok(VariableMessage { serialized: values.bytes(0..values.len()), rows, ..self.meta.clone() })
    }

    fn framed(
        name: &str,
        layout: &Layout,
        values: Bytes,
        ids: Option<Bytes>,
    ) -> Result<Self, DecodeError> {
        Ok(Self {
            meta: layout.to_meta(name),
            attachment: attachment::frame(layout, values, ids)?,
            has_distinct_ids: false,
        })
    }

    /// Notes that no id repeats. The note is not encoded, so only this process can rely on it.
    pub fn with_distinct_ids(self) -> Self {
        Self { has_distinct_ids: true, ..self }
    }

    /// Whether it is known that no id repeats.
    pub fn has_distinct_ids(&self) -> bool {
        self.has_distinct_ids
    }

    /// The variable's name.
    pub fn name(&self) -> &str {
        &self.meta.varname
    }

    /// The meta, unchecked.
    pub fn meta(&self) -> &VariableMessage {
        &self.meta
    }

    /// The attachment, unchecked.
    pub fn attachment(&self) -> impl Buf + '_ {
        Cursor::new(&self.attachment)
    }

    /// Checks the meta and the attachment against each other, and allocates no payload.
    pub fn layout(&self) -> Result<Layout, DecodeError> {
        let layout = Layout::from_meta(&self.meta)?;
        attachment::check(&layout, self.attachment())?;
        Ok(layout)
    }

    /// Copies the variable out.
    pub fn to_variable(&self) -> Result<Variable, DecodeError> {
        read_variable(self.layout()?, self.attachment())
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
        let count = self.count_of::<T>()?;
        Ok(Shared::take(&self.attachment, self.attachment_from(HEADER_BYTES), count))
    }

    /// The values' bytes, whatever their type and alignment.
    pub fn value_bytes(&self) -> Result<Shared<u8>, DecodeError> {
        let count = self.layout()?.value_bytes();
        Ok(Shared::take(&self.attachment, self.attachment_from(HEADER_BYTES), count))
    }

    /// The ids of selected rows. They are copied only if they are not aligned.
    pub fn ids(&self) -> Result<Shared<u64>, DecodeError> {
        let layout = self.layout()?;
        let count = layout.id_count().ok_or(DecodeError::NotRows)?;
        let start = Record::values(&layout).span() + HEADER_BYTES;
        Ok(Shared::take(&self.attachment, self.attachment_from(start), count))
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

    fn attachment_from(&self, start: usize) -> impl Buf + '_ {
        let mut attachment = self.attachment();
        attachment.advance(start);
        attachment
    }
}

/// Not derived, because a derived `bytes` field would have to be joined into one buffer first.
impl prost::Message for Envelope {
    fn encode_raw(&self, out: &mut impl BufMut) {
        encoding::message::encode(META_FIELD, &self.meta, out);
        encoding::encode_key(ATTACHMENT_FIELD, WireType::LengthDelimited, out);
        encoding::encode_varint(self.attachment().remaining() as u64, out);
        self.attachment.iter().for_each(|chunk| out.put(chunk.clone()));
    }

    fn encoded_len(&self) -> usize {
        let attachment = self.attachment().remaining();
        encoding::message::encoded_len(META_FIELD, &self.meta)
            + encoding::key_len(ATTACHMENT_FIELD)
            + encoding::encoded_len_varint(attachment as u64)
            + attachment
    }

    fn merge_field(
        &mut self,
        field: u32,
        wire_type: WireType,
        source: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        match field {
            META_FIELD => {
                let mut meta = Bytes::new();
                encoding::bytes::merge(wire_type, &mut meta, source, context.clone())?;
                if self.meta.lod.len() + count_lod_levels(&meta, context)? <= MOST_LOD_LEVELS {
                    return self.meta.merge(meta);
                }
                // No layout has this, so every reader of the payload refuses it.
                self.meta.lod_level = -1;
                Ok(())
            }
            ATTACHMENT_FIELD => {
                encoding::check_wire_type(WireType::LengthDelimited, wire_type)?;
                let length = encoding::decode_varint(source)?;
                if length > source.remaining() as u64 {
                    // Only prost can make its error for a buffer that ends early.
                    return encoding::skip_field(
                        WireType::SixtyFourBit,
                        field,
                        &mut &[][..],
                        context,
                    );
                }
                let mut left = length as usize;
                self.attachment.clear();
                while left > 0 {
                    let chunk = source.copy_to_bytes(source.chunk().len().min(left));
                    left -= chunk.len();
                    self.attachment.push(chunk);
                }
                Ok(())
            }
            _ => encoding::skip_field(wire_type, field, source, context),
        }
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}

fn count_lod_levels(mut meta: &[u8], context: DecodeContext) -> Result<usize, prost::DecodeError> {
    let mut levels = 0;
    while !meta.is_empty() {
        let (field, wire_type) = encoding::decode_key(&mut meta)?;
        encoding::skip_field(wire_type, field, &mut meta, context.clone())?;
        levels += usize::from(field == LOD_FIELD);
    }
    Ok(levels)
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
