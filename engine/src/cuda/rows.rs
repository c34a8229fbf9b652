//! Fetched rows on a GPU, and their gradients' way back.

use rowferry_kernels::cuda::{Distinct, Pinned, RowTasks};

use super::tables::{CudaWindow, merge_cuda};
use super::tensor::{CudaTensor, Gpu};
use crate::rows::{Bags, Layout, Rows};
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
        let shape = [self.distinct_ids().len(), self.ids.table.width()];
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
        let ids = &self.rows.ids;
        let width = ids.table.width();
        let gpu = self.distinct.gpu();
        let out = gpu.allocate(DType::F32, &[ids.count(layout)?, width])?;
        let window = CudaWindow { tensor: &out, start: 0, stride: width, layout };
        let work = [(Distinct::OnGpu(self.distinct.span), window.expansion(gpu, ids)?)];
        RowTasks::expanding(gpu.0, &work)
            .and_then(|tasks| tasks.run())
            .map_err(Error::from_cuda)?;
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
        let table = &rows.ids.table;
        let (count, width) = (rows.ids.count(layout)?, table.width());
        if gradient.dtype != DType::F32 || gradient.span.bytes() != count * width * size_of::<f32>()
        {
            return Err(Error::invalid(format!(
                "table {:?}: the gradient is {gradient:?}, but must be {count} rows of {width} f32",
                table.name()
            )));
        }
        let window = CudaWindow { tensor: gradient, start: 0, stride: width, layout };
        match merge_cuda(&[(&rows.ids, window)]) {
            Err(error) if error.kind() == ErrorKind::System => {
                Err(table.state.monitor().fail(error))
            }
            merged => self.round.add(merged?.remove(0)),
        }
    }
}
