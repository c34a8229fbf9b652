//! Jobs that want the same table.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::*;

fn job(cluster: &Cluster, job: u64, incarnation: u64, lease: Duration) -> Client {
    let caller = Some(Caller { job, incarnation });
    let name = format!("job {job}");
    let client =
        cluster.client_with(Settings { caller, name, lease: Some(lease), ..settings(0, 1) });
    client.join().wait().unwrap();
    client
}

fn declare(client: &Client, table: &proto::Table) -> Result<(), String> {
    client.declare(table.clone()).wait().map(drop).map_err(|error| error.to_string())
}

#[test]
fn heartbeats_keep_a_table_for_an_idle_job_and_a_silent_one_is_fenced_off() {
    let cluster = Cluster::start(2);
    let table = sgd_table(1, 1.0);
    let lease = Duration::from_secs(1);
    let first = job(&cluster, 1, 0, lease);
    let second = job(&cluster, 2, 0, lease);
    let is_running = Arc::new(AtomicBool::new(true));
    let flag = is_running.clone();
    first.keep_alive(move || flag.load(SeqCst));
    declare(&first, &table).unwrap();
    assert!(declare(&second, &table).unwrap_err().contains("in use by job 1"));

    is_running.store(false, SeqCst);
    // A heartbeat may be on its way.
    declare(&second, &table).or_else(|_| declare(&second, &table)).unwrap();
    push(&second, &table, 0.5, &[5], |_| 1.0).wait().unwrap();
    second.leave(true).wait().unwrap();
    let error = push(&first, &table, 0.5, &[5], |_| 1.0).wait().unwrap_err().to_string();
    assert!(error.contains("job 2 has changed table \"w\""), "{error}");
    assert_eq!(pull(&job(&cluster, 3, 0, lease), &table, &[5]).unwrap(), [[0.5]]);
}

#[test]
fn a_restart_takes_over_and_a_job_that_never_declared_cannot_slip_a_step_in() {
    let cluster = Cluster::start(1);
    let table = sgd_table(1, 1.0);
    let lease = Duration::from_secs(3600);
    declare(&job(&cluster, 1, 0, lease), &table).unwrap();
    let restarted = job(&cluster, 1, 1, lease);
    declare(&restarted, &table).unwrap();
    let error = push(&job(&cluster, 2, 0, lease), &table, 0.5, &[5], |_| 1.0).wait().unwrap_err();
    assert!(error.to_string().contains("in use by job 1"), "{error}");
    assert_eq!(pull(&restarted, &table, &[5]).unwrap(), [[1.0]]);
}

#[test]
fn of_jobs_that_start_together_exactly_one_gets_the_table() {
    let cluster = Cluster::start(3);
    let table = sgd_table(1, 1.0);
    let jobs: Vec<Client> =
        (1..=8).map(|id| job(&cluster, id, 0, Duration::from_secs(5))).collect();
    for job in &jobs {
        job.keep_alive(|| true);
    }
    let declared: Vec<_> = jobs.iter().map(|job| job.declare((*table).clone())).collect();
    assert_eq!(declared.into_iter().filter_map(|pending| pending.wait().ok()).count(), 1);
}
