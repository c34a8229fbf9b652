//! GPUs for tests: simulated ones, unless `TEST_GPUS` says how many real ones there are.

use std::ffi::{c_int, c_long, c_void};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;
use rowferry::{Gpu, Place};

use super::{rowferry, run, skip_unavailable, workspace};

static SIMULATOR: LazyLock<String> = LazyLock::new(|| {
    let mut build = Command::new(workspace().join("tests/support/gpu_simulator.sh"));
    run(&mut build).succeeded().stdout.trim().to_owned()
});

fn real_gpus() -> Option<usize> {
    std::env::var("TEST_GPUS").ok().map(|count| count.parse().unwrap())
}

/// The `rowferry` command, on a machine with GPUs.
pub fn rowferry_on_gpus(arguments: &str) -> Command {
    let mut command = rowferry(arguments);
    if real_gpus().is_none() {
        for library in ["CUDA", "NCCL", "NVRTC"] {
            command.env(format!("ROWFERRY_{library}_LIBRARY"), &*SIMULATOR);
        }
        command.env("VIRTUAL_ENV", python_environment()).env_remove("CUDA_VISIBLE_DEVICES");
    }
    command
}

/// Makes a command on simulated GPUs compile its kernels, which takes seconds in each process.
pub fn with_real_nvrtc(command: &mut Command) -> &mut Command {
    if real_gpus().is_none() {
        command.env_remove("ROWFERRY_NVRTC_LIBRARY");
    }
    command
}

/// `rowferry run` for ranks that NCCL joins. With too few real GPUs, each poses as a host.
pub fn run_on_nccl(ranks: usize, flags: &str) -> Command {
    let mut command = rowferry_on_gpus(&format!("run -n {ranks} {flags} --"));
    if real_gpus().is_some_and(|gpus| gpus < ranks) {
        command.arg("own-nccl-host");
    }
    command
}

/// Where NVRTC and NCCL are.
pub fn python_environment() -> PathBuf {
    real_gpus().and(std::env::var_os("VIRTUAL_ENV")).map_or(workspace().join(".venv"), Into::into)
}

/// Skips the test on real GPUs.
pub fn is_simulated() -> bool {
    if real_gpus().is_some() {
        skip_unavailable("it needs the controls of the GPU simulator");
    }
    real_gpus().is_none()
}

/// The controls of the simulation, inside a rank.
pub struct Simulator(Library);

#[allow(unsafe_code)]
impl Simulator {
    pub fn get() -> Self {
        // SAFETY: it is our own library.
        Self(unsafe { Library::new(std::env::var("ROWFERRY_CUDA_LIBRARY").unwrap()) }.unwrap())
    }

    /// Stops or resumes the default streams.
    pub fn stall(&self, stalls: bool) {
        // SAFETY: this is its signature in `gpu_simulator.cpp`.
        unsafe { self.0.get::<extern "C" fn(c_int)>(b"simulator_stall") }.unwrap()(stalls.into());
    }

    /// Starts the fault `break_network` or `block_calls`.
    pub fn cause(&self, fault: &str) {
        // SAFETY: as above, for each fault.
        unsafe { self.0.get::<extern "C" fn()>(format!("simulator_{fault}").as_bytes()) }.unwrap()(
        );
    }

    /// A stream of `gpu` that is not its default one.
    pub fn new_stream(&self, gpu: Gpu) -> Gpu {
        let Place::Cuda(ordinal) = gpu.place() else { unreachable!() };
        // SAFETY: as above. The stream is of this GPU, and lives for good.
        unsafe {
            let create = self.0.get::<extern "C" fn(c_int) -> *mut c_void>(b"simulator_new_stream");
            gpu.with_stream(create.unwrap()(ordinal as c_int))
        }
    }

    /// Starts or ends a graph capture, in the mode that torch uses.
    pub fn capture(&self, gpu: Gpu, captures: bool) {
        // SAFETY: as above.
        let capture =
            unsafe { self.0.get::<extern "C" fn(*mut c_void, c_int)>(b"simulator_capture") };
        capture.unwrap()(gpu.stream(), captures.into());
    }

    pub fn count(&self, what: &str) -> c_long {
        // SAFETY: as above, for every counter.
        unsafe { self.0.get::<extern "C" fn() -> c_long>(format!("simulator_{what}").as_bytes()) }
            .unwrap()()
    }
}
