//! One rank of a job.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rowferry::{Initializer, Place, ReduceOp, WhenFull, bf16, f16};
use std::path::PathBuf;

use crate::bucket::Bucket;
use crate::checkpoints::Checkpoints;
use crate::cuda::{self, CudaParts, CudaSum, OnGpu};
use crate::lookup::Lookup;
use crate::memory::Memory;
use crate::optimizer::Optimizer;
use crate::rank::{Rank, invalid, to_exception};
use crate::rounds::{Rounds, Update};
use crate::table::{Table, as_tuple};

/// Evaluates `$body` with `$T` as the type called `$dtype`.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T => $body; f32 f64 f16 bf16 i32 i64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($known:ident)*) => {
        match $dtype {
            $(stringify!($known) => {
                type $T = $known;
                $body
            })*
            other => Err(invalid(format!("a collective cannot carry {other}"))),
        }
    };
}

fn reduce_op(name: &str) -> PyResult<ReduceOp> {
    let op = ReduceOp::ALL.iter().find(|op| op.to_string() == name).copied();
    op.ok_or_else(|| invalid(format!("op is {name:?}; choose sum, mean, min, max or product")))
}

#[pyclass(frozen)]
pub(crate) struct Job {
    pub rank: Rank,
    /// Locked only without the GIL.
    pub rounds: Mutex<Rounds>,
}

#[pymethods]
impl Job {
    /// The rank, the size and the local rank.
    #[getter]
    fn identity(&self) -> (usize, usize, usize) {
        let job = self.rank.job();
        (job.rank(), job.size(), job.local_rank())
    }

    #[getter]
    fn threads(&self) -> usize {
        self.rank.job().threads()
    }

    #[getter]
    fn gpu(&self) -> Option<usize> {
        if let Place::Cuda(ordinal) = self.rank.job().place() { Some(ordinal) } else { None }
    }

    /// An address of this host that ranks on other hosts can reach.
    fn outward_address(&self, py: Python<'_>) -> PyResult<String> {
        self.rank.call(py, rowferry::Job::outward_address).map(|address| address.to_string())
    }

    fn plan(&self) -> String {
        self.rank.job().plan().to_string()
    }

    fn add_to_plan(&self, name: &str, description: &str) {
        self.rank.job().add_to_plan(name, description);
    }

    fn explain_in_plan(&self, name: &str, choice: &str) {
        self.rank.job().explain_in_plan(name, choice);
    }

    fn show_plan(&self) {
        self.rank.job().show_plan();
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.rank.finish(py)
    }

    fn abort(&self, py: Python<'_>, cause: &str) {
        py.detach(|| self.rank.abort(cause));
    }

    fn check_running(&self, py: Python<'_>) -> PyResult<()> {
        self.rank.call(py, rowferry::Job::check_running)
    }

    fn should_stop(&self, py: Python<'_>) -> PyResult<bool> {
        self.rank.call(py, rowferry::Job::should_stop)
    }

    fn barrier(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.rank.call(py, |job| job.named(name).barrier())
    }

    fn allreduce(
        &self,
        py: Python<'_>,
        name: &str,
        mut data: Memory,
        dtype: &str,
        op: &str,
    ) -> PyResult<()> {
        let op = reduce_op(op)?;
        with_type!(dtype, T => {
            let values = data.values_mut::<T>()?;
            self.rank.call(py, |job| job.named(name).allreduce(values, op))
        })
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        name: &str,
        mut data: Memory,
        dtype: &str,
        root: usize,
    ) -> PyResult<()> {
        with_type!(dtype, T => {
            let values = data.values_mut::<T>()?;
            self.rank.call(py, |job| job.named(name).broadcast(values, root))
        })
    }

    fn allgather<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        data: Memory,
        dtype: &str,
    ) -> PyResult<Vec<Bound<'py, PyByteArray>>> {
        with_type!(dtype, T => {
            let values = data.values::<T>()?;
            let parts = self.rank.call(py, |job| job.named(name).allgather(values))?;
            let bytes = |part: Vec<T>| PyByteArray::new(py, bytemuck::cast_slice(&part));
            Ok(parts.into_iter().map(bytes).collect())
        })
    }

    fn all_to_all(
        &self,
        py: Python<'_>,
        name: &str,
        data: Memory,
        dtype: &str,
        mut out: Memory,
    ) -> PyResult<()> {
        with_type!(dtype, T => {
            let values = data.values::<T>()?;
            let out = out.values_mut::<T>()?;
            self.rank.call(py, |job| {
                job.named(name).all_to_all(values).map(|all| out.copy_from_slice(&all))
            })
        })
    }

    fn allreduce_cuda(&self, py: Python<'_>, name: &str, data: OnGpu, op: &str) -> PyResult<()> {
        let mut data = data.tensor()?;
        let op = reduce_op(op)?;
        self.rank.call(py, |job| job.named(name).allreduce_cuda(&mut data, op))
    }

    fn broadcast_cuda(&self, py: Python<'_>, name: &str, data: OnGpu, root: usize) -> PyResult<()> {
        let mut data = data.tensor()?;
        self.rank.call(py, |job| job.named(name).broadcast_cuda(&mut data, root))
    }

    fn allgather_cuda(&self, py: Python<'_>, name: &str, data: OnGpu) -> PyResult<CudaParts> {
        let data = data.tensor()?;
        self.rank.call(py, |job| job.named(name).allgather_cuda(&data)).map(CudaParts)
    }

    fn all_to_all_cuda(&self, py: Python<'_>, data: OnGpu, out: OnGpu) -> PyResult<()> {
        let data = data.tensor()?;
        let mut out = out.tensor()?;
        self.rank.call(py, |job| out.copy_from(&job.all_to_all_cuda(&data)?))
    }

    fn start_sum_cuda(
        &self,
        py: Python<'_>,
        name: &str,
        gradients: Vec<OnGpu>,
        share: f32,
    ) -> PyResult<CudaSum> {
        let gradients = cuda::tensors(&gradients)?;
        let gradients: Vec<_> = gradients.iter().collect();
        let sum = self.rank.call(py, |job| job.named(name).start_sum_cuda(&gradients, share))?;
        Ok(CudaSum { rank: self.rank.clone(), sum: Some(sum) })
    }

    fn bucket(
        &self,
        py: Python<'_>,
        name: &str,
        length: usize,
        is_double: bool,
    ) -> PyResult<Bucket> {
        let allocate = if is_double { Bucket::new::<f64> } else { Bucket::new::<f32> };
        self.rank.call(py, |_| allocate(&self.rank, name, length))
    }

    #[pyo3(signature = (name, *, origin, width, height, initializer, seed, min_count, max_age, optimizer, spill))]
    #[allow(clippy::too_many_arguments)]
    fn table(
        &self,
        py: Python<'_>,
        name: &str,
        origin: &str,
        width: usize,
        height: Option<u64>,
        initializer: (String, f32, f32),
        seed: u64,
        min_count: u32,
        max_age: Option<u32>,
        optimizer: Option<&Optimizer>,
        spill: Option<(u64, PathBuf, String)>,
    ) -> PyResult<Table> {
        let initializer = match (initializer.0.as_str(), initializer.1, initializer.2) {
            ("normal", mean, std) => Initializer::normal(mean, std),
            ("uniform", low, high) => Initializer::uniform(low, high),
            ("constant", value, _) => Initializer::constant(value),
            (other, ..) => return Err(invalid(format!("there is no initializer {other:?}"))),
        };
        let table = self.rank.call(py, |job| {
            // `rf.load` comes after `rf.distribute`.
            let mut table = job.table(name, width).origin(origin).expects_load(true);
            table = table.initializer(initializer).seed(seed).min_count(min_count);
            if let Some(height) = height {
                table = table.height(height);
            }
            if let Some(steps) = max_age {
                table = table.max_age(steps);
            }
            if let Some(optimizer) = optimizer {
                table = table.optimizer(optimizer.0);
            }
            if let Some((bytes, dir, cap_name)) = &spill {
                table = table.max_memory(*bytes, WhenFull::Spill).spill_dir(dir).cap_name(cap_name);
            }
            table.build()
        })?;
        Ok(Table::new(&self.rank, table, height))
    }

    fn prefetch(&self, py: Python<'_>, table: &Table, ids: Memory) -> PyResult<()> {
        let values = ids.values()?;
        let pushed = py.detach(|| self.rounds.lock().prefetches.push(&table.table, values));
        pushed.or_else(|error| table.ids(&ids).and(Err(to_exception(error))))
    }

    fn forget_prefetches(&self, py: Python<'_>, table: &Table) {
        py.detach(|| self.rounds.lock().prefetches.forget(&table.table));
    }

    /// Each batch is a table, its ids and its padding.
    fn look_up(
        &self,
        py: Python<'_>,
        batches: Vec<(Py<Table>, Memory, Option<i128>)>,
    ) -> PyResult<Vec<Lookup>> {
        let mut ids = Vec::new();
        for (table, memory, _) in &batches {
            ids.push((&table.get().table, memory.values()?));
        }
        let found = self.rank.call(py, |job| {
            job.check_running()?;
            self.rounds.lock().prefetches.take(&ids)
        });
        if found.is_err() {
            // An id that is out of range must be an `IndexError`.
            batches.iter().try_for_each(|(table, ids, _)| table.get().ids(ids).map(drop))?;
        }
        let lookups = batches.into_iter().zip(found?).map(|((table, _, padding), rows)| {
            Lookup::new(table, rows.ids().clone(), Some(rows), padding)
        });
        Ok(lookups.collect())
    }

    fn send(&self, py: Python<'_>, optimizer: &str, updates: Vec<Update>) -> PyResult<()> {
        self.rank.call(py, |job| self.rounds.lock().send(job, optimizer, &updates))
    }

    fn hold(
        &self,
        py: Python<'_>,
        optimizer: &str,
        updates: Vec<Update>,
    ) -> PyResult<Vec<(f64, f64, f64)>> {
        let norms = self.rank.call(py, |job| self.rounds.lock().hold(job, optimizer, &updates))?;
        Ok(norms.into_iter().map(as_tuple).collect())
    }

    fn commit(&self, py: Python<'_>, optimizer: &str, scale: f32) -> PyResult<()> {
        let was_held = self.rank.call(py, |_| self.rounds.lock().commit(optimizer, scale))?;
        if was_held { Ok(()) } else { Err(invalid("no gradients are held")) }
    }

    #[getter]
    fn has_ended(&self) -> bool {
        self.rank.job().has_ended()
    }

    #[pyo3(signature = (path, *, resume, read_only))]
    fn checkpoints(
        &self,
        py: Python<'_>,
        path: std::path::PathBuf,
        resume: bool,
        read_only: bool,
    ) -> PyResult<Checkpoints> {
        let folder = self
            .rank
            .call(py, |job| job.checkpoints(path).resume(resume).read_only(read_only).open())?;
        Ok(Checkpoints { rank: self.rank.clone(), folder: Mutex::new(folder) })
    }
}
