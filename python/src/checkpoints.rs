//! A folder of checkpoints for some of a job's tables. The dense state is the extra bytes.

use parking_lot::Mutex;
use pyo3::prelude::*;
use rowferry::framework::{LoadOptions, TableInCheckpoint};

use crate::rank::Rank;
use crate::table::Table;

#[pyclass(frozen)]
pub(crate) struct Checkpoints {
    pub rank: Rank,
    pub folder: Mutex<rowferry::Checkpoints>,
}

#[pymethods]
impl Checkpoints {
    /// The tables to save or load, each with the name that it has in the files.
    fn select(&self, py: Python<'_>, tables: Vec<(String, Py<Table>)>) {
        let tables = tables.iter().map(|(name, table)| (name.as_str(), &table.get().table));
        py.detach(|| self.folder.lock().select_tables(tables));
    }

    fn set_keep(&self, py: Python<'_>, keep: usize) {
        py.detach(|| self.folder.lock().set_keep(keep));
    }

    fn save(&self, py: Python<'_>, step: u64, extra: &[u8]) -> PyResult<()> {
        self.rank.call(py, |_| self.folder.lock().save(step, &[], extra))
    }

    /// Whether this rank has saved. It has not if the job is running, or has no replicas.
    fn rescue(&self, py: Python<'_>, step: u64, extra: &[u8]) -> PyResult<bool> {
        self.rank.call(py, |job| match job.can_be_rescued() && job.has_ended() {
            true => self.folder.lock().rescue(step, &[], extra),
            false => Ok(false),
        })
    }

    fn peek(&self, py: Python<'_>) -> PyResult<Option<(Vec<u8>, Vec<SavedTable>)>> {
        let saved = self.rank.call(py, |_| self.folder.lock().peek())?;
        Ok(saved.map(|saved| (saved.extra, saved.tables.into_iter().map(SavedTable).collect())))
    }

    /// An empty table that `saved` can be loaded into.
    fn declare(&self, py: Python<'_>, saved: &SavedTable, name: &str) -> PyResult<Table> {
        let table = self.rank.call(py, |job| saved.0.declare(job, name))?;
        Ok(Table::new(&self.rank, table, saved.0.height()))
    }

    /// Loads the selected tables, and leaves any others out.
    #[pyo3(signature = (*, weights_only, grow))]
    fn load(&self, py: Python<'_>, weights_only: bool, grow: bool) -> PyResult<Option<Vec<u8>>> {
        let options = LoadOptions { is_weights_only: weights_only, may_grow: grow, may_skip: true };
        let saved = self.rank.call(py, |_| self.folder.lock().load_with(&mut [], options))?;
        Ok(saved.map(|saved| saved.extra))
    }
}

#[pyclass(frozen)]
pub(crate) struct SavedTable(TableInCheckpoint);

#[pymethods]
impl SavedTable {
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    #[getter]
    fn width(&self) -> usize {
        self.0.width()
    }

    #[getter]
    fn height(&self) -> Option<u64> {
        self.0.height()
    }

    /// As `Optimizer` takes it, or `none`.
    #[getter]
    fn rule(&self) -> String {
        self.0.rule().trim_start_matches("RULE_").to_lowercase()
    }
}
