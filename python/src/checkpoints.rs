//! A folder of checkpoints for some of a job's tables. The dense state is the extra bytes.

use parking_lot::Mutex;
use pyo3::prelude::*;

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

    fn peek(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        self.rank.call(py, |_| Ok(self.folder.lock().peek()?.map(|saved| saved.extra)))
    }

    fn load(&self, py: Python<'_>) -> PyResult<Option<Vec<u8>>> {
        self.rank.call(py, |_| Ok(self.folder.lock().load(&mut [])?.map(|saved| saved.extra)))
    }
}
