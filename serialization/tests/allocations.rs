//! Counts allocated bytes, to show that payloads are copied once and bad ones never.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bytes::{Buf, Bytes};
use prost::Message;
use rowferry_serialization::Envelope;
use rowferry_serialization::sendrecv::VariableMessage;
use rowferry_tensor::{SelectedRows, Tensor, Variable};

const ROWS: usize = 100_000;

/// Room for names, shapes and headers.
const SMALL: usize = 1024;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: all the work is `System`'s, and the counter neither allocates nor unwinds.
#[allow(unsafe_code)]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().saturating_add(layout.size()));
        // SAFETY: the caller's promises are passed on unchanged.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[track_caller]
fn allocating<R>(payload: usize, work: impl FnOnce() -> R) -> R {
    ALLOCATED.set(0);
    let result = work();
    let found = ALLOCATED.get();
    assert!((payload..payload + SMALL).contains(&found), "allocated {found}, expected {payload}");
    result
}

/// An envelope whose parts can be changed.
#[derive(Message)]
struct Parts {
    #[prost(message, required, tag = "1")]
    meta: VariableMessage,
    #[prost(bytes = "vec", tag = "2")]
    attachment: Vec<u8>,
}

fn bool_rows() -> Variable {
    let values = Tensor::from_vec(&[ROWS, 2], vec![true; ROWS * 2]).unwrap();
    SelectedRows::new(vec![3; ROWS], values, Some(4)).unwrap().into()
}

#[test]
fn a_payload_is_allocated_only_at_its_destination() {
    let variable = bool_rows();
    let sent = allocating(0, || Envelope::new("v", variable).clone());
    let mut wire = Vec::with_capacity(sent.encoded_len());
    allocating(0, || sent.encode(&mut wire)).unwrap();

    let wire = Bytes::from(wire);
    // The ids come last, and are whole words.
    let is_aligned = wire.as_ptr_range().end.addr().is_multiple_of(8);
    let received = allocating(0, || Envelope::decode(wire)).unwrap();
    allocating(0, || received.layout()).unwrap();
    allocating(if is_aligned { 0 } else { ROWS * 8 }, || received.ids()).unwrap();
    allocating(ROWS * 10, || received.to_variable()).unwrap();
}

#[test]
fn a_bad_variable_is_refused_before_its_payload_is_allocated() {
    type Damage = fn(&mut VariableMessage, &mut Vec<u8>);
    const LAST_BOOL: usize = 12 + ROWS * 2 - 1;
    let faults: [Damage; 10] = [
        |meta, _| meta.data_type = 99,
        |meta, _| meta.dims[1] = -2,
        |meta, _| meta.dims[1] = 1 << 30,
        |meta, _| meta.dims[1] = i64::MAX,
        |meta, _| meta.lod_level = 1,
        |meta, _| meta.slr_height = 3,
        |_, attachment| _ = attachment.pop(),
        |_, attachment| attachment.push(0),
        |_, attachment| attachment[LAST_BOOL] = 2,
        |_, attachment| attachment[LAST_BOOL + 1] = 10,
    ];
    let good = Envelope::new("v", bool_rows()).encode_to_vec();
    for damage in faults {
        let mut parts = Parts::decode(good.as_slice()).unwrap();
        damage(&mut parts.meta, &mut parts.attachment);

        let wire = parts.encode_to_vec();
        let (front, back) = wire.split_at(ROWS);
        let envelope = Envelope::decode(front.chain(back)).unwrap();
        allocating(0, || envelope.to_variable()).unwrap_err();
        allocating(0, || envelope.ids()).unwrap_err();
    }
}

#[test]
fn a_meta_with_countless_empty_levels_is_refused_without_being_unpacked() {
    let mut wire = Vec::new();
    prost::encoding::bytes::encode(1, &[0x32, 0].repeat(ROWS), &mut wire);
    let wire = Bytes::from(wire);
    allocating(0, || Envelope::decode(wire).unwrap().layout()).unwrap_err();
}
