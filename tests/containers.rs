//! Ranks that share a host but are walled off from each other, and hosts that give only a part.

use std::num::NonZero;
use std::path::Path;

use rowferry::{Collective, Job, ReduceOp};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::support::{
    command, is_rank, rowferry, run, skip_unavailable, this_test_as_ranks, with_rowferry,
};

fn sum_without_shared_memory() {
    let job = Job::init().unwrap();
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    assert_eq!((job.local_rank(), job.threads()), (job.rank(), (cores / 2).max(1)));
    assert_eq!(job.plan().collective(), Collective::Pserver);
    let mut sum = job.buffer(1).unwrap();
    sum[0] = job.rank() as i32 + 1;
    job.allreduce(&mut sum, ReduceOp::Sum).unwrap();
    assert_eq!(*sum, [3]);
    job.finish().unwrap();
}

#[test]
fn ranks_in_user_namespaces_of_their_own_share_their_hosts_cores() {
    if is_rank() {
        return sum_without_shared_memory();
    }
    if run(&mut command("unshare --map-root-user true")).code != Some(0) {
        return skip_unavailable("this user may not make user namespaces");
    }
    let mut launcher = rowferry("run -n 2 -- unshare --map-root-user");
    let said = run(this_test_as_ranks(&mut launcher)).succeeded().stderr;
    assert!(said.contains("2 workers on 1 host") && said.contains("namespaces"), "{said}");
}

#[test]
fn auto_falls_back_where_a_ranks_descriptors_cannot_be_opened() {
    if is_rank() {
        // Rank 1 is as private as a setuid program, and rank 0 is no root who could ignore that.
        let none = CapabilitySet::empty();
        let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
        set_capabilities(None, sets).unwrap();
        if std::env::var("ROWFERRY_RANK").unwrap() == "1" {
            set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        }
        return sum_without_shared_memory();
    }
    let why = "has no shared memory: cannot map";
    let said = run(this_test_as_ranks(&mut rowferry("run -n 2 --servers 1 --"))).succeeded().stderr;
    assert!(said.contains(why), "{said}");
    run(this_test_as_ranks(&mut rowferry("run -n 2 --collective shm --")))
        .failed_with(&["`shm` was asked for", why]);
}

/// The limit is a file that the test mounts over the kernel's, so no real cgroup is changed.
#[test]
fn a_model_that_fits_the_host_but_not_the_cgroup_is_refused() {
    if run(&mut command("unshare --map-root-user --mount true")).code != Some(0) {
        return skip_unavailable("this user may not make mount namespaces");
    }
    let is_first_version = Path::new("/sys/fs/cgroup/memory").is_dir();
    let file = if is_first_version { "memory/memory.limit_in_bytes" } else { "memory.max" };
    let script = format!(
        "mount -t tmpfs tmpfs /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory; \
         echo 200000000 > {file}; exec \"$0\" \"$@\""
    );
    let mut limited = command("unshare --map-root-user --mount sh -ec");
    run(with_rowferry(limited.arg(script), "train --demo --hidden 4096,4096"))
        .failed_with(&["each worker would need about", "may use 0.2 GB"]);
}
