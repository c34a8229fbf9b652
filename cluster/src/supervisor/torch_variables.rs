//! The variables that `torchrun` sets, by which torch and libraries on top of it find the job.

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::error::{Error, Result};
use crate::launcher::Placement;

/// Below the ports that Linux hands out, one of which a rank might get before torch listens.
const PORTS: Range<u16> = 20_000..30_000;

/// What all ranks have in common.
pub(super) fn of_job(workers: usize, port: u16) -> [(&'static str, String); 4] {
    [
        ("WORLD_SIZE", workers.to_string()),
        ("LOCAL_WORLD_SIZE", workers.to_string()),
        ("MASTER_ADDR", Ipv4Addr::LOCALHOST.to_string()),
        ("MASTER_PORT", port.to_string()),
    ]
}

pub(super) fn of_rank(rank: usize) -> [(&'static str, String); 2] {
    [("RANK", rank.to_string()), ("LOCAL_RANK", rank.to_string())]
}

/// A port that nothing uses, and another one for each restart of a run.
pub(super) fn free_port(run: u64, restarts: u32) -> Result<u16> {
    const APART: usize = 101;
    let skipped = (run as usize % PORTS.len() + restarts as usize * APART) % PORTS.len();
    let mut ports = PORTS.cycle().skip(skipped).take(PORTS.len());
    ports.find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()).ok_or_else(|| {
        Error::invalid(format!("no port in {PORTS:?} is free on loopback for MASTER_PORT"))
    })
}

/// Becomes `program`, as the rank that `mpirun` has made of this process. Only here is it known.
pub fn exec_as_rank(program: &[OsString]) -> Result<u8> {
    let why =
        "mpirun has not told this process its rank; use the mpirun of Open MPI or of an MPICH";
    let rank = Placement::detect()?.ok_or_else(|| Error::invalid(why))?.rank;
    let error = Command::new(&program[0]).args(&program[1..]).envs(of_rank(rank)).exec();
    Err(Error::cannot(format!("start {:?}", program[0]))(error))
}
