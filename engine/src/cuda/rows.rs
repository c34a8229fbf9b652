//! Fetched rows on a GPU, and their gradients' way back.

use rowferry_kernels::Bagging;
use rowferry_kernels::cuda::{Allocation, CudaError, Index, Pinned, Sums};

use super::{CudaTensor, Gpu};
use crate::{Bags, DType, Error, Result, Rows, Step};

/// The rows of one batch of ids on a GPU, each distinct one once.
#[derive(Debug)]
pub struct CudaRows {
    rows: Rows,
    distinct: CudaTensor,
}

impl Rows {
    /// Copies the distinct rows to all of `gpus` at the same time. On each, they are there for the
    /// work that is queued next. The host does not wait.
    pub fn to_gpus(&self, gpus: &[Gpu]) -> Result<Vec<CudaRows>> {
        let shape = [self.distinct_ids().len(), self.table.width()];
        let allocate = |gpu: &Gpu| {
            Ok(CudaRows { rows: self.clone(), distinct: gpu.allocate(DType::F32, &shape)? })
        };
        let copies: Vec<CudaRows> = gpus.iter().map(allocate).collect::<Result<_>>()?;
        if let Some(first) = gpus.first() {
            let targets: Vec<_> = copies.iter().map(|copy| copy.distinct.span).collect();
            let staged = Pinned::copy_of(first.0, self.distinct_values());
            staged.and_then(|staged| staged.send(&targets)).map_err(Error::from_cuda)?;
        }
        Ok(copies)
    }
}

fn bagging<'a>(bags: &Bags<'a>) -> Bagging<'a> {
    Bagging { offsets: bags.offsets, weights: bags.weights, pooling: bags.pooling }
}

impl CudaRows {
    /// [`Rows::distinct_values`], with a row for each distinct id.
    pub fn distinct_values(&self) -> &CudaTensor {
        &self.distinct
    }

    fn make(
        &self,
        rows: usize,
        fill: impl FnOnce(usize, &Allocation) -> Result<(), CudaError>,
    ) -> Result<CudaTensor> {
        let width = self.rows.table.width();
        let out = Allocation::new(self.distinct.span.stream(), rows * width * size_of::<f32>());
        let out = out.and_then(|out| fill(width, &out).map(|()| out)).map_err(Error::from_cuda)?;
        Ok(CudaTensor::owning(out, DType::F32, vec![rows, width]))
    }

    /// [`Rows::expand`], with the same bits.
    pub fn expand(&self) -> Result<CudaTensor> {
        let distinct = self.distinct.span;
        self.make(self.rows.len(), |width, out| {
            Index::new(distinct.stream(), self.rows.index())?.gather(distinct, width, out.span())
        })
    }

    /// [`Rows::pool`], with the same bits.
    pub fn pool(&self, bags: &Bags<'_>) -> Result<CudaTensor> {
        self.rows.check_are_for(bags)?;
        let distinct = self.distinct.span;
        self.make(bags.count(), |width, out| {
            Sums::pooling(distinct.stream(), self.rows.index(), bagging(bags))?.run(
                distinct,
                width,
                out.span(),
            )
        })
    }
}

/// These merge the gradients of repeated ids on the GPU, with the same bits as on the CPU. They wait
/// for the gradient's stream.
impl Step<'_> {
    /// [`rows`](Self::rows), from a GPU.
    pub fn rows_cuda(&mut self, rows: &Rows, gradient: &CudaTensor) -> Result<()> {
        self.merge_on_gpu(rows, None, gradient)
    }

    /// [`pooled_rows`](Self::pooled_rows), from a GPU.
    pub fn pooled_rows_cuda(
        &mut self,
        rows: &Rows,
        bags: &Bags<'_>,
        gradient: &CudaTensor,
    ) -> Result<()> {
        rows.check_are_for(bags)?;
        self.merge_on_gpu(rows, Some(bags), gradient)
    }

    fn merge_on_gpu(
        &mut self,
        rows: &Rows,
        bags: Option<&Bags<'_>>,
        gradient: &CudaTensor,
    ) -> Result<()> {
        let (count, width) = (bags.map_or(rows.len(), Bags::count), rows.table.width());
        if gradient.dtype != DType::F32 || gradient.span.bytes() != count * width * size_of::<f32>()
        {
            return Err(Error::invalid(format!(
                "table {:?}: the gradient is {gradient:?}, but must be {count} rows of {width} f32",
                rows.table.name()
            )));
        }
        let (span, mut merged) = (gradient.span, Ok(()));
        self.distinct_rows(rows, |out| {
            let sums = Sums::merging(
                span.stream(),
                rows.index(),
                rows.distinct_ids().len(),
                bags.map(bagging),
            );
            merged = sums.and_then(|sums| sums.run_to_host(span, width, out));
        })?;
        merged.map_err(|error| rows.table.core.fail(Error::from_cuda(error)))
    }
}
