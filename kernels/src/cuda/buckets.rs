//! Dense values on a GPU: packed into a bucket and out again, and folded over ranks.

use rowferry_tensor::{DType, ReduceOp};

use super::error::{CudaError, Result};
use super::memory::{Allocation, Span};
use super::program::Kernel;

/// A value's number in the enum of `kernels.cu` that `known` lists.
fn code<T: PartialEq + std::fmt::Display>(known: &[T], value: T) -> Result<u64> {
    let code = known.iter().position(|known| *known == value).map(|code| code as u64);
    code.ok_or_else(|| CudaError(format!("the GPU's kernels do not take {value}")))
}

fn type_code(dtype: DType) -> Result<u64> {
    code(&[DType::F32, DType::F64, DType::I32, DType::I64, DType::F16, DType::BF16], dtype)
}

fn padded_len(&(span, dtype): &(Span, DType)) -> usize {
    (span.bytes() / dtype.size()).next_multiple_of(4)
}

/// The f32 values of a bucket for these tensors. Each is padded, so that the next is aligned.
pub fn bucket_len(tensors: &[(Span, DType)]) -> usize {
    tensors.iter().map(padded_len).sum()
}

fn launch(kernel: Kernel, tensors: &[(Span, DType)], bucket: Span, scale: f32) -> Result<()> {
    assert!(bucket.bytes() == 4 * bucket_len(tensors) && bucket.address().is_multiple_of(16));
    let mut start = 0;
    for tensors in tensors.chunks(u16::MAX.into()) {
        let mut entries = Vec::new();
        for tensor @ &(span, dtype) in tensors {
            let is_float = matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
            assert!(is_float, "a bucket takes no {dtype}");
            let count = (span.bytes() / dtype.size()) as u64;
            entries.push([span.address(), type_code(dtype)?, start, count]);
            start += padded_len(tensor) as u64;
        }
        let list = Allocation::of(bucket.stream(), &entries)?;
        let items = tensors.iter().map(padded_len).max().unwrap_or(0) / 4;
        let arguments = &mut [list.span().address(), bucket.address(), scale.to_bits().into()];
        // SAFETY: the list describes spans, and places within the bucket.
        unsafe { bucket.stream().launch(kernel, items, tensors.len() as u16, arguments)? };
    }
    Ok(())
}

/// Queues `bucket = scale × tensors`, from f32, f16 or bf16. A scale of 0 gives zeros, even for NaN.
pub fn pack(tensors: &[(Span, DType)], scale: f32, bucket: Span) -> Result<()> {
    launch(Kernel::Pack, tensors, bucket, scale)
}

/// Queues the way back, rounding to each tensor's type.
pub fn unpack(bucket: Span, tensors: &[(Span, DType)]) -> Result<()> {
    launch(Kernel::Unpack, tensors, bucket, 1.0)
}

/// Queues `op` over the parts of `parts`, each as long as `out`, in their order. A mean divides by
/// `ranks`. With one part, `parts` may be `out` itself.
pub fn fold(parts: Span, dtype: DType, op: ReduceOp, ranks: usize, out: Span) -> Result<()> {
    use ReduceOp::{Max, Mean, Min, Product, Sum};
    let count = out.bytes() / dtype.size();
    let op = code(&[Sum, Mean, Min, Max, Product], op)?;
    let part_count = parts.bytes().checked_div(out.bytes()).unwrap_or(1);
    let is_whole = part_count > 0 && parts.bytes() == part_count * out.bytes();
    assert!(is_whole, "`parts` is not whole parts");
    let arguments = &mut [
        parts.address(),
        part_count as u64,
        count as u64,
        type_code(dtype)?,
        op,
        ranks as u64,
        out.address(),
    ];
    // SAFETY: the spans have these lengths.
    unsafe { out.stream().launch(Kernel::Fold, count, 1, arguments) }
}
