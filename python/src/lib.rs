//! `rowferry._native`: converts arguments, releases the GIL, and maps errors. No compatibility
//! promise. `rowferry/_native.pyi` lists what is here.

mod bucket;
mod checkpoints;
mod cuda;
mod job;
mod joining;
mod lookup;
#[allow(unsafe_code)]
mod memory;
mod model;
mod optimizer;
mod rank;
mod reader;
mod rounds;
mod table;
mod windows;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;
    use pyo3::pybacked::PyBackedStr;
    use pyo3::types::PyByteArray;
    use xxhash_rust::xxh3::xxh3_64;

    #[pymodule_export]
    use crate::{
        bucket::Bucket, checkpoints::Checkpoints, checkpoints::SavedTable, cuda::CudaParts,
        cuda::CudaSum, cuda::follow_streams, job::Job, joining::Joining, joining::launcher,
        lookup::Lookup, memory::keep_only_used_memory, model::Model, optimizer::Optimizer,
        reader::Reader, table::Scan, table::Table, windows::add_gradients,
        windows::add_gradients_cuda, windows::read_rows, windows::read_rows_cuda,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    /// The XXH3-64 of each string's UTF-8, as int64.
    #[pyfunction]
    fn hash_strings<'py>(py: Python<'py>, strings: Vec<PyBackedStr>) -> Bound<'py, PyByteArray> {
        let hashes: Vec<u64> = strings.iter().map(|text| xxh3_64(text.as_bytes())).collect();
        PyByteArray::new(py, bytemuck::cast_slice(&hashes))
    }

    /// What a table's initial values depend on, besides the id.
    #[pyfunction]
    fn table_key(origin: &str, seed: u64) -> u64 {
        rowferry_table::table_key(origin, seed)
    }

    #[pyfunction]
    fn usable_memory() -> u64 {
        rowferry_pserver::usable_memory()
    }

    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>, itself: Vec<OsString>) -> u8 {
        py.detach(|| rowferry_cli::main(arguments, itself))
    }
}
