//! Memory for dense gradients, which is summed in place in the background.

use pyo3::prelude::*;
use rowferry::{Buffer, Group, Number, Pending, ReduceOp, Result};

use crate::rank::Rank;

trait Summing: Send {
    fn start(&mut self, group: &Group);
    fn wait(&mut self) -> Result<()>;
}

struct Typed<T> {
    idle: Option<Buffer<T>>,
    running: Option<Pending<Buffer<T>>>,
}

impl<T: Number> Summing for Typed<T> {
    fn start(&mut self, group: &Group) {
        self.running = self.idle.take().map(|buffer| group.start_allreduce(buffer, ReduceOp::Sum));
    }

    fn wait(&mut self) -> Result<()> {
        self.running.take().map_or(Ok(()), |sum| sum.wait().map(|buffer| self.idle = Some(buffer)))
    }
}

#[pyclass(frozen)]
pub(crate) struct Bucket {
    rank: Rank,
    group: Group,
    /// Python may use the memory between a `wait` that succeeded and the next `start_sum`.
    #[pyo3(get)]
    address: usize,
    summing: parking_lot::Mutex<Box<dyn Summing>>,
}

impl Bucket {
    pub(crate) fn new<T: Number>(rank: &Rank, name: &str, length: usize) -> Result<Self> {
        let group = rank.job().named(name);
        let mut buffer = group.buffer::<T>(length)?;
        let address = buffer.as_mut_ptr() as usize;
        let summing: Box<dyn Summing> = Box::new(Typed { idle: Some(buffer), running: None });
        Ok(Self { rank: rank.clone(), group, address, summing: summing.into() })
    }
}

#[pymethods]
impl Bucket {
    fn start_sum(&self, py: Python<'_>) {
        py.detach(|| self.summing.lock().start(&self.group));
    }

    /// A sum that fails takes the memory with it, so every later wait fails too.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.rank.call(py, |job| {
            self.summing.lock().wait()?;
            rowferry::internal::bindings::check_alive(job)
        })
    }
}
