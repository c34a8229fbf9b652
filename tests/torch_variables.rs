//! `rowferry run` sets the variables that `torchrun` would, and is not misled by them itself.

use std::collections::BTreeSet;
use std::net::TcpListener;

use rowferry::{Collective, Job};

use crate::support::{MPICH, OPEN_MPI, is_rank, rowferry, run, this_test_as_ranks};

#[test]
fn every_rank_has_them_directly_and_through_either_mpirun() {
    if is_rank() {
        let job = Job::init().unwrap();
        let read = |name| std::env::var(name).unwrap();
        let found = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"].map(read);
        assert_eq!(found, [job.rank(), job.local_rank(), 2, 2].map(|number| number.to_string()));
        let wanted: Collective = read("ROWFERRY_COLLECTIVE").parse().unwrap();
        assert_eq!(job.plan().collective(), wanted);

        let address = format!("{}:{}", read("MASTER_ADDR"), read("MASTER_PORT"));
        let _listener = (job.rank() == 0).then(|| TcpListener::bind(&address).unwrap());
        job.barrier().unwrap();
        std::net::TcpStream::connect(address).unwrap();
        return job.finish().unwrap();
    }
    for (route, mpirun) in [("shm", OPEN_MPI), ("mpi", OPEN_MPI), ("mpi", MPICH)] {
        let mut launcher = rowferry(&format!("run -n 2 --servers 1 --collective {route} --"));
        // As a container platform sets them.
        launcher.envs([("RANK", "0"), ("WORLD_SIZE", "1"), ("MASTER_PORT", "none")]);
        run(this_test_as_ranks(launcher.env("ROWFERRY_MPIRUN", mpirun))).succeeded();
    }
}

#[test]
fn each_restart_has_another_port() {
    let script = "echo $MASTER_PORT; [ $ROWFERRY_RESTARTS = 1 ]";
    let output = run(rowferry("run --max-restarts 1 -- sh -c").arg(script)).succeeded().stdout;
    assert_eq!(output.lines().collect::<BTreeSet<_>>().len(), 2, "{output}");
}
