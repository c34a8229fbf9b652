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
        // Our side of a collective has kernels too.
        let nccl = NcclLibrary::get().and_then(|nccl| cuda::nvrtc_version().map(|_| nccl.version));
        let is_allowed = Environment::REAL.0("NCCL_MULTI_RANK_GPU_ENABLE").as_deref() == Some("1");
        let may_share = is_allowed && nccl.as_ref().is_ok_and(|&version| version >= FIRST_TO_SHARE);
        Self { uuids, no_nccl: nccl.err().map(|why| why.to_string()), may_share, ..sought }
    }
}

/// Topics, and what this process found for each.
pub(super) fn findings() -> Vec<(&'static str, String)> {
    let or_none =
        |found: Result<String, cuda::CudaError>| found.unwrap_or_else(|why| format!("none: {why}"));
    let mut lines = vec![("CUDA driver", or_none(cuda::driver_version()))];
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
