//! Collectives of any size, from MPI calls of bounded size.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use rowferry_kernels::{Part, Reduction, reduce};
use rowferry_tensor::DType;

use super::binding::{Binding, Group};
use crate::schedule::clip;
use crate::{Result, chunks};

/// The most bytes in one MPI call. Counts are 32-bit, and MPIs allocate scratch of the full size.
const CALL_BYTES: usize = 4 << 20;

pub(super) fn sum(
    binding: &mut dyn Binding,
    group: Group,
    dtype: DType,
    data: &mut [u8],
) -> Result<()> {
    data.chunks_mut(CALL_BYTES).try_for_each(|chunk| binding.sum(group, dtype, chunk))
}

pub(super) fn broadcast(binding: &mut dyn Binding, root: usize, data: &mut [u8]) -> Result<()> {
    data.chunks_mut(CALL_BYTES).try_for_each(|chunk| binding.broadcast(root, chunk))
}

/// The ranges in which `len` bytes for or from each of `ranks` fit into one call.
fn call_ranges(len: usize, ranks: usize) -> impl Iterator<Item = Range<usize>> {
    chunks(len, (CALL_BYTES / ranks).next_multiple_of(8).max(8))
}

pub(super) fn allgather(
    binding: &mut dyn Binding,
    data: &[u8],
    outputs: &mut [&mut [u8]],
) -> Result<()> {
    let longest = outputs.iter().map(|output| output.len()).max().unwrap_or(0);
    for range in call_ranges(longest, outputs.len()) {
        let mut padded = data[clip(&range, data.len())].to_vec();
        padded.resize(range.len(), 0);
        let mut gathered = vec![0; range.len() * outputs.len()];
        binding.allgather(Group::All, &padded, &mut gathered)?;
        for (output, received) in outputs.iter_mut().zip(gathered.chunks(range.len())) {
            let part = clip(&range, output.len());
            output[part.clone()].copy_from_slice(&received[..part.len()]);
        }
    }
    Ok(())
}

pub(super) fn all_to_all(
    binding: &mut dyn Binding,
    ranks: usize,
    data: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let part_len = data.len() / ranks;
    for range in call_ranges(part_len, ranks) {
        let outgoing =
            data.chunks(part_len).map(|part| &part[range.clone()]).collect::<Vec<_>>().concat();
        let mut incoming = vec![0; outgoing.len()];
        binding.all_to_all(Group::All, &outgoing, &mut incoming)?;
        for (part, received) in output.chunks_mut(part_len).zip(incoming.chunks(range.len())) {
            part[range.clone()].copy_from_slice(received);
        }
    }
    Ok(())
}

/// Reduces with rowferry's own kernel, for what MPI cannot do: 16-bit floats that accumulate in
/// f32, and a minimum or maximum that keeps NaN.
pub(super) fn reduce_by_exchange(
    binding: &mut dyn Binding,
    group: Group,
    ranks: usize,
    dtype: DType,
    reduction: Reduction<'_>,
    data: &mut [u8],
) -> Result<()> {
    for chunk in data.chunks_mut(CALL_BYTES) {
        // Words keep every element aligned.
        let slice_words = chunk.len().div_ceil(size_of::<u64>() * ranks);
        let mut padded = vec![0u64; slice_words * ranks];
        let mut slices = vec![0u64; slice_words * ranks];
        cast_slice_mut(&mut padded)[..chunk.len()].copy_from_slice(chunk);
        binding.all_to_all(group, cast_slice(&padded), cast_slice_mut(&mut slices))?;

        let mut folded = vec![0u64; slice_words];
        let inputs = slices.chunks(slice_words).map(|slice| Part::Read(cast_slice(slice)));
        let mut parts: Vec<Part<'_>> =
            inputs.chain([Part::Write(cast_slice_mut(&mut folded))]).collect();
        reduce(dtype, reduction, &mut parts);

        binding.allgather(group, cast_slice(&folded), cast_slice_mut(&mut padded))?;
        chunk.copy_from_slice(&cast_slice(&padded)[..chunk.len()]);
    }
    Ok(())
}
