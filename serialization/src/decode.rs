//! From a meta and a chunked attachment to an owned variable, in one pass.

use std::io::IoSlice;

use bytemuck::Pod;
use bytes::Buf;
use rowferry_tensor::{DType, LoDTensor, Number, SelectedRows, Tensor, Variable, bf16, f16};

use crate::attachment::{self, Record};
use crate::chunks::Cursor;
use crate::layout::Kind;
use crate::sendrecv::VariableMessage;
use crate::{DecodeError, Layout, unaligned};

/// How many chunks `decode` looks ahead through.
const VISIBLE_CHUNKS: usize = 64;

/// Reads a variable, copying its values and ids once, straight from the chunks of `attachment`.
///
/// The meta and the attachment's length are checked before the payload is allocated, so the
/// allocation never exceeds what arrived. So is all the rest, if [`Buf::chunks_vectored`] shows the
/// whole attachment in 64 chunks or fewer. Otherwise a bad bool, id or second header is found when
/// it is reached.
pub fn decode(meta: &VariableMessage, attachment: impl Buf) -> Result<Variable, DecodeError> {
    let layout = Layout::from_meta(meta)?;
    let mut chunks = [IoSlice::new(&[]); VISIBLE_CHUNKS];
    let count = attachment.chunks_vectored(&mut chunks);
    let visible = Cursor::new(&chunks[..count]);
    if visible.remaining() == attachment.remaining() {
        attachment::check(&layout, visible)?;
    }
    read_variable(layout, attachment)
}

pub(crate) fn read_variable(layout: Layout, mut source: impl Buf) -> Result<Variable, DecodeError> {
    attachment::check_total_length(&layout, source.remaining())?;
    Record::values(&layout).read_header(&mut source)?;
    let values = match layout.dtype() {
        DType::F32 => read_numbers::<f32>(&layout, &mut source),
        DType::F64 => read_numbers::<f64>(&layout, &mut source),
        DType::I32 => read_numbers::<i32>(&layout, &mut source),
        DType::I64 => read_numbers::<i64>(&layout, &mut source),
        DType::F16 => read_numbers::<f16>(&layout, &mut source),
        DType::BF16 => read_numbers::<bf16>(&layout, &mut source),
        DType::Bool => read_bools(&layout, &mut source),
        other => unreachable!("{other} has a type number but no reader"),
    }?;
    Ok(match layout.into_kind() {
        Kind::Dense => values.into(),
        Kind::LoD(lod) => LoDTensor::new(values, lod)?.into(),
        Kind::Rows { height } => {
            let count = values.shape()[0];
            Record::ids(count).read_header(&mut source)?;
            SelectedRows::new(read_vec(&mut source, count), values, height)?.into()
        }
    })
}

fn read_numbers<T: Number>(layout: &Layout, source: &mut impl Buf) -> Result<Tensor, DecodeError> {
    Ok(Tensor::from_vec(layout.shape(), read_vec::<T>(source, layout.value_count()))?)
}

fn read_bools(layout: &Layout, source: &mut impl Buf) -> Result<Tensor, DecodeError> {
    let bytes = read_vec::<u8>(source, layout.value_count());
    attachment::check_bools(bytes.as_slice())?;
    // Collecting between types of one size reuses the allocation.
    Ok(Tensor::from_vec(layout.shape(), bytes.into_iter().map(|byte| byte == 1).collect())?)
}

fn read_vec<T: Pod>(source: &mut impl Buf, count: usize) -> Vec<T> {
    let mut values = Vec::with_capacity(count);
    unaligned::append(source, count, &mut values);
    values
}
