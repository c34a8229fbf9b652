//! The bytes on the wire, round trips through them, and what is refused.

use bytes::{Buf, Bytes};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use prost::Message;
use rowferry_serialization::sendrecv::VariableMessage;
use rowferry_serialization::sendrecv::variable_message::LodData;
use rowferry_serialization::{DecodeError, Envelope, bytes_of};
use rowferry_tensor::*;

/// What prost derives for the message that `Envelope` implements by hand.
#[derive(Clone, PartialEq, Message)]
struct Derived {
    #[prost(message, required, tag = "1")]
    meta: VariableMessage,
    #[prost(bytes = "vec", tag = "2")]
    attachment: Vec<u8>,
}

impl Derived {
    fn of(variable: impl Into<Variable>) -> Self {
        Self::decode(Envelope::new("v", variable.into()).encode_to_vec().as_slice()).unwrap()
    }

    fn envelope(&self) -> Envelope {
        Envelope::decode(self.encode_to_vec().as_slice()).unwrap()
    }

    /// The error that every way of reading gives.
    fn error(&self) -> DecodeError {
        let error = self.envelope().layout().unwrap_err();
        assert_eq!(self.envelope().to_variable().unwrap_err(), error);
        let in_single_bytes = Envelope::decode(InChunks(&self.encode_to_vec(), 1)).unwrap();
        assert_eq!(in_single_bytes.to_variable().unwrap_err(), error);
        error
    }
}

/// Shows its bytes a few at a time.
struct InChunks<'a>(&'a [u8], usize);

impl Buf for InChunks<'_> {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.0[..self.1.min(self.0.len())]
    }

    fn advance(&mut self, count: usize) {
        self.0 = &self.0[count..];
    }
}

fn two_rows() -> SelectedRows {
    let values = Tensor::from_vec(&[2, 1], vec![1.0f32, -2.0]).unwrap();
    SelectedRows::new(vec![258, 7], values, Some(300)).unwrap()
}

fn tensor(dtype: DType, shape: &[usize], first: i32) -> Tensor {
    let numbers = (first..).take(shape.iter().product());
    match dtype {
        DType::F32 => Tensor::from_vec(shape, numbers.map(|n| n as f32 / 3.0).collect()),
        DType::F64 => Tensor::from_vec(shape, numbers.map(|n| n as f64 / 3.0).collect()),
        DType::I32 => Tensor::from_vec(shape, numbers.collect()),
        DType::I64 => Tensor::from_vec(shape, numbers.map(|n| i64::from(n) << 30).collect()),
        DType::Bool => Tensor::from_vec(shape, numbers.map(|n| n % 3 == 0).collect()),
        DType::F16 => Tensor::from_vec(shape, numbers.map(|n| f16::from_f32(n as f32)).collect()),
        DType::BF16 => Tensor::from_vec(shape, numbers.map(|n| bf16::from_f32(n as f32)).collect()),
        _ => panic!("no test values for {dtype}"),
    }
    .unwrap()
}

fn variables() -> impl Strategy<Value = Variable> {
    let dtypes = prop::sample::select(DType::ALL);
    let shapes = prop::collection::vec(0..4usize, 0..4);
    (dtypes, shapes, -999..999, 0..4).prop_map(|(dtype, shape, first, kind)| {
        let values = tensor(dtype, &shape, first);
        let rows = shape.first().copied();
        let ids = |from: u64, rows| (0..rows as u64).map(|row| from - row % 2).collect();
        match (kind, rows) {
            (0, Some(rows)) => {
                LoDTensor::new(values, vec![vec![0, 2], vec![0, rows / 2, rows]]).unwrap().into()
            }
            (1, Some(rows)) => SelectedRows::new(ids(u64::MAX, rows), values, None).unwrap().into(),
            (2, Some(rows)) => SelectedRows::new(ids(8, rows), values, Some(9)).unwrap().into(),
            _ => values.into(),
        }
    })
}

#[test]
fn selected_rows_have_the_bytes_that_the_schema_specifies() {
    #[rustfmt::skip]
    let golden: &[u8] = &[
        0x0A, 14,                                  // meta
            0x0A, 1, b'w',                         //   varname
            0x10, 1,                               //   type: SELECTED_ROWS
            0x18, 5,                               //   data_type: FP32
            0x22, 2, 2, 1,                         //   dims: 2, 1
            0x38, 0xAC, 0x02,                      //   slr_height: 300
        0x12, 48,                                  // attachment
            8, 0, 0, 0,   8, 0, 0, 0, 0, 0, 0, 0,  //   record 8, of 8 bytes
            0, 0, 0x80, 0x3F,   0, 0, 0, 0xC0,     //     1.0, -2.0
            9, 0, 0, 0,  16, 0, 0, 0, 0, 0, 0, 0,  //   record 9, of 16 bytes
            2, 1, 0, 0, 0, 0, 0, 0,                //     258
            7, 0, 0, 0, 0, 0, 0, 0,                //     7
    ];
    assert_eq!(Envelope::new("w", two_rows().into()).encode_to_vec(), golden);
    assert_eq!(Envelope::decode(golden).unwrap().to_variable(), Ok(two_rows().into()));
}

#[test]
fn types_and_offsets_have_their_published_numbers() {
    use DType::*;
    for (dtype, number) in [(Bool, 0), (I32, 2), (I64, 3), (F16, 4), (F32, 5), (F64, 6), (BF16, 22)]
    {
        assert_eq!(Derived::of(tensor(dtype, &[1], 0)).meta.data_type, number);
    }
    let sequences = LoDTensor::new(tensor(I64, &[3], 0), vec![vec![0, 1, 3]]).unwrap();
    let golden = [0x0A, 1, b'v', 0x18, 3, 0x22, 1, 3, 0x28, 1, 0x32, 5, 0x0A, 3, 0, 1, 3];
    assert_eq!(Derived::of(sequences).meta.encode_to_vec(), golden);
}

#[test]
fn payloads_are_appended_or_copied_from_any_address() {
    let ids = bytes_of(vec![u64::MAX, 3]);
    let values = bytes_of(vec![1.0f32, 2.0, 3.0, 4.0]);
    // The name's length moves the payload through every alignment.
    for name in (0..8).map(|len| "w".repeat(len)) {
        let sent = Envelope::rows(&name, DType::F32, 2, ids.clone(), values.clone()).unwrap();
        let received = Envelope::decode(Bytes::from(sent.encode_to_vec())).unwrap();
        for envelope in [sent, received] {
            assert_eq!(envelope.name(), name);
            let layout = envelope.layout().unwrap();
            assert_eq!((layout.shape(), layout.is_rows()), (&[2, 2][..], true));
            let mut all_values = vec![9.0f32];
            let mut bytes = [0; 16];
            envelope.append_values(&mut all_values).unwrap();
            envelope.copy_values(&mut bytes).unwrap();
            assert_eq!(*envelope.ids().unwrap(), [u64::MAX, 3]);
            assert_eq!(*envelope.values::<f32>().unwrap(), all_values[1..]);
            assert_eq!(all_values, [9.0, 1.0, 2.0, 3.0, 4.0]);
            assert_eq!(bytes[..], values);
        }
    }
}

#[test]
fn the_wrong_destination_is_refused() {
    let envelope = Envelope::dense("v", DType::I32, &[2], bytes_of(vec![1, 2])).unwrap();
    let wrong_type = TensorError::WrongType { expected: DType::F32, found: DType::I32 };
    assert_eq!(envelope.append_values::<f32>(&mut vec![]), Err(wrong_type.into()));
    assert_eq!(envelope.ids().map(drop), Err(DecodeError::NotRows));
    let wrong_length = DecodeError::DestinationLength { expected: 4, found: 8 };
    assert_eq!(envelope.copy_values(&mut [0; 4]), Err(wrong_length));
}

#[test]
fn constructors_check_lengths() {
    let zeros = |len| Bytes::from(vec![0; len]);
    let wrong =
        |record, expected, found| Err(DecodeError::RecordLength { record, expected, found });
    assert_eq!(Envelope::dense("v", DType::F16, &[3], zeros(5)), wrong(8, 6, 5));
    assert_eq!(Envelope::rows("v", DType::F32, 3, zeros(16), zeros(12)), wrong(8, 24, 12));
    assert_eq!(Envelope::rows("v", DType::F32, 3, zeros(15), zeros(24)), wrong(9, 8, 15));
}

#[test]
fn each_fault_is_named() {
    type Damage = fn(&mut Derived);
    let faults: [(Damage, &str); 17] = [
        (|m| m.meta.r#type = 2, "variable type 2 is not supported"),
        (|m| m.meta.data_type = 1, "data type 1 is not supported"),
        (|m| m.meta.data_type = 99, "data type 99 is not supported"),
        (|m| m.meta.dims = vec![2, -1], "`dims` holds -1"),
        (|m| m.meta.dims = vec![1 << 32, 1 << 32], "[4294967296, 4294967296] of f32 overflows"),
        (|m| m.meta.dims = vec![1 << 60, 0], "overflows"),
        (|m| m.meta.dims = vec![], "a scalar was given"),
        (|m| m.meta.slr_height = -3, "`slr_height` holds -3"),
        (|m| m.meta.slr_height = 258, "row id 258 is outside a table of height 258"),
        (|m| m.meta.lod_level = 1, "`lod_level` is 1, but `lod` has 0 levels"),
        (
            |m| (m.meta.lod_level, m.meta.lod) = (1, vec![LodData::default()]),
            "1 LoD levels; expected none",
        ),
        (|m| m.meta.serialized = vec![0; 8].into(), "the meta holds 8 bytes of payload"),
        (|m| m.attachment.truncate(47), "has 47 bytes, but f32 of shape [2, 1] needs 48"),
        (|m| m.attachment.push(0), "has 49 bytes, but f32 of shape [2, 1] needs 48"),
        (|m| m.attachment[0] = 9, "found record 9; expected record 8"),
        (|m| m.attachment[20] = 10, "found record 10; expected record 9"),
        (|m| m.attachment[4] = 200, "record 8 has 200 bytes; expected 8"),
    ];
    for (damage, expected) in faults {
        let mut message = Derived::of(two_rows());
        damage(&mut message);
        let found = message.error().to_string();
        assert!(found.contains(expected), "found {found:?}, expected {expected:?}");
    }

    let mut bools = Derived::of(tensor(DType::Bool, &[3], 0));
    bools.attachment[14] = 2;
    assert_eq!(bools.error(), DecodeError::NotABool { position: 2, found: 2 });
    (bools.meta.lod_level, bools.meta.lod) = (1, vec![LodData { lod_data: vec![0, 4] }]);
    assert_eq!(bools.error(), TensorError::LodEnd { level: 0, expected: 3, found: 4 }.into());
}

#[test]
fn fields_from_a_newer_peer_are_skipped() {
    let envelope = Envelope::new("w", two_rows().into());
    let wire = [envelope.encode_to_vec(), vec![0x18, 1]].concat();
    assert_eq!(Envelope::decode(wire.as_slice()).unwrap(), envelope);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_variable_survives_any_chunking(variable in variables(), chunk in 1..20usize) {
        let sent = Envelope::new("v", variable.clone());
        let wire = sent.encode_to_vec();
        prop_assert_eq!(sent.encoded_len(), wire.len());
        prop_assert_eq!(&Envelope::decode(InChunks(&wire, chunk)).unwrap(), &sent);
        prop_assert_eq!(&sent.to_variable().unwrap(), &variable);

        let derived = Derived::decode(wire.as_slice()).unwrap();
        prop_assert_eq!(&derived.encode_to_vec(), &wire);
        for chunk in [1, chunk] {
            let received = Envelope::decode(InChunks(&wire, chunk)).unwrap();
            prop_assert_eq!(&received.to_variable().unwrap(), &variable);
        }
    }

    #[test]
    fn damaged_bytes_never_panic_and_all_readers_agree(
        variable in variables(),
        dims in prop::option::weighted(0.3, prop::collection::vec((any::<i64>(), 0..64), 0..4)),
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        cut in prop::option::weighted(0.1, any::<prop::sample::Index>()),
    ) {
        let mut message = Derived::of(variable);
        if let Some(dims) = dims {
            message.meta.dims = dims.into_iter().map(|(bits, shift)| bits >> shift).collect();
        }
        let mut wire = message.encode_to_vec();
        for (at, byte) in edits {
            *at.get_mut(&mut wire) = byte;
        }
        wire.truncate(cut.map_or(wire.len(), |cut| cut.index(wire.len())));
        if let Ok(envelope) = Envelope::decode(wire.as_slice()) {
            let in_chunks = Envelope::decode(InChunks(&wire, 3)).unwrap();
            let valid = envelope.layout().is_ok();
            prop_assert_eq!(envelope.to_variable().is_ok(), valid);
            prop_assert_eq!(in_chunks.to_variable().is_ok(), valid);
            prop_assert!(envelope.append_values::<f32>(&mut vec![]).is_err() || valid);
            prop_assert!(envelope.ids().is_err() || valid);
        }
    }
}

#[test]
fn a_packed_rope_comes_back_with_its_long_pieces_aligned() {
    use bytes::{Buf, BufMut, Bytes};
    use rowferry_serialization::{Rope, RopeWriter};

    let pieces = [3, 20_001, 0, 70_000, 5].map(|len| Bytes::from_iter((0..len).map(|at| at as u8)));
    let mut writer = RopeWriter::default();
    for piece in &pieces {
        writer.put(piece.clone());
    }
    let mut packed = writer.finish().pack();
    let mut words = vec![0u64; packed.remaining() / 8];
    packed.copy_to_slice(bytemuck::cast_slice_mut(&mut words));
    let packed = rowferry_serialization::bytes_of(words);
    assert_eq!(Rope::packed_len(&packed), Some(packed.len()));
    assert_eq!(Rope::packed_len(&packed[..7]), None);
    let mut rope = Rope::unpack(packed);
    for piece in pieces.iter().filter(|piece| !piece.is_empty()) {
        let found = rope.split_to(piece.len());
        assert!(found.chunk() == piece && found.chunk().as_ptr().cast::<u64>().is_aligned());
    }
    assert!(!rope.has_remaining());
}
