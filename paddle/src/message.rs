//! Variables with their payload inside the message, as Paddle's gRPC transport has them.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType};
use rowferry_serialization::sendrecv::VariableMessage;
use rowferry_serialization::sendrecv::variable_message::Type;
use rowferry_serialization::{DecodeError, Envelope, bytes_of};
use rowferry_tensor::{DType, Variable};

pub(crate) const SERVICE: &str = "sendrecv.SendRecvService";
/// Protobuf's own limit. Paddle sends each variable whole.
pub(crate) const MESSAGE_BYTES: usize = i32::MAX as usize;
const VALUES_FIELD: u32 = 8;

/// The variable in a message.
pub fn variable_of(message: VariableMessage) -> Result<Variable, DecodeError> {
    Envelope::from_inline(message)?.to_variable()
}

pub(crate) fn message_of(name: &str, variable: Variable) -> Result<VariableMessage, String> {
    if variable.values().dtype() == DType::BF16 {
        return Err("Paddle has no bf16; convert it to f32".to_owned());
    }
    Envelope::new(name, variable).to_inline().map_err(|why| why.to_string())
}

pub(crate) fn floats(shape: &[usize], values: Vec<f32>) -> VariableMessage {
    VariableMessage {
        data_type: Type::Fp32.into(),
        dims: shape.iter().map(|&size| size as i64).collect(),
        serialized: bytes_of(values),
        ..VariableMessage::default()
    }
}

/// A message for a Paddle peer, which makes a tensor only when it meets the field of the values.
/// prost leaves an empty field out.
#[derive(Debug, Default)]
pub(crate) struct ForPaddle(pub VariableMessage);

impl ForPaddle {
    fn is_empty_tensor(&self) -> bool {
        !self.0.dims.is_empty() && self.0.serialized.is_empty()
    }
}

impl prost::Message for ForPaddle {
    fn encode_raw(&self, out: &mut impl BufMut) {
        self.0.encode_raw(out);
        if self.is_empty_tensor() {
            encoding::bytes::encode(VALUES_FIELD, &Bytes::new(), out);
        }
    }

    fn encoded_len(&self) -> usize {
        let empty_field = encoding::bytes::encoded_len(VALUES_FIELD, &Bytes::new());
        self.0.encoded_len() + if self.is_empty_tensor() { empty_field } else { 0 }
    }

    fn merge_field(
        &mut self,
        field: u32,
        wire_type: WireType,
        source: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), prost::DecodeError> {
        self.0.merge_field(field, wire_type, source, context)
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}
