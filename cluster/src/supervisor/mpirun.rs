//! The site's `mpirun`, which starts the ranks for `--collective mpi`.

use std::ffi::OsString;
use std::fmt;
use std::process::{Command, Stdio};

use rowferry_collective::MpiFamily;

use crate::error::{Error, Result};
use crate::variables::MPIRUN;

/// It prints as `mpirun (Open MPI)`, for example.
pub struct Mpirun {
    program: OsString,
    /// The MPI that it belongs to, if that is a known one.
    pub family: Option<MpiFamily>,
}

impl Mpirun {
    /// The one that the environment names, or else the one on the path.
    pub fn find() -> Result<Self> {
        let program = std::env::var_os(MPIRUN).filter(|name| !name.is_empty());
        let program = program.unwrap_or("mpirun".into());
        let answer = Command::new(&program).arg("--version").stdin(Stdio::null()).output();
        let answer = answer.map_err(|why| {
            Error::invalid(format!(
                "MPI needs {program:?}; install Open MPI or MPICH, or set {MPIRUN} to its launcher: {why}"
            ))
        })?;
        Ok(Self { program, family: MpiFamily::named_in(&String::from_utf8_lossy(&answer.stdout)) })
    }

    /// Starts the ranks on this host, unbound, whatever allocation or host file is in force.
    pub(super) fn command_line(&self, workers: usize, prefixes_output: bool) -> Vec<OsString> {
        let mut flags = String::new();
        match self.family {
            Some(MpiFamily::OpenMpi) => {
                flags += &format!("--host localhost:{workers} --oversubscribe --bind-to none");
                if std::thread::available_parallelism().is_ok_and(|cores| workers > cores.get()) {
                    flags += " --mca mpi_yield_when_idle 1";
                }
                if rustix::process::geteuid().is_root() {
                    flags += " --allow-run-as-root";
                }
                if prefixes_output {
                    flags += " --tag-output";
                }
            }
            Some(MpiFamily::Mpich) => {
                // Of this family, only Intel's binds ranks unasked.
                flags += "-launcher fork -hosts localhost -genv I_MPI_PIN 0";
                if prefixes_output {
                    flags += " -prepend-rank";
                }
            }
            None => {}
        }
        flags += &format!(" -n {workers}");
        let mut words = vec![self.program.clone()];
        words.extend(flags.split_whitespace().map(OsString::from));
        words
    }
}

impl fmt::Display for Mpirun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.family {
            Some(family) => write!(f, "{} ({family})", self.program.display()),
            None => write!(f, "{} (of an unknown MPI)", self.program.display()),
        }
    }
}
