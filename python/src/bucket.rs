//! Memory for dense gradients, which is summed in place in the background.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use rowferry::{Buffer, Group, Number, Pending, ReduceOp, Result};

use crate::rank::Rank;

trait Summing: Send {
    fn start(&mut self, group: &Group);
    fn wait(&mut self) -> Result<()>;
}

type Slot<T> = Arc<Mutex<Option<Buffer<T>>>>;

/// A buffer that a sum has borrowed. A sum that fails drops its data, but tensors still point into
/// the buffer, so it must return to its slot.
struct BorrowedBuffer<T> {
    buffer: Option<Buffer<T>>,
    slot: Slot<T>,
}

impl<T: Number> Deref for BorrowedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.buffer.as_deref().unwrap_or_default()
    }
}

impl<T: Number> DerefMut for BorrowedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.buffer.as_deref_mut().unwrap_or_default()
    }
}

impl<T> Drop for BorrowedBuffer<T> {
    fn drop(&mut self) {
        *self.slot.lock() = self.buffer.take();
    }
}

struct Typed<T> {
    slot: Slot<T>,
    running: Option<Pending<BorrowedBuffer<T>>>,
}

impl<T: Number> Summing for Typed<T> {
    fn start(&mut self, group: &Group) {
        let buffer = self.slot.lock().take();
        if buffer.is_some() {
            let borrowed = BorrowedBuffer { buffer, slot: self.slot.clone() };
            self.running = Some(group.start_allreduce(borrowed, ReduceOp::Sum));
        }
    }

    fn wait(&mut self) -> Result<()> {
        if let Some(sum) = self.running.take() {
            sum.wait()?;
        }
        Ok(())
    }
}

#[pyclass(frozen)]
pub(crate) struct Bucket {
    rank: Rank,
    group: Group,
    /// Valid while the bucket lives. Python leaves the memory alone from `start_sum` to `wait`.
    #[pyo3(get)]
    address: usize,
    summing: Mutex<Box<dyn Summing>>,
}

impl Bucket {
    pub(crate) fn new<T: Number>(rank: &Rank, name: &str, length: usize) -> Result<Self> {
        let group = rank.job().named(name);
        let mut buffer = group.buffer::<T>(length)?;
        let address = buffer.as_mut_ptr() as usize;
        let slot = Arc::new(Mutex::new(Some(buffer)));
        let summing: Box<dyn Summing> = Box::new(Typed { slot, running: None });
        Ok(Self { rank: rank.clone(), group, address, summing: summing.into() })
    }
}

#[pymethods]
impl Bucket {
    fn start_sum(&self, py: Python<'_>) {
        py.detach(|| self.summing.lock().start(&self.group));
    }

    /// A sum that fails ends the job, so every later wait fails too.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        self.rank.call(py, |job| {
            self.summing.lock().wait()?;
            job.check_running()
        })
    }
}
