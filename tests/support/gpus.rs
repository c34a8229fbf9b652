//! GPUs for tests: simulated ones, unless `TEST_NCCL_RANKS` says how many ranks real ones can seat.

use std::ffi::{c_int, c_long};
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

use super::{rowferry, run, skip, workspace};

static STAND_IN: LazyLock<String> = LazyLock::new(|| {
    let mut build = Command::new(workspace().join("tests/support/stand_in.sh"));
    run(&mut build).succeeded().stdout.trim().to_owned()
});

fn real_ranks() -> Option<usize> {
    std::env::var("TEST_NCCL_RANKS").ok().map(|ranks| ranks.parse().unwrap())
}

pub fn most_nccl_ranks() -> usize {
    real_ranks().unwrap_or(8)
}

/// The `rowferry` command, on a machine with GPUs. NVRTC is the real one in any case.
pub fn rowferry_on_gpus(arguments: &str) -> Command {
    let mut command = rowferry(arguments);
    if real_ranks().is_none() {
        command.env("ROWFERRY_CUDA_LIBRARY", &*STAND_IN).env("ROWFERRY_NCCL_LIBRARY", &*STAND_IN);
        command.env("VIRTUAL_ENV", workspace().join(".venv")).env_remove("CUDA_VISIBLE_DEVICES");
    }
    command
}

/// Skips the test on real GPUs.
pub fn is_simulated() -> bool {
    if real_ranks().is_some() {
        skip("it works the controls of the simulated GPUs");
    }
    real_ranks().is_none()
}

/// The controls of the simulation, inside a rank.
pub struct StandIn(Library);

#[allow(unsafe_code)]
impl StandIn {
    pub fn get() -> Self {
        // SAFETY: it is our own library.
        Self(unsafe { Library::new(std::env::var("ROWFERRY_CUDA_LIBRARY").unwrap()) }.unwrap())
    }

    /// Stops or resumes the default streams.
    pub fn stall(&self, stalls: bool) {
        // SAFETY: this is its signature in `stand_in.cpp`.
        unsafe { self.0.get::<extern "C" fn(c_int)>(b"stand_in_stall") }.unwrap()(stalls.into());
    }

    pub fn break_network(&self) {
        // SAFETY: as above.
        unsafe { self.0.get::<extern "C" fn()>(b"stand_in_break_network") }.unwrap()();
    }

    pub fn count(&self, what: &str) -> c_long {
        // SAFETY: as above, for every counter.
        unsafe { self.0.get::<extern "C" fn() -> c_long>(format!("stand_in_{what}").as_bytes()) }
            .unwrap()()
    }
}
