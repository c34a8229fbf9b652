//! One rank of a job.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rowferry::internal::bindings;
use rowferry::{Initializer, Place};

use crate::bucket::Bucket;
use crate::checkpoints::Checkpoints;
use crate::collectives::{Call, reduce_op};
use crate::cuda::{self, CudaSum, OnGpu};
use crate::lookup::Lookup;
use crate::memory::Memory;
use crate::optimizer::Optimizer;
use crate::rank::{Rank, invalid};
use crate::table::Table;
use crate::wishes::Wishes;

#[pyclass(frozen)]
pub(crate) struct Job {
    rank: Rank,
    /// Locked only without the GIL.
    wishes: Mutex<Wishes>,
}

impl Job {
    pub(crate) fn new(rank: Rank) -> Self {
        Self { rank, wishes: Mutex::default() }
    }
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
        self.rank.call(py, bindings::outward_address).map(|address| address.to_string())
    }

    fn plan(&self) -> String {
        self.rank.job().plan().to_string()
    }

    fn add_to_plan(&self, name: &str, description: &str) {
        bindings::add_to_plan(self.rank.job(), name, description);
    }

    fn show_plan(&self) {
        bindings::show_plan(self.rank.job());
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.rank.finish(py)
    }

    fn abort(&self, py: Python<'_>, cause: &str) {
        py.detach(|| self.rank.abort(cause));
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
        data: Memory,
        dtype: &str,
        op: &str,
    ) -> PyResult<()> {
        Call { py, rank: &self.rank, name, data, dtype }.allreduce(op)
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        name: &str,
        data: Memory,
        dtype: &str,
        root: usize,
    ) -> PyResult<()> {
        Call { py, rank: &self.rank, name, data, dtype }.broadcast(root)
    }

    fn allgather<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        data: Memory,
        dtype: &str,
    ) -> PyResult<Vec<Bound<'py, PyByteArray>>> {
        Call { py, rank: &self.rank, name, data, dtype }.allgather()
    }

    fn all_to_all(
        &self,
        py: Python<'_>,
        name: &str,
        data: Memory,
        dtype: &str,
        out: Memory,
    ) -> PyResult<()> {
        Call { py, rank: &self.rank, name, data, dtype }.all_to_all(out)
    }

    fn allreduce_cuda(&self, py: Python<'_>, name: &str, data: OnGpu, op: &str) -> PyResult<()> {
        let (mut data, op) = (data.tensor()?, reduce_op(op)?);
        self.rank.call(py, |job| job.named(name).allreduce_cuda(&mut data, op))
    }

    fn broadcast_cuda(&self, py: Python<'_>, name: &str, data: OnGpu, root: usize) -> PyResult<()> {
        let mut data = data.tensor()?;
        self.rank.call(py, |job| job.named(name).broadcast_cuda(&mut data, root))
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

    #[pyo3(signature = (name, *, origin, width, height, initializer, seed, min_count, max_age, optimizer))]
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
    ) -> PyResult<Table> {
        let initializer = match (initializer.0.as_str(), initializer.1, initializer.2) {
            ("normal", mean, std) => Initializer::normal(mean, std),
            ("uniform", low, high) => Initializer::uniform(low, high),
            ("constant", value, _) => Initializer::constant(value),
            (other, ..) => return Err(invalid(format!("there is no initializer {other:?}"))),
        };
        let table = self.rank.call(py, |job| {
            // `rf.load` comes after `rf.distribute`.
            bindings::expect_load(job);
            let mut table = bindings::with_origin(job.table(name, width), origin);
            table = table.initializer(initializer).seed(seed).min_count(min_count);
            table = height.into_iter().fold(table, |table, height| table.height(height));
            table = max_age.into_iter().fold(table, |table, steps| table.max_age(steps));
            optimizer.into_iter().fold(table, |table, rule| table.optimizer(rule.0)).build()
        })?;
        Ok(Table::new(self.rank.clone(), table, height))
    }

    fn wish(&self, py: Python<'_>, table: &Table, ids: Memory) -> PyResult<()> {
        let ids = table.ids(&ids)?;
        py.detach(|| self.wishes.lock().add(&table.table, ids));
        Ok(())
    }

    fn forget_wishes(&self, py: Python<'_>) {
        py.detach(|| *self.wishes.lock() = Wishes::default());
    }

    fn look_up(
        &self,
        py: Python<'_>,
        table: Py<Table>,
        ids: Memory,
        padding: Option<i128>,
    ) -> PyResult<Lookup> {
        let (own, ids) = (&table.get().table, table.get().ids(&ids)?);
        let rows = self.rank.call(py, |job| {
            bindings::check_alive(job)?;
            self.wishes.lock().take(job, own, ids)
        })?;
        Ok(Lookup::new(table, rows, padding.map(|id| id as u64)))
    }

    /// Sends these tables' gradients, each times its factor. With `hold`, the servers only merge
    /// them, and the result is their sum of squares.
    fn send(
        &self,
        py: Python<'_>,
        stream: &str,
        tables: Vec<(Py<Table>, f32)>,
        hold: bool,
    ) -> PyResult<f64> {
        self.rank.call(py, |job| {
            let mut gradients = Vec::new();
            for (table, factor) in &tables {
                gradients.extend(table.get().gradients(*factor)?);
            }
            if hold {
                return bindings::hold_rows(job, stream, gradients);
            }
            let round = |lookups: &[(&_, &_)]| bindings::send_rows(job, stream, gradients, lookups);
            self.wishes.lock().ride(round).map(|()| 0.0)
        })
    }

    /// Applies the held gradients times `scale`, or drops them.
    fn decide(&self, py: Python<'_>, stream: &str, scale: Option<f32>) -> PyResult<()> {
        self.rank.call(py, |job| match scale {
            Some(_) => self
                .wishes
                .lock()
                .ride(|lookups| bindings::decide_rows(job, stream, scale, lookups)),
            None => bindings::decide_rows(job, stream, None, &[]).map(drop),
        })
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
