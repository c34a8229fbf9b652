//! The site's `mpirun`, which starts the ranks for `--collective mpi`.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use rowferry::internal::{MpiFamily, variables};

use crate::Invocation;
use crate::supervisor::{Launch, Output};

pub(crate) struct Mpirun {
    program: OsString,
    version: String,
}

impl Mpirun {
    pub(crate) fn find() -> Result<Self> {
        let program = std::env::var_os(variables::MPIRUN).filter(|name| !name.is_empty());
        let program = program.unwrap_or("mpirun".into());
        let answer = Command::new(&program).arg("--version").stdin(Stdio::null()).output();
        let answer = answer.with_context(|| {
            format!(
                "MPI needs {program:?}; install Open MPI or MPICH, or set {} to its launcher",
                variables::MPIRUN
            )
        })?;
        Ok(Self { program, version: String::from_utf8_lossy(&answer.stdout).into_owned() })
    }

    pub(crate) fn family(&self) -> Option<MpiFamily> {
        MpiFamily::named_in(&self.version)
    }

    /// Such as `mpirun (Open MPI)`.
    pub(crate) fn describe(&self) -> String {
        let family =
            self.family().map_or("of an unknown MPI".to_owned(), |family| family.to_string());
        format!("{} ({family})", self.program.display())
    }

    /// Starts the ranks on this host, unbound, whatever allocation or host file is in force.
    pub(crate) fn command_line(&self, launch: &Launch, invocation: &Invocation) -> Vec<OsString> {
        let workers = launch.seating().workers;
        let (flags, prefix_flag) = match self.family() {
            Some(MpiFamily::OpenMpi) => (
                format!("--host localhost:{workers} --oversubscribe --bind-to none"),
                "--tag-output",
            ),
            // Of this family, only Intel's binds ranks unasked.
            Some(MpiFamily::Mpich) => {
                ("-launcher fork -hosts localhost -genv I_MPI_PIN 0".to_owned(), "-prepend-rank")
            }
            None => (String::new(), ""),
        };
        let mut flags: Vec<&str> = flags.split_whitespace().collect();
        if self.family() == Some(MpiFamily::OpenMpi) {
            if std::thread::available_parallelism().is_ok_and(|cores| workers > cores.get()) {
                flags.extend(["--mca", "mpi_yield_when_idle", "1"]);
            }
            if rustix::process::geteuid().is_root() {
                flags.push("--allow-run-as-root");
            }
        }
        flags.extend(prefix_flag.split_whitespace().filter(|_| launch.output == Output::Prefixed));
        let own =
            flags.into_iter().chain(["-n"]).map(OsString::from).chain([workers.to_string().into()]);
        let wrapper = match launch.output {
            Output::Prefixed => invocation.with(["rank", "--"]),
            Output::FirstRankDirect => Vec::new(),
        };
        [vec![self.program.clone()], own.collect(), wrapper, launch.program.clone()].concat()
    }
}
