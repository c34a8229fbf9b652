//! Which launcher started this process, and as which rank.

use std::fmt;
use std::os::unix::process::parent_id;

use rowferry_collective::MpiFamily;
use rowferry_pserver::limits::WORKERS;

use crate::error::{Error, Result};
use crate::variables::{self, Environment};

/// A program that starts the ranks of a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// The `rowferry` command, or whatever else set `ROWFERRY_RANK`.
    Rowferry,
    Torchrun,
    /// `mpirun` or `mpiexec`.
    Mpi(MpiFamily),
    Srun,
}

/// The variables of one launcher. Any of `markers` shows that it is at work.
struct Convention {
    launcher: Launcher,
    markers: &'static [&'static str],
    rank: &'static str,
    size: &'static str,
    /// Equals the size when all ranks are on one host.
    local_size: Option<&'static str>,
    /// Together they tell this job from others on the host.
    job: &'static [&'static str],
}

/// Launchers nest, and an inner one inherits the outer one's variables. So, innermost first.
const CONVENTIONS: [Convention; 7] = [
    Convention {
        launcher: Launcher::Rowferry,
        markers: &[variables::RANK, variables::SIZE],
        rank: variables::RANK,
        size: variables::SIZE,
        local_size: None,
        job: &[],
    },
    Convention {
        launcher: Launcher::Torchrun,
        markers: &["RANK", "WORLD_SIZE"],
        rank: "RANK",
        size: "WORLD_SIZE",
        local_size: Some("LOCAL_WORLD_SIZE"),
        job: &["MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
    },
    Convention {
        launcher: Launcher::Mpi(MpiFamily::OpenMpi),
        markers: &["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        job: &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"],
    },
    // `srun` may set PMI_RANK too, so that is no sign of Hydra.
    Convention {
        launcher: Launcher::Mpi(MpiFamily::Mpich),
        markers: &["MPI_LOCALRANKID"],
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: Some("MPI_LOCALNRANKS"),
        job: &[],
    },
    // MVAPICH's `mpirun_rsh`.
    Convention {
        launcher: Launcher::Mpi(MpiFamily::Mpich),
        markers: &["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
        rank: "MV2_COMM_WORLD_RANK",
        size: "MV2_COMM_WORLD_SIZE",
        local_size: Some("MV2_COMM_WORLD_LOCAL_SIZE"),
        job: &["MPIRUN_ID"],
    },
    // A batch script has SLURM_PROCID too, but is not a job step.
    Convention {
        launcher: Launcher::Srun,
        markers: &["SLURM_STEP_NUM_TASKS"],
        rank: "SLURM_PROCID",
        size: "SLURM_STEP_NUM_TASKS",
        local_size: Some("SLURM_STEP_TASKS_PER_NODE"),
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    // Any other launcher that speaks MPICH's protocol.
    Convention {
        launcher: Launcher::Mpi(MpiFamily::Mpich),
        markers: &["PMI_SIZE"],
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        local_size: None,
        job: &[],
    },
];

/// This process's place in its job, as its launcher tells it.
#[derive(Debug, PartialEq)]
pub struct Placement {
    pub launcher: Launcher,
    pub rank: usize,
    pub size: usize,
    pub is_one_host: bool,
    pub job: String,
    /// The MPI that this launcher can start, if any.
    pub families: &'static [MpiFamily],
}

impl Placement {
    /// None if no launcher has started this process.
    pub fn detect() -> Result<Option<Self>> {
        Self::read(Environment::REAL)
    }

    /// Whether torchrun started the job on several hosts, and nothing else says where rank 0 is.
    pub fn needs_torch_store(&self) -> bool {
        let has_rendezvous = Environment::REAL.has(variables::RENDEZVOUS);
        self.launcher == Launcher::Torchrun && !self.is_one_host && !has_rendezvous
    }

    fn read(environment: Environment<'_>) -> Result<Option<Self>> {
        let marker = |row: &Convention| row.markers.iter().find(|name| environment.has(name));
        // Container platforms set torchrun's variables for every process, and `rowferry run` sets
        // them for torch's sake. Neither must hide an `mpirun`.
        let is_torchrun = environment.has("TORCHELASTIC_RUN_ID");
        let is_set_for_all = environment.has(variables::LAUNCHER)
            || (environment.0("WORLD_SIZE").as_deref() == Some("1") && !is_torchrun);
        let is_ignored = |row: &Convention| row.launcher == Launcher::Torchrun && is_set_for_all;
        let mut rows = CONVENTIONS.iter().filter(|row| !is_ignored(row));
        let Some((row, &marker)) = rows.find_map(|row| Some((row, marker(row)?))) else {
            if environment.has("PMIX_RANK") {
                return Err(Error::invalid(
                    "an unknown launcher set PMIX_RANK; set ROWFERRY_RANK, ROWFERRY_SIZE and a rendezvous for each rank",
                ));
            }
            return Ok(None);
        };
        let rank: usize = environment.require(row.rank, marker)?;
        let size: usize = environment.require(row.size, marker)?;
        if !(1..=WORKERS).contains(&size) {
            let why = format!("{} is {size}, but a job has 1 to {} ranks", row.size, WORKERS);
            return Err(Error::invalid(why));
        }
        // Scripts that start their own ranks set only these two of torchrun's variables.
        let is_by_hand = row.launcher == Launcher::Torchrun && !is_torchrun;
        let local_size = row.local_size.filter(|name| {
            environment.has(name) || !(is_by_hand || environment.has(variables::RENDEZVOUS))
        });
        let local_size = local_size.map(|name| environment.require::<String>(name, marker));
        let is_one_host = size == 1 || local_size.transpose()? == Some(size.to_string());
        let job: Vec<String> = row.job.iter().filter_map(|name| environment.0(name)).collect();
        // With nothing else to go by, the ranks of a job are the children of one process.
        let job = if job.is_empty() { parent_id().to_string() } else { job.join(" ") };
        let families: &[MpiFamily] = match row.launcher {
            Launcher::Mpi(MpiFamily::OpenMpi) => &[MpiFamily::OpenMpi],
            Launcher::Mpi(MpiFamily::Mpich) => &[MpiFamily::Mpich],
            Launcher::Srun if environment.has("PMIX_RANK") => &[MpiFamily::OpenMpi],
            Launcher::Srun if environment.has("PMI_RANK") => &[MpiFamily::Mpich],
            _ => &[],
        };
        Ok(Some(Self { launcher: row.launcher, rank, size, is_one_host, job, families }))
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rowferry => f.write_str("`rowferry run` or ROWFERRY_RANK"),
            Self::Torchrun => f.write_str("torchrun"),
            Self::Mpi(family) => write!(f, "{family}'s mpirun"),
            Self::Srun => f.write_str("srun"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1";
    const OPEN_MPI: &str =
        "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    const HYDRA: &str = "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=3 PMI_RANK=1 PMI_SIZE=3";
    const MVAPICH: &str = "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4 MV2_COMM_WORLD_LOCAL_SIZE=2";
    const TORCHRUN: &str = "RANK=6 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8";

    fn read(variables: &[&str]) -> Result<Option<Placement>> {
        let pairs =
            || variables.iter().flat_map(|line| line.split(' ')).filter_map(|p| p.split_once('='));
        Placement::read(Environment(&|name| {
            Some(pairs().find(|pair| pair.0 == name)?.1.to_owned())
        }))
    }

    #[test]
    fn the_innermost_launcher_decides() {
        let cases: [(&[&str], _); 9] = [
            (&[SRUN, MVAPICH], (Launcher::Mpi(MpiFamily::Mpich), 3, 4, false)),
            (
                &[TORCHRUN, HYDRA, "ROWFERRY_LAUNCHER=here"],
                (Launcher::Mpi(MpiFamily::Mpich), 1, 3, true),
            ),
            (&[OPEN_MPI, "RANK=0 WORLD_SIZE=1"], (Launcher::Mpi(MpiFamily::OpenMpi), 2, 4, false)),
            (&["PMI_RANK=1 PMI_SIZE=2"], (Launcher::Mpi(MpiFamily::Mpich), 1, 2, false)),
            (&[SRUN], (Launcher::Srun, 5, 7, false)),
            (&[SRUN, HYDRA], (Launcher::Mpi(MpiFamily::Mpich), 1, 3, true)),
            (&[SRUN, OPEN_MPI], (Launcher::Mpi(MpiFamily::OpenMpi), 2, 4, false)),
            (&[SRUN, OPEN_MPI, TORCHRUN], (Launcher::Torchrun, 6, 8, true)),
            (&[TORCHRUN, "ROWFERRY_RANK=0 ROWFERRY_SIZE=2"], (Launcher::Rowferry, 0, 2, false)),
        ];
        for (variables, expected) in cases {
            let found = read(variables).unwrap().unwrap();
            assert_eq!((found.launcher, found.rank, found.size, found.is_one_host), expected);
        }
    }

    #[test]
    fn a_batch_script_is_no_launcher_and_srun_starts_mpi_only_with_pmi() {
        assert_eq!(read(&["SLURM_PROCID=0 SLURM_NTASKS=8 RANK="]).unwrap(), None);
        assert_eq!(read(&[SRUN]).unwrap().unwrap().families, []);
        assert_eq!(read(&[SRUN, "PMI_RANK=5"]).unwrap().unwrap().families[0], MpiFamily::Mpich);
        assert_eq!(read(&[SRUN, "PMIX_RANK=5"]).unwrap().unwrap().families[0], MpiFamily::OpenMpi);
    }

    #[test]
    fn a_partial_or_garbled_set_of_variables_is_an_error() {
        let message = |variables| read(&[variables]).unwrap_err().to_string();
        assert!(message("PMIX_RANK=1").contains("unknown launcher"));
        assert!(message("RANK=1").contains("RANK is set, but WORLD_SIZE is not"));
        assert!(message("ROWFERRY_RANK=one ROWFERRY_SIZE=2").contains("ROWFERRY_RANK is \"one\""));
        assert!(message("ROWFERRY_RANK=0 ROWFERRY_SIZE=0").contains("ROWFERRY_SIZE is 0"));
    }
}
