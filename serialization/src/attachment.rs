//! The attachment's records: `u32 number | u64 length | bytes`, values first and then row ids.

use bytes::{Buf, Bytes};
use rowferry_tensor::{DType, TensorError};

use crate::{DecodeError, Layout};

pub(crate) const HEADER_BYTES: usize = size_of::<u32>() + size_of::<u64>();

/// One record that a layout calls for.
#[derive(Clone, Copy)]
struct Record {
    /// The field of `VariableMessage` that the record stands in for.
    number: u32,
    length: usize,
}

impl Record {
    fn values(layout: &Layout) -> Self {
        Self { number: 8, length: layout.value_bytes() }
    }

    fn ids(count: usize) -> Self {
        Self { number: 9, length: count * size_of::<u64>() }
    }

    /// Bytes in the record, header included.
    fn span(self) -> usize {
        HEADER_BYTES + self.length
    }

    /// The header and `body`, as two chunks.
    fn frame(self, body: Bytes) -> Result<[Bytes; 2], DecodeError> {
        let length = body.len() as u64;
        self.check_length(length)?;
        Ok([[&self.number.to_le_bytes()[..], &length.to_le_bytes()].concat().into(), body])
    }

    /// Consumes this record's header. Call [`check_total_length`] first.
    fn read_header(self, attachment: &mut impl Buf) -> Result<(), DecodeError> {
        let found = attachment.get_u32_le();
        if found != self.number {
            return Err(DecodeError::RecordNumber { expected: self.number, found });
        }
        self.check_length(attachment.get_u64_le())
    }

    fn check_length(self, found: u64) -> Result<(), DecodeError> {
        if found != self.length as u64 {
            let Self { number: record, length: expected } = self;
            return Err(DecodeError::RecordLength { record, expected, found });
        }
        Ok(())
    }
}

/// Where the row ids start, if there are any. The values start at [`HEADER_BYTES`].
pub(crate) fn ids_start(layout: &Layout) -> usize {
    Record::values(layout).span() + HEADER_BYTES
}

/// Once this passes, no read runs short, and no size in `layout` exceeds what really arrived.
fn check_total_length(layout: &Layout, found: usize) -> Result<(), DecodeError> {
    let ids = layout.id_count().map_or(0, |count| Record::ids(count).span());
    let expected = Record::values(layout).span() as u128 + ids as u128;
    if found as u128 != expected {
        let dtype = layout.dtype();
        let shape = layout.shape().to_vec();
        return Err(DecodeError::AttachmentLength { dtype, shape, expected, found });
    }
    Ok(())
}

/// Checks a whole attachment without storing any of it. Only bools and bounded ids are scanned.
pub(crate) fn check(layout: &Layout, mut attachment: impl Buf) -> Result<(), DecodeError> {
    check_total_length(layout, attachment.remaining())?;
    Record::values(layout).read_header(&mut attachment)?;
    if layout.dtype() == DType::Bool {
        check_bools((&mut attachment).take(layout.value_bytes()))?;
    } else {
        attachment.advance(layout.value_bytes());
    }
    let Some(count) = layout.id_count() else { return Ok(()) };
    Record::ids(count).read_header(&mut attachment)?;
    if let Some(height) = layout.height()
        && let Some(id) = (0..count).map(|_| attachment.get_u64_le()).find(|&id| id >= height)
    {
        return Err(TensorError::IdOutOfRange { id, height }.into());
    }
    Ok(())
}

fn check_bools(mut bools: impl Buf) -> Result<(), DecodeError> {
    let mut checked = 0;
    while bools.has_remaining() {
        let chunk = bools.chunk();
        if let Some(at) = chunk.iter().position(|&byte| byte > 1) {
            return Err(DecodeError::NotABool { position: checked + at, found: chunk[at] });
        }
        checked += chunk.len();
        bools.advance(chunk.len());
    }
    Ok(())
}

/// Checks that `values` and `ids` have the lengths that `layout` calls for, and adds the headers.
pub(crate) fn frame(
    layout: &Layout,
    values: Bytes,
    ids: Option<Bytes>,
) -> Result<Vec<Bytes>, DecodeError> {
    let Some((count, ids)) = layout.id_count().zip(ids) else {
        return Ok(Record::values(layout).frame(values)?.into());
    };
    // The ids gave the row count, so a fault in them is the one to report.
    let ids = Record::ids(count).frame(ids)?;
    Ok([Record::values(layout).frame(values)?, ids].into_iter().flatten().collect())
}
