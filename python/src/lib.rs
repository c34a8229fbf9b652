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
mod optimizer;
mod rank;
mod table;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        bucket::Bucket, checkpoints::Checkpoints, cuda::CudaSum, job::HeldRound, job::Job,
        joining::Joining, joining::launcher, lookup::Lookup, memory::keep_only_used_memory,
        optimizer::Optimizer, table::Table,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>, itself: Vec<OsString>) -> u8 {
        py.detach(|| rowferry_cli::main(arguments, itself))
    }
}
