//! Where pip puts NVIDIA's libraries.

use std::path::{Path, PathBuf};
use std::{env, fs};

fn children(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths.into_iter().rev()
}

/// The folders of NVIDIA's wheels, in the Python that this process runs or else the active one.
pub(super) fn folders() -> Vec<PathBuf> {
    const SITES: [&str; 2] = ["site-packages", "dist-packages"];
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mapped = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    let is_site = |folder: &&Path| SITES.iter().any(|site| folder.ends_with(site));
    let mut sites: Vec<PathBuf> =
        mapped.filter_map(|path| Some(path.ancestors().find(is_site)?.into())).collect();
    sites.dedup();

    let path = env::var_os("PATH").unwrap_or_default();
    let python =
        env::split_paths(&path).find(|bin| bin.join("python3").exists()).map(|bin| bin.join(".."));
    let active =
        ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let is_python = |lib: &PathBuf| {
        lib.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python3"))
    };
    for prefix in active.chain(python) {
        for lib in children(prefix.join("lib")).filter(is_python) {
            sites.extend(SITES.map(|site| lib.join(site)));
        }
    }
    let wheels = sites.into_iter().flat_map(|site| children(site.join("nvidia")));
    wheels.map(|wheel| wheel.join("lib")).collect()
}
