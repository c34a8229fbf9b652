//! The GPUs that a process sees, and whether it could use NCCL on them.

use rowferry_collective::NcclLibrary;
use rowferry_kernels::cuda;
use serde::{Deserialize, Serialize};

use super::variables::Environment;

/// From this version on, NCCL can be told to accept two ranks on one GPU.
const FIRST_TO_SHARE: u32 = 23000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Gpus {
    /// Whether the program wanted to know.
    pub were_sought: bool,
    pub uuids: Vec<String>,
    pub why_none: String,
    pub no_nccl: Option<String>,
    pub may_share: bool,
    /// NCCL takes ranks that differ in this for separate hosts, even on one GPU.
    pub nccl_host: Option<String>,
}

impl Gpus {
    pub(crate) fn probe(is_cpu_only: bool) -> Self {
        if is_cpu_only {
            return Self {
                why_none: "this program computes on the CPU".to_owned(),
                ..Self::default()
            };
        }
        let sought = Self { were_sought: true, ..Self::default() };
        let uuids: Vec<String> = match cuda::devices() {
            Ok(devices) if !devices.is_empty() => devices.into_iter().map(|gpu| gpu.uuid).collect(),
            Ok(_) => return Self { why_none: "the driver shows none".to_owned(), ..sought },
            Err(why) => return Self { why_none: why.to_string(), ..sought },
        };
        // Every route for data on a GPU has kernels.
        if let Err(why) = cuda::nvrtc_version() {
            return Self { why_none: format!("its kernels need NVRTC, and {why}"), ..sought };
        }
        let (nccl, variable) = (NcclLibrary::get(), Environment::REAL.0);
        let is_allowed = variable("NCCL_MULTI_RANK_GPU_ENABLE").as_deref() == Some("1");
        Self {
            uuids,
            may_share: is_allowed && nccl.as_ref().is_ok_and(|nccl| nccl.version >= FIRST_TO_SHARE),
            no_nccl: nccl.err().map(|why| why.to_string()),
            nccl_host: variable("NCCL_HOSTID"),
            ..sought
        }
    }
}

/// Topics, and what this process found for each.
pub(super) fn findings() -> Vec<(&'static str, String)> {
    let or_none =
        |found: Result<String, cuda::CudaError>| found.unwrap_or_else(|why| format!("none: {why}"));
    let driver = cuda::driver_version().map(|(major, minor)| format!("{major}.{minor}"));
    let mut lines = vec![("CUDA driver", or_none(driver))];
    for (ordinal, gpu) in cuda::devices().unwrap_or_default().into_iter().enumerate() {
        lines.push((
            "GPU",
            format!("{ordinal}: {}, sm_{}, {}", gpu.name, gpu.architecture, gpu.uuid),
        ));
    }
    lines.push(("NVRTC", or_none(cuda::nvrtc_version())));
    lines.push(("NCCL", or_none(NcclLibrary::get().map(|nccl| nccl.description.clone()))));
    lines
}
