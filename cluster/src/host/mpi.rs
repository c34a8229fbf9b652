//! Whether this process has an MPI, and starting it only if it is the launcher's.

use std::path::PathBuf;
use std::time::Duration;

use rowferry_collective::{Mpi, MpiFamily, MpiLibrary};

use crate::error::{Error, Result};
use crate::launcher::{Launcher, Placement};
use crate::variables::{Environment, MPI_LIBRARY};

pub(crate) enum MpiState {
    /// With the reason.
    Absent(String),
    Found(MpiLibrary),
    Running(String, Mpi),
}

impl MpiState {
    /// Looks for a library of one of `families`. One that the user named must load.
    pub(crate) fn find(families: &[MpiFamily]) -> Result<Self> {
        let path: Option<PathBuf> = Environment::REAL.read(MPI_LIBRARY)?;
        if families.is_empty() {
            let why = "it was not started by mpirun, or by srun with `--mpi pmix` or `--mpi pmi2`";
            return Ok(Self::Absent(why.to_owned()));
        }
        if path.as_deref() == Some("none".as_ref()) {
            return Ok(Self::Absent(format!("{MPI_LIBRARY} is `none`")));
        }
        match MpiLibrary::find(path.as_deref(), families) {
            Ok(library) => Ok(Self::Found(library)),
            Err(why) if path.is_some() => Err(Error::invalid(format!("{MPI_LIBRARY}: {why}"))),
            Err(why) => Ok(Self::Absent(format!("{why}; {MPI_LIBRARY} can give its path"))),
        }
    }

    /// Looks for the library that goes with the launcher, and refuses that of another.
    pub(crate) fn for_launcher(placement: &Placement) -> Result<Self> {
        let state = Self::find(placement.families)?;
        if let (Self::Found(library), Launcher::Mpi(family)) = (&state, placement.launcher)
            && library.family().is_some_and(|own| own != family)
        {
            return Err(wrong_library(placement, &library.name(), "would make each a job of 1"));
        }
        Ok(state)
    }

    /// The library's name, or why there is none.
    pub(crate) fn describe(&self) -> Result<String, String> {
        match self {
            Self::Absent(why) => Err(why.clone()),
            Self::Found(library) => Ok(library.name()),
            Self::Running(name, _) => Ok(name.clone()),
        }
    }

    /// Starts MPI unless it runs already. Every rank must do so.
    pub(crate) fn start(self, placement: &Placement, timeout: Duration) -> Result<(String, Mpi)> {
        let library = match self {
            Self::Absent(why) => return Err(Error::invalid(format!("there is no MPI: {why}"))),
            Self::Found(library) => library,
            Self::Running(name, mpi) => return Ok((name, mpi)),
        };
        let name = library.name();
        let mpi = library.start(timeout).map_err(Error::from_collective)?;
        if (mpi.rank(), mpi.size()) != (placement.rank, placement.size) {
            let view = format!("sees it as rank {} of a job of {}", mpi.rank(), mpi.size());
            return Err(wrong_library(placement, &name, &view));
        }
        Ok((name, mpi))
    }
}

fn wrong_library(placement: &Placement, library: &str, view: &str) -> Error {
    let Placement { launcher, rank, size, .. } = placement;
    Error::invalid(format!(
        "{launcher} started this process as rank {rank} of {size}, but the MPI library, {library}, \
         {view}; use the launcher of that MPI, or set {MPI_LIBRARY} to the launcher's own library"
    ))
}
