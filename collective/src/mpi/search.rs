//! Finds the `libmpi` that goes with the launcher.

use std::path::{Path, PathBuf};

use super::binding::{Binding, MpiFamily};
use super::loaded::open;

/// Either family may have this, beside its own library.
const STANDARD_ABI: &str = "libmpi_abi.so.1";
/// Where Cray's programming environment links its default libraries.
const CRAY_DEFAULTS: &str = "/opt/cray/pe/lib64";

fn names(family: MpiFamily) -> &'static [&'static str] {
    match family {
        MpiFamily::OpenMpi => &["libmpi.so.40", "libmpi.so"],
        MpiFamily::Mpich => {
            &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi_gnu.so.12"]
        }
    }
}

/// The library at `path` if one is given. Else the one that the program has loaded, or else the
/// first of `families` that is installed.
pub(super) fn find(
    path: Option<&Path>,
    families: &[MpiFamily],
) -> Result<Box<dyn Binding>, String> {
    if let Some(path) = path {
        return open(path.as_os_str(), 0);
    }
    // A program that uses the standard ABI has loaded both libraries, if one is built on the other.
    let known = [&[STANDARD_ABI], names(MpiFamily::OpenMpi), names(MpiFamily::Mpich)].concat();
    let mut known = known.into_iter().map(PathBuf::from).chain(numbered_cray_libraries_in_use());
    if let Some(binding) = known.find_map(|name| open(name.as_ref(), libc::RTLD_NOLOAD).ok()) {
        return Ok(binding);
    }
    for &family in families {
        for path in candidates(family) {
            if let Ok(binding) = open(path.as_os_str(), 0)
                && MpiFamily::named_in(&binding.version()) == Some(family)
            {
                return Ok(binding);
            }
        }
    }
    let mut tried: Vec<&str> = families.iter().copied().flat_map(names).copied().collect();
    tried.push(STANDARD_ABI);
    Err(format!("none of {} could be loaded", tried.join(", ")))
}

/// What the user has put on a path comes before the system's.
fn candidates(family: MpiFamily) -> Vec<PathBuf> {
    let within = |folder: &Path| -> Vec<PathBuf> {
        let fixed = names(family).iter().map(|name| folder.join(name));
        let files = std::fs::read_dir(folder).into_iter().flatten().flatten();
        let mut numbered: Vec<PathBuf> = files.map(|file| file.path()).collect();
        numbered.retain(|path| family == MpiFamily::Mpich && is_numbered_cray_library(path));
        numbered.sort();
        fixed.chain(numbered).collect()
    };
    // An MPI from conda or a tarball keeps its library beside its `bin`, unknown to the loader.
    let beside_launcher = folders_in("PATH").into_iter().find(|bin| bin.join("mpiexec").exists());
    let beside_launcher = beside_launcher.map(|folder| folder.join("../lib"));
    let mut folders = Vec::new();
    let mut standard = Vec::new();
    if let Some(folder) = beside_launcher {
        standard.push(folder.join(STANDARD_ABI));
        folders.push(folder);
    }
    if family == MpiFamily::Mpich {
        folders.extend(folders_in("LD_LIBRARY_PATH"));
        folders.extend(folders_in("CRAY_LD_LIBRARY_PATH"));
    }
    // With an empty folder, the loader searches.
    folders.extend([PathBuf::new(), CRAY_DEFAULTS.into()]);
    let own = folders.iter().flat_map(|folder| within(folder));
    own.chain(standard).chain([STANDARD_ABI.into()]).collect()
}

fn folders_in(variable: &str) -> Vec<PathBuf> {
    let list = std::env::var_os(variable).unwrap_or_default();
    std::env::split_paths(&list).filter(|folder| folder.is_absolute()).collect()
}

/// Cray puts the compiler's version into the name, as in `libmpi_gnu_123.so.12`.
fn is_numbered_cray_library(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("libmpi_gnu_") && name.contains(".so.12")
}

fn numbered_cray_libraries_in_use() -> Vec<PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let files = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
    files.filter(|path| is_numbered_cray_library(path)).collect()
}
