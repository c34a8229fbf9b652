//! The GPUs that a process sees, and whether it could use NCCL on them.

use rowferry_collective::NcclLibrary;
use rowferry_kernels::cuda;
use serde::{Deserialize, Serialize};

use crate::variables::Environment;

/// From this version on, NCCL can be told to accept two ranks on one GPU.
const FIRST_TO_SHARE: u32 = 23000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Gpus {
    /// False for a program that computes only on the CPU.
    pub was_probed: bool,
    pub uuids: Vec<String>,
    /// The one that the program has taken already.
    pub chosen: Option<usize>,
    pub why_none: String,
    pub no_nccl: Option<String>,
    pub may_share: bool,
    /// NCCL takes ranks that differ in this for separate hosts, even on one GPU.
    pub nccl_host: Option<String>,
}

impl Gpus {
    pub(crate) fn probe(is_cpu_only: bool) -> Self {
        if is_cpu_only {
            let why_none = "this program computes on the CPU".to_owned();
            return Self { why_none, ..Self::default() };
        }
        let probed = Self { was_probed: true, ..Self::default() };
        let uuids: Vec<String> = match cuda::devices() {
            Ok(devices) if !devices.is_empty() => devices.into_iter().map(|gpu| gpu.uuid).collect(),
            Ok(_) => return Self { why_none: "the driver shows none".to_owned(), ..probed },
            Err(why) => return Self { why_none: why.to_string(), ..probed },
        };
        // Every route for data on a GPU has kernels.
        if let Err(why) = cuda::nvrtc_version() {
            return Self { why_none: format!("its kernels need NVRTC, and {why}"), ..probed };
        }
        let nccl = NcclLibrary::get();
        let variable = Environment::REAL.0;
        let is_allowed = variable("NCCL_MULTI_RANK_GPU_ENABLE").as_deref() == Some("1");
        Self {
            uuids,
            may_share: is_allowed && nccl.as_ref().is_ok_and(|nccl| nccl.version >= FIRST_TO_SHARE),
            no_nccl: nccl.err().map(|why| why.to_string()),
            nccl_host: variable("NCCL_HOSTID"),
            ..probed
        }
    }
}
