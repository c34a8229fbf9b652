//! What this machine offers, found without starting a job.

use rowferry_collective::{Mailbox, MpiFamily};

use super::launcher::Placement;
use super::mpi::MpiState;
use super::variables::Environment;
use super::{Card, Gpus, gpus, network};
use crate::{Collective, Plan, Result};

/// The plan of a job on this host, whose ranks `mpirun` of `family` starts if there is one.
pub fn rehearse(
    workers: usize,
    servers: usize,
    running: Vec<String>,
    wanted: Collective,
    family: Option<MpiFamily>,
) -> Result<Plan> {
    let card = Card {
        no_shared_memory: Mailbox::create().err().map(|error| error.to_string()),
        no_mpi: MpiState::find(family.as_slice())?.describe().err(),
        servers: running,
        gpus: Gpus::probe(false),
        ..Card::probe(wanted)
    };
    Plan::decide(&vec![card; workers], servers)
}

/// Topics, and what this process found for each.
pub fn findings() -> Result<Vec<(&'static str, String)>> {
    let card = Card::probe(Collective::Auto);
    let placement = Placement::read(Environment::REAL)?;
    let launched = placement.as_ref().map(|placement| placement.families);
    let mpi =
        MpiState::find(launched.unwrap_or(&[MpiFamily::OpenMpi, MpiFamily::Mpich]))?.describe();
    let interface = network::outward_interface()?;
    let found = vec![
        ("host", card.host),
        (
            "launcher",
            placement
                .map_or("none".to_owned(), |p| format!("{}, for a job of {}", p.launcher, p.size)),
        ),
        ("cores", format!("{} usable, of {} in the affinity mask", card.cores, card.cpus.len())),
        ("SIMD", rowferry_kernels::simd_level().to_owned()),
        (
            "shared memory",
            Mailbox::create().map_or_else(|error| error.to_string(), |_| "works".to_owned()),
        ),
        ("MPI library", mpi.unwrap_or_else(|why| format!("none: {why}"))),
        ("network", format!("{} ({})", interface.name, interface.address)),
    ];
    Ok([found, gpus::findings()].concat())
}
