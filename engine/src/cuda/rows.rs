//! Fetched rows on a GPU, and their gradients' way back.

use rowferry_kernels::cuda::{Allocation, CudaError, Index, Pinned, Span, Sums};

use super::tensor::{CudaTensor, Gpu};
use crate::rows::{Bags, Layout, RowGradient, Rows};
use crate::step::Step;
use crate::{DType, Error, ErrorKind, Result};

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

    /// [`write`](Self::write), with the same bits. Only the distinct rows go to the GPU.
    pub fn write_cuda(&self, layout: Layout<'_>, out: &mut CudaTensor) -> Result<()> {
        self.check_tensor("output", out, layout)?;
        let written = match layout {
            Layout::Distinct => out.span.upload(self.distinct_values()),
            _ => Allocation::of(out.span.stream(), self.distinct_values())
                .and_then(|distinct| self.expand_on_gpu(distinct.span(), layout, out.span)),
        };
        written.map_err(Error::from_cuda)
    }

    fn expand_on_gpu(&self, distinct: Span, layout: Layout, out: Span) -> Result<(), CudaError> {
        let width = self.table.width();
        match layout.bagging() {
            None => Index::new(out.stream(), self.index())?.gather(distinct, width, out),
            Some(bags) => {
                Sums::pooling(out.stream(), self.index(), bags)?.run(distinct, width, out)
            }
        }
    }

    /// [`merge`](Self::merge), with the same bits. It waits for the gradient's stream, and only the
    /// merged rows leave the GPU.
    pub fn merge_cuda(&self, layout: Layout<'_>, gradient: &CudaTensor) -> Result<RowGradient> {
        self.check_tensor("gradient", gradient, layout)?;
        if let Layout::Distinct = layout {
            return Ok(self.gradient_of(gradient.to_vec()?));
        }
        let span = gradient.span;
        let mut merged = self.zero_gradient();
        Sums::merging(span.stream(), self.index(), self.distinct_ids().len(), layout.bagging())
            .and_then(|sums| sums.run_to_host(span, self.table.width(), &mut merged.values))
            .map_err(Error::from_cuda)?;
        Ok(merged)
    }

    fn check_tensor(&self, what: &str, tensor: &CudaTensor, layout: Layout<'_>) -> Result<()> {
        let count = self.count(layout)?;
        let width = self.table.width();
        if tensor.dtype == DType::F32 && tensor.span.bytes() == count * width * size_of::<f32>() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "table {:?}: the {what} is {tensor:?}, but must be {count} rows of {width} f32",
            self.table.name()
        )))
    }
}

impl CudaRows {
    /// [`Rows::distinct_values`], with a row for each distinct id.
    pub fn distinct_values(&self) -> &CudaTensor {
        &self.distinct
    }

    /// [`Rows::expand`], with the same bits.
    pub fn expand(&self) -> Result<CudaTensor> {
        self.in_layout(Layout::Each)
    }

    /// [`Rows::pool`], with the same bits.
    pub fn pool(&self, bags: &Bags<'_>) -> Result<CudaTensor> {
        self.in_layout(self.rows.layout_of(bags)?)
    }

    fn in_layout(&self, layout: Layout<'_>) -> Result<CudaTensor> {
        let shape = [self.rows.count(layout)?, self.rows.table.width()];
        let out = self.distinct.gpu().allocate(DType::F32, &shape)?;
        self.rows.expand_on_gpu(self.distinct.span, layout, out.span).map_err(Error::from_cuda)?;
        Ok(out)
    }
}

/// These merge the gradients of repeated ids on the GPU, with the same bits as on the CPU. They wait
/// for the gradient's stream.
impl Step<'_> {
    /// [`rows`](Self::rows), from a GPU.
    pub fn rows_cuda(&mut self, rows: &Rows, gradient: &CudaTensor) -> Result<()> {
        self.add_from_gpu(rows, Layout::Each, gradient)
    }

    /// [`pooled_rows`](Self::pooled_rows), from a GPU.
    pub fn pooled_rows_cuda(
        &mut self,
        rows: &Rows,
        bags: &Bags<'_>,
        gradient: &CudaTensor,
    ) -> Result<()> {
        self.add_from_gpu(rows, rows.layout_of(bags)?, gradient)
    }

    fn add_from_gpu(&mut self, rows: &Rows, layout: Layout, gradient: &CudaTensor) -> Result<()> {
        match rows.merge_cuda(layout, gradient) {
            Err(error) if error.kind() == ErrorKind::System => {
                Err(rows.table.state.monitor().fail(error))
            }
            merged => self.round.add(merged?),
        }
    }
}
