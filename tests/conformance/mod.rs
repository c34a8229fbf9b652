//! One suite of collective behaviour, run on every route by real processes.

mod faults;
mod values;

use std::process::Command;

use rowferry::{Job, ReduceOp, f16};

use crate::support::{
    Hosts, MPICH, OPEN_MPI, command, is_rank, rowferry, run, run_on_nccl, this_test_as_ranks,
};

/// Starts some ranks on one route.
pub struct Route {
    launch: Box<dyn Fn(usize) -> Command>,
    /// What the plan must say from three ranks on.
    plan: &'static str,
    max_ranks: usize,
}

fn route(plan: &'static str, launch: impl Fn(usize) -> Command + 'static) -> Option<Route> {
    Some(Route { launch: Box::new(launch), plan, max_ranks: 5 })
}

fn by_mpi(launcher: &'static str) -> Option<Route> {
    route("allreduce over MPI", move |ranks| {
        command(&format!("env ROWFERRY_COLLECTIVE=mpi {launcher} -n {ranks}"))
    })
}

/// On a machine with no GPU, this is a simulation.
fn by_nccl() -> Option<Route> {
    let launch = |ranks| run_on_nccl(ranks, "--collective nccl");
    route("allreduce over NCCL", launch).map(|route| Route { max_ranks: 3, ..route })
}

const TWO_LEVELS: &str = "shared memory within a host and MPI between hosts";
const FALLBACK: &str = "summed in slices on the parameter servers";

macro_rules! on_every_route {
    ($($name:ident => $route:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn gives_the_right_values_on_any_number_of_ranks() {
                right_values(|| $route);
            }

            #[test]
            fn turns_every_fault_into_an_error_that_names_the_ranks() {
                faults::check_all(|| $route);
            }

            #[test]
            #[ignore = "takes 9 GB of memory"]
            fn reduces_more_than_two_billion_elements() {
                huge(|| $route);
            }
        }
    )*};
}

on_every_route! {
    shared_memory => route("over shared memory", |ranks| rowferry(&format!("run -n {ranks} --")));
    fallback => route(FALLBACK, |ranks| {
        rowferry(&format!("run -n {ranks} --servers {} --collective pserver --", ranks % 3))
    });
    nccl => by_nccl();
    open_mpi => by_mpi(OPEN_MPI);
    mpich => by_mpi(MPICH);
    open_mpi_on_two_hosts => Hosts::create().and_then(|hosts| route(TWO_LEVELS, move |ranks| hosts.open_mpi(ranks)));
}

#[test]
fn ranks_that_are_threads_give_the_right_values() {
    std::thread::scope(|scope| {
        for rank in Job::builder().into_ranks(3).unwrap() {
            scope.spawn(|| {
                let job = rank.init().unwrap();
                values::check_all(&job);
                job.finish().unwrap();
            });
        }
    });
}

/// What each rank does. It prints the plan, so that the test can check the route.
pub fn check_values() {
    let job = Job::init().unwrap();
    values::check_all(&job);
    eprintln!("{}", job.plan());
    job.finish().unwrap();
}

fn right_values(route: impl FnOnce() -> Option<Route>) {
    if is_rank() {
        return check_values();
    }
    let Some(route) = route() else { return };
    for ranks in 1..=route.max_ranks {
        let finished = run(this_test_as_ranks(&mut (route.launch)(ranks))).succeeded();
        assert!(
            finished.stderr.contains(&format!("plan for {ranks} worker")),
            "{}",
            finished.stderr
        );
        assert!(ranks < 3 || finished.stderr.contains(route.plan), "{}", finished.stderr);
    }
}

fn huge(route: impl FnOnce() -> Option<Route>) {
    if is_rank() {
        let job = Job::init().unwrap();
        let pattern = |factor: usize| {
            (0..7).map(|at| f16::from_f32((at * factor) as f32)).collect::<Vec<_>>()
        };
        let mut data = pattern(job.rank() + 1).repeat(((1 << 31) + 5) / 7 + 1);
        job.allreduce(&mut data, ReduceOp::Sum).unwrap();
        let sums = pattern(3);
        assert!(data.chunks(7).all(|chunk| chunk == sums));
        return job.finish().unwrap();
    }
    let Some(route) = route() else { return };
    run(this_test_as_ranks(&mut (route.launch)(2))).succeeded();
}
