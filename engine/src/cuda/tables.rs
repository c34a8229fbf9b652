//! The rows of many tables to a GPU in one copy, and their gradients back in one.

use rowferry_kernels::cuda::{Allocation, CudaError, Distinct, Expansion, Pinned, RowTasks};
use rowferry_serialization::Shared;

use super::tensor::{CudaTensor, Gpu};
use crate::rows::{Layout, PreparedIds, RowGradient, RowPieces};
use crate::{DType, Error, Result};

/// Where a model has one table's rows, or their gradient, within a tensor of f32.
#[derive(Clone, Copy, Debug)]
pub struct CudaWindow<'a> {
    /// The whole.
    pub tensor: &'a CudaTensor,
    /// The values before the first row.
    pub start: usize,
    /// The values from the start of one row to that of the next.
    pub stride: usize,
    /// Which rows these are.
    pub layout: Layout<'a>,
}

impl<'a> CudaWindow<'a> {
    /// Checks it against `ids`, and has `gpu` wait for the tensor's stream.
    pub(super) fn expansion(self, gpu: Gpu, ids: &'a PreparedIds) -> Result<Expansion<'a>> {
        let Self { tensor, start, stride, layout } = self;
        let len = tensor.span.bytes() / size_of::<f32>();
        if tensor.dtype != DType::F32 || tensor.place() != gpu.place() || start > len {
            let name = ids.table.name();
            let why = format!("table {name:?}: {tensor:?} has no f32 from {start} on, on {gpu:?}");
            return Err(Error::invalid(why));
        }
        ids.count_in("tensor", len - start, layout, stride)?;
        if tensor.gpu() != gpu {
            gpu.follow(tensor.gpu())?;
        }
        Ok(Expansion {
            width: ids.table.width(),
            distinct: ids.distinct().len(),
            index: (!matches!(layout, Layout::Distinct)).then(|| ids.index()),
            bags: layout.bagging(),
            expanded: tensor.span.slice(size_of::<f32>() * start..tensor.span.bytes()),
            stride,
        })
    }
}

/// [`RowPieces::write`] for each table, with the same bits. It is queued on the first
/// tensor's stream, and the host does not wait.
pub fn write_cuda(tables: &[(&RowPieces, CudaWindow<'_>)]) -> Result<()> {
    let Some((_, first)) = tables.first() else { return Ok(()) };
    let gpu = first.tensor.gpu().check_runs_work()?;
    let mut work = Vec::new();
    for (rows, window) in tables {
        let pieces = rows.pieces.iter().map(|piece| &**piece).collect();
        work.push((Distinct::OnHost(pieces), window.expansion(gpu, &rows.ids)?));
    }
    RowTasks::expanding(gpu.0, &work).and_then(|tasks| tasks.run()).map_err(Error::from_cuda)
}

/// [`PreparedIds::merge`] for each table, with the same bits. It waits for the tensors' streams.
/// The gradients stay in the pinned memory in which they arrive, and are sent from there.
pub fn merge_cuda(tables: &[(&PreparedIds, CudaWindow<'_>)]) -> Result<Vec<RowGradient>> {
    let Some((_, first)) = tables.first() else { return Ok(Vec::new()) };
    let gpu = first.tensor.gpu().check_runs_work()?;
    let mut expansions = Vec::new();
    let mut ranges = Vec::new();
    let mut end = 0usize;
    for (ids, window) in tables {
        expansions.push(window.expansion(gpu, ids)?);
        // A thread moves four values at once only where they are aligned.
        let start = end.next_multiple_of(4);
        end = start + ids.distinct().len() * ids.table.width();
        ranges.push(start..end);
    }
    let receive = || -> Result<Pinned, CudaError> {
        let sums = Allocation::new(gpu.0, 4 * end)?;
        let spans = ranges.iter().map(|range| sums.span().slice(4 * range.start..4 * range.end));
        RowTasks::merging(gpu.0, &expansions.into_iter().zip(spans).collect::<Vec<_>>())?.run()?;
        Pinned::receive(sums.span())
    };
    let sums = Shared::from_owner(receive().map_err(Error::from_cuda)?);
    Ok(tables
        .iter()
        .zip(ranges)
        .map(|((ids, _), range)| ids.gradient_of(sums.slice(range)))
        .collect())
}
