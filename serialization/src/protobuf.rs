//! An envelope as a protobuf message.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType};

use crate::envelope::Envelope;

const META_FIELD: u32 = 1;
const ATTACHMENT_FIELD: u32 = 2;
const LOD_FIELD: u32 = 6;
/// An empty level is two bytes on the wire and far more in memory.
const MOST_LOD_LEVELS: usize = 1024;

/// Not derived, because a derived `bytes` field would have to be joined into one buffer first.
impl prost::Message for Envelope {
    fn encode_raw(&self, out: &mut impl BufMut) {
        encoding::message::encode(META_FIELD, &self.meta, out);
        encoding::encode_key(ATTACHMENT_FIELD, WireType::LengthDelimited, out);
        encoding::encode_varint(self.attachment().remaining() as u64, out);
        for chunk in &self.attachment {
            out.put(chunk.clone());
        }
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
