//! What this machine offers, found without starting a job: `rowferry doctor` and `run --dry-run`.

use rowferry_collective::{Mailbox, MpiFamily, NcclLibrary};
use rowferry_kernels::cuda;

use crate::collective::Collective;
use crate::control::JobSize;
use crate::error::Result;
use crate::host::{Gpus, HostInfo, MpiState, network};
use crate::launcher::Placement;
use crate::plan::Routes;
use crate::variables::Environment;

/// The plan of a job on this host, whose ranks `mpirun` of `family` starts if there is one.
pub fn dry_run(
    size: JobSize,
    running: Vec<String>,
    requested: Collective,
    family: Option<MpiFamily>,
) -> Result<Routes> {
    let info = HostInfo {
        no_shared_memory: Mailbox::create().err().map(|error| error.to_string()),
        no_mpi: MpiState::find(family.as_slice())?.describe().err(),
        servers: running,
        gpus: Gpus::probe(false),
        ..HostInfo::probe(requested)
    };
    Routes::decide(&vec![info; size.workers], size.servers)
}

/// Topics, and what this process found for each.
pub fn findings() -> Result<Vec<(&'static str, String)>> {
    let info = HostInfo::probe(Collective::Auto);
    let placement = Placement::read(Environment::REAL)?;
    let launched = placement.as_ref().map(|placement| placement.families);
    let mpi =
        MpiState::find(launched.unwrap_or(&[MpiFamily::OpenMpi, MpiFamily::Mpich]))?.describe();
    let interface = network::outward_interface()?;
    let found = vec![
        ("host", info.host),
        (
            "launcher",
            placement
                .map_or("none".to_owned(), |p| format!("{}, for a job of {}", p.launcher, p.size)),
        ),
        ("cores", format!("{} usable, of {} in the affinity mask", info.cores, info.cpus.len())),
        ("SIMD", rowferry_kernels::simd_level().to_owned()),
        (
            "shared memory",
            Mailbox::create().map_or_else(|error| error.to_string(), |_| "works".to_owned()),
        ),
        ("MPI library", mpi.unwrap_or_else(|why| format!("none: {why}"))),
        ("network", format!("{} ({})", interface.name, interface.address)),
    ];
    Ok([found, gpu_findings()].concat())
}

fn gpu_findings() -> Vec<(&'static str, String)> {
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
