//! Rows from running servers, outside any job.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rowferry::Servers;

use crate::rank::to_exception;

#[pyclass(frozen)]
pub(crate) struct Reader(rowferry::Reader);

#[pymethods]
impl Reader {
    #[new]
    fn new(
        py: Python<'_>,
        addresses: Vec<String>,
        token: Option<&str>,
        tls_ca: Option<PathBuf>,
    ) -> PyResult<Self> {
        let mut servers = Servers::at(addresses);
        if let Some(token) = token {
            servers = servers.token(token);
        }
        if let Some(path) = tls_ca {
            servers = servers.tls_ca(path);
        }
        py.detach(|| rowferry::Reader::connect(&servers)).map(Self).map_err(to_exception)
    }

    fn width(&self, py: Python<'_>, table: &str) -> PyResult<usize> {
        py.detach(|| self.0.width(table)).map_err(to_exception)
    }

    /// From the bytes of 64-bit ids to those of float32 rows.
    fn lookup<'py>(
        &self,
        py: Python<'py>,
        table: &str,
        ids: &[u8],
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let ids: Vec<u64> = bytemuck::pod_collect_to_vec(ids);
        let rows = py.detach(|| self.0.lookup(table, &ids)).map_err(to_exception)?;
        Ok(PyByteArray::new(py, bytemuck::cast_slice(&rows)))
    }
}
