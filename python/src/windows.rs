//! Moves the rows of several look-ups into one tensor, and their gradients out of one.

use pyo3::prelude::*;
use rowferry::CudaTensor;
use rowferry::framework::{CudaWindow, merge_cuda, write_cuda};

use crate::cuda::OnGpu;
use crate::lookup::Lookup;
use crate::memory::Memory;
use crate::rank::{invalid, to_exception};

/// A look-up, the values before its first row, and those from one row's start to the next's.
type Window<L> = (L, usize, usize);
/// With the factor of its gradient.
type Scaled<'py> = (Window<PyRef<'py, Lookup>>, f32);

fn beyond() -> PyErr {
    invalid("a look-up's rows start beyond their tensor")
}

fn on_gpu<'a>(
    tensor: &'a CudaTensor,
    (lookup, start, stride): Window<&'a Lookup>,
) -> CudaWindow<'a> {
    CudaWindow { tensor, start, stride, layout: lookup.layout() }
}

#[pyfunction]
pub(crate) fn read_rows(
    py: Python<'_>,
    windows: Vec<Window<PyRefMut<'_, Lookup>>>,
    mut out: Memory,
) -> PyResult<()> {
    let out = out.values_mut::<f32>()?;
    for (mut lookup, start, stride) in windows {
        let rows = lookup.take_rows()?;
        let layout = lookup.layout();
        let out = out.get_mut(start..).ok_or_else(beyond)?;
        py.detach(|| rows.write(layout, out, stride)).map_err(to_exception)?;
    }
    Ok(())
}

#[pyfunction]
pub(crate) fn read_rows_cuda(
    py: Python<'_>,
    mut windows: Vec<Window<PyRefMut<'_, Lookup>>>,
    out: OnGpu,
) -> PyResult<()> {
    let out = out.tensor()?;
    let rows = windows.iter_mut().map(|(lookup, ..)| lookup.take_rows());
    let rows = rows.collect::<PyResult<Vec<_>>>()?;
    let windows =
        windows.iter().map(|(lookup, start, stride)| on_gpu(&out, (lookup, *start, *stride)));
    let tables: Vec<_> = rows.iter().zip(windows).collect();
    py.detach(|| write_cuda(&tables)).map_err(to_exception)
}

#[pyfunction]
pub(crate) fn add_gradients(
    py: Python<'_>,
    windows: Vec<Scaled<'_>>,
    gradient: Memory,
) -> PyResult<()> {
    let gradient = gradient.values::<f32>()?;
    for ((lookup, start, stride), factor) in windows {
        let lookup = &*lookup;
        let gradient = gradient.get(start..).ok_or_else(beyond)?;
        lookup.table.get().rank.call(py, |_| {
            lookup.accumulate(lookup.ids.merge(lookup.layout(), gradient, stride)?, factor)
        })?;
    }
    Ok(())
}

/// All of `gradients` are on one GPU, which this waits for once.
#[pyfunction]
pub(crate) fn add_gradients_cuda(
    py: Python<'_>,
    gradients: Vec<(Vec<Scaled<'_>>, OnGpu)>,
) -> PyResult<()> {
    let tensors = gradients.iter().map(|(_, tensor)| tensor.tensor());
    let tensors = tensors.collect::<PyResult<Vec<_>>>()?;
    let mut tables = Vec::new();
    let mut owners = Vec::new();
    for ((windows, _), tensor) in gradients.iter().zip(&tensors) {
        for ((lookup, start, stride), factor) in windows {
            tables.push((&lookup.ids, on_gpu(tensor, (lookup, *start, *stride))));
            owners.push((&**lookup, *factor));
        }
    }
    let Some((first, _)) = owners.first() else { return Ok(()) };
    first.table.get().rank.call(py, |_| {
        let mut merged = owners.iter().zip(merge_cuda(&tables)?);
        merged.try_for_each(|((lookup, factor), gradient)| lookup.accumulate(gradient, *factor))
    })
}
