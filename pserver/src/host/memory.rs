//! How much memory this process can have.

use std::fs;
use std::path::{Path, PathBuf};

/// The bytes that are installed, or fewer if a cgroup sets a limit, as Slurm and containers do.
pub fn usable_memory() -> u64 {
    let host = rustix::system::sysinfo();
    let installed = host.totalram * u64::from(host.mem_unit);
    let read =
        |path: &Path| fs::read(path).ok().map(|it| String::from_utf8_lossy(&it).into_owned());
    cgroup_limit(read).map_or(installed, |limit| limit.min(installed))
}

/// The lowest limit of this process's cgroup and of those above it.
fn cgroup_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let cgroups = read(Path::new("/proc/self/cgroup"))?;
    let mounts = read(Path::new("/proc/self/mountinfo"))?;
    let files = mounts.lines().filter_map(|mount| limit_files(mount, &cgroups)).flatten();
    // Version 2 writes `max` for no limit, and version 1 a huge number.
    files.filter_map(|file| read(&file)?.trim().parse().ok()).min()
}

/// If this line of `mountinfo` shows the process's memory cgroup, the files with limits on it.
fn limit_files(mount: &str, cgroups: &str) -> Option<Vec<PathBuf>> {
    // The line is `id parent device root point … - type source options`.
    let (place, kind) = mount.split_once(" - ")?;
    let (controller, name) = match kind.split(' ').collect::<Vec<_>>()[..] {
        ["cgroup2", ..] => ("", "memory.max"),
        ["cgroup", _, options] if options.split(',').any(|it| it == "memory") => {
            ("memory", "memory.limit_in_bytes")
        }
        _ => return None,
    };
    let cgroup = cgroups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|it| it == controller).then_some(path)
    })?;
    let mut fields = place.split(' ').skip(3).map(unescape);
    let root = fields.next()?;
    let point = PathBuf::from(fields.next()?);
    let below = Path::new(cgroup).strip_prefix(root).ok()?;
    Some(below.ancestors().map(|folder| point.join(folder).join(name)).collect())
}

/// systemd's names have backslashes, which `mountinfo` writes in octal, as it does spaces.
fn unescape(field: &str) -> String {
    field.replace(r"\040", " ").replace(r"\134", r"\")
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "39 36 0:35 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset
40 36 0:36 / /sys/fs/cgroup/memory rw,relatime shared:9 - cgroup cgroup rw,memory
46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw";
    const V2: &str = "30 24 0:26 / /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw,nsdelegate";

    /// `limits` are below `/sys/fs/cgroup`.
    fn limit(cgroups: &str, mounts: &str, limits: &[(&str, &str)]) -> Option<u64> {
        cgroup_limit(|path| match path.to_str().unwrap() {
            "/proc/self/cgroup" => Some(cgroups.to_owned()),
            "/proc/self/mountinfo" => Some(mounts.to_owned()),
            _ => {
                let is_it = |name| Path::new("/sys/fs/cgroup").join(name) == path;
                limits.iter().find(|file| is_it(file.0)).map(|file| format!("{}\n", file.1))
            }
        })
    }

    #[test]
    fn the_lowest_limit_above_the_process_counts_in_either_version() {
        let limits = [
            ("slurm/memory.max", "9000"),
            ("slurm/job/memory.max", "4000"),
            ("slurm/job/task/memory.max", "max"),
            ("other/memory.max", "1"),
            ("memory/memory.limit_in_bytes", "9223372036854771712"),
            ("memory/job/memory.limit_in_bytes", "3000"),
        ];
        assert_eq!(limit("0::/slurm/job/task", V2, &limits), Some(4000));
        assert_eq!(limit("0::/free", V2, &limits), None);
        assert_eq!(limit("5:cpuset:/\n4:memory:/job/task\n0::/", V1, &limits), Some(3000));
    }

    #[test]
    fn a_container_finds_its_own_cgroup_at_the_root_of_the_mount() {
        assert_eq!(limit("0::/", V2, &[("memory.max", "2000")]), Some(2000));
        let mount = r"9 8 0:3 /a\134x2db /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory";
        let limits = [("memory/memory.limit_in_bytes", "1000")];
        assert_eq!(limit(r"4:memory:/a\x2db", mount, &limits), Some(1000));
    }
}
