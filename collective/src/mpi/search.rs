//! Finds the `libmpi` that goes with the launcher.

use std::path::{Path, PathBuf};

use super::binding::{Binding, Family};
use super::loaded::open;

fn names(family: Family) -> [&'static str; 2] {
    match family {
        Family::OpenMpi => ["libmpi.so.40", "libmpi.so"],
        Family::Mpich => ["libmpi.so.12", "libmpich.so.12"],
    }
}

/// The library at `path` if one is given. Else the one that the program has loaded, or else the
/// first of `families` that is installed.
pub(super) fn find(path: Option<&Path>, families: &[Family]) -> Result<Box<dyn Binding>, String> {
    if let Some(path) = path {
        return open(path.as_os_str(), 0);
    }
    let mut known = [Family::OpenMpi, Family::Mpich].into_iter().flat_map(names);
    if let Some(binding) = known.find_map(|name| open(name.as_ref(), libc::RTLD_NOLOAD).ok()) {
        return Ok(binding);
    }
    // An MPI from conda or a tarball keeps its library beside its `bin`, unknown to the loader.
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let beside_launcher = std::env::split_paths(&search_path)
        .find(|folder| folder.is_absolute() && folder.join("mpiexec").exists())
        .map(|folder| folder.join("../lib"));
    let folders: Vec<PathBuf> = beside_launcher.into_iter().chain([PathBuf::new()]).collect();
    for &family in families {
        for path in folders.iter().flat_map(|folder| names(family).map(|name| folder.join(name))) {
            let binding = open(path.as_os_str(), 0).ok();
            if let Some(binding) =
                binding.filter(|b| Family::named_in(&b.version()) == Some(family))
            {
                return Ok(binding);
            }
        }
    }
    let tried: Vec<&str> = families.iter().copied().flat_map(names).collect();
    Err(format!("none of {} could be loaded", tried.join(", ")))
}
