//! One suite of collective behaviour, run on every route by real processes.

mod values;

use rowferry::Job;

use crate::support::{is_rank, rowferry, run, this_test_as_ranks};

#[test]
fn shared_memory() {
    if is_rank() {
        let job = Job::init().unwrap();
        values::check_all(&job, true);
        return job.finish().unwrap();
    }
    for ranks in 1..=5 {
        run(this_test_as_ranks(&mut rowferry(&format!("run -n {ranks} --")))).succeeded();
    }
}
