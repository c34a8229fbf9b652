//! What this machine offers, found without starting a job: `rowferry doctor` and `run --dry-run`.

use rowferry_collective::{Mailbox, MpiFamily, NcclLibrary};
use rowferry_kernels::cuda;

use crate::collective::Collective;
use crate::control::JobSize;
use crate::error::Result;
use crate::host::{Gpus, HostInfo, MpiState, network};
use crate::launcher::Placement;
use crate::plan::Plan;

/// What NVRTC is tried with on a machine that has no GPU.
const COMMON_ARCHITECTURE: u32 = 80;

/// The plan of a job on this host, whose ranks `mpirun` of `family` starts if there is one.
pub fn dry_run(
    size: JobSize,
    running: Vec<String>,
    has_replicas: bool,
    requested: Collective,
    family: Option<MpiFamily>,
) -> Result<Plan> {
    let has_own_servers = has_replicas && size.servers > 0;
    // The servers of a job with replicas take no part in its rendezvous.
    let (running, size) = match has_own_servers {
        true => {
            ((0..size.servers).map(|it| it.to_string()).collect(), JobSize { servers: 0, ..size })
        }
        false => (running, size),
    };
    let info = HostInfo {
        has_replicas,
        has_own_servers,
        no_shared_memory: Mailbox::create().err().map(|error| error.to_string()),
        no_mpi: MpiState::find(family.as_slice())?.describe().err(),
        servers: running,
        gpus: Gpus::probe(false),
        ..HostInfo::probe(requested)
    };
    Plan::decide(&vec![info; size.workers + size.servers], size.servers)
}

/// Topics, and what this process found for each.
pub fn findings() -> Result<Vec<(&'static str, String)>> {
    let info = HostInfo::probe(Collective::Auto);
    let mut families: &[MpiFamily] = &[MpiFamily::OpenMpi, MpiFamily::Mpich];
    let mut launcher = "none".to_owned();
    if let Some(placement) = Placement::detect()? {
        families = placement.families;
        launcher = format!("{}, for a job of {}", placement.launcher, placement.size);
    }
    let mpi = MpiState::find(families)?.describe();
    let interface = network::outward_interface()?;
    let mailbox = Mailbox::create().map(|_| "works".to_owned());
    let driver = cuda::driver_version().map(|(major, minor)| format!("{major}.{minor}"));
    let mut found = vec![
        ("host", info.host),
        ("launcher", launcher),
        ("cores", format!("{} usable, of {} in the affinity mask", info.cores, info.cpus.len())),
        ("SIMD", rowferry_kernels::simd_level().to_owned()),
        ("shared memory", mailbox.unwrap_or_else(|why| why.to_string())),
        ("MPI library", or_none(mpi)),
        ("network", format!("{} ({})", interface.name, interface.address)),
        ("CUDA driver", or_none(driver)),
    ];
    let gpus = cuda::devices().unwrap_or_default();
    for (ordinal, gpu) in gpus.iter().enumerate() {
        let description = format!("{ordinal}: {}, sm_{}, {}", gpu.name, gpu.architecture, gpu.uuid);
        found.push(("GPU", description));
    }
    let architecture = gpus.first().map_or(COMMON_ARCHITECTURE, |gpu| gpu.architecture);
    found.push(("NVRTC", or_none(try_nvrtc(architecture))));
    found.push(("NCCL", or_none(NcclLibrary::get().map(|nccl| nccl.description.clone()))));
    Ok(found)
}

/// A library that loads may still lack its built-ins, or be too old for the GPU.
fn try_nvrtc(architecture: u32) -> Result<String, cuda::CudaError> {
    let version = cuda::nvrtc_version()?;
    cuda::compile(architecture)?;
    Ok(format!("{version}, which compiles the kernels for sm_{architecture}"))
}

fn or_none(found: Result<String, impl std::fmt::Display>) -> String {
    found.unwrap_or_else(|why| format!("none: {why}"))
}
