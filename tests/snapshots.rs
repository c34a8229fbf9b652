//! A server that is stopped comes back with its rows, and says when it has lost any.

use std::fs;

use rowferry::{Initializer, Job, Optimizer, Reader, Result, Table, WhenFull};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::serve::{Fleet, increment, table};
use crate::support::{
    OBJECT_STORE, Quirk, Running, command, rowferry, run, with_quirks, workspace,
};

fn start(root: &TempDir, names: &[&str]) -> Fleet {
    let flags = |name| format!("--checkpoint-root {} --name {name}", root.path().display());
    let flags: Vec<String> = names.iter().map(flags).collect();
    Fleet::start(&flags.iter().map(String::as_str).collect::<Vec<_>>())
}

fn train(fleet: &Fleet, steps: usize) -> Result<()> {
    let job = fleet.job();
    let table = table(&job, "w", 1)?;
    (0..steps).try_for_each(|_| increment(&job, &table, &[1, 2, 3]))?;
    job.finish()
}

fn rows(fleet: &Fleet) -> Vec<f32> {
    Reader::connect(&fleet.servers()).unwrap().lookup("w", &[1, 2, 3]).unwrap()
}

fn stop(fleet: Fleet) {
    for server in fleet.stop(Signal::TERM) {
        server.succeeded();
    }
}

fn adam(job: &Job, cap: u64) -> Table {
    let table = job.table("adam", 2).initializer(Initializer::constant(1.0));
    table.optimizer(Optimizer::adam(0.1)).max_memory(cap, WhenFull::Refuse).build().unwrap()
}

fn step(job: &Job, table: &Table, ids: &[u64], gradients: &[f32]) -> Vec<f32> {
    let rows = table.prefetch(ids).unwrap().wait().unwrap();
    let mut step = job.step(1.0).unwrap();
    step.rows(&rows, gradients).and_then(|()| step.commit(0.0)).unwrap();
    table.prefetch(&[0, 1]).unwrap().wait().unwrap().expand()
}

/// The third step, whose result in torch's SparseAdam needs the state and the count of the first two.
fn assert_adam_goes_on(fleet: &Fleet) {
    let job = fleet.job();
    let found = step(&job, &adam(&job, 1 << 20), &[0], &[-1.0, 1.0]);
    let expected = [0.859698, 0.936119, 0.925586, 1.074414];
    assert!(found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{found:?}");
}

#[test]
fn servers_that_share_a_root_each_come_back_with_their_rows_and_state() {
    let root = TempDir::new().unwrap();
    let fleet = start(&root, &["a", "b"]);
    // The cap that the table began with would not hold its rows.
    adam(&fleet.job(), 1000);
    let job = fleet.job();
    let table = adam(&job, 1 << 20);
    table.set(&(2..1002).collect::<Vec<_>>(), &[0.5; 2000]).unwrap();
    step(&job, &table, &[0, 0], &[1.0, 2.0, 3.0, -2.0]);
    step(&job, &table, &[1], &[0.5, -1.0]);
    job.finish().and_then(|()| train(&fleet, 2)).unwrap();
    let listed = fleet.tables("list --json").json();
    let twin =
        format!("serve --listen 127.0.0.1:0 --name a --checkpoint-root {}", root.path().display());
    for quirks in [&[][..], &OBJECT_STORE] {
        run(with_quirks(&mut rowferry(&twin), quirks)).failed_with(&["another server is using it"]);
    }
    stop(fleet);

    stop(start(&root, &["a", "b"]));
    let fleet = start(&root, &["a", "b"]);
    assert_eq!((fleet.tables("list --json").json(), rows(&fleet)), (listed, vec![2.0; 3]));
    assert_adam_goes_on(&fleet);
    fleet.tables("drop adam w").succeeded();
    stop(fleet);
    assert_eq!(fs::read_dir(&root).unwrap().count(), 0);
}

#[test]
fn a_server_finds_its_rows_by_its_port_also_on_an_object_store_and_after_a_failed_save() {
    let root = TempDir::new().unwrap();
    let serve = |address: &str, quirks: &[Quirk]| {
        let mut serve = rowferry(&format!("serve --listen {address} --checkpoint-root"));
        let server = Running::start(with_quirks(serve.arg(root.path()), quirks));
        let mut fleet = Fleet::start(&[]);
        fleet
            .addresses
            .push(server.wait_for("listening on").rsplit(' ').next().unwrap().to_owned());
        fleet.processes.push(server);
        fleet
    };
    let fleet = serve("127.0.0.1:0", &OBJECT_STORE);
    let address = fleet.addresses[0].clone();
    train(&fleet, 2).unwrap();
    stop(fleet);

    let fleet = serve(&address, &[Quirk::FailSync("table-0")]);
    train(&fleet, 1).unwrap();
    assert_eq!(rows(&fleet), [3.0; 3]);
    fleet.stop(Signal::TERM).remove(0).failed_with(&["cannot save", "lost rows"]);
    let fleet = serve(&address, &[]);
    fleet.processes[0].wait_for("last ended without saving");
    assert!(train(&fleet, 1).unwrap_err().to_string().contains("is back at step 2"));
    fleet.tables("accept w").succeeded();
    train(&fleet, 5).unwrap();
    assert_eq!(rows(&fleet), [7.0; 3]);
}

#[test]
fn a_crash_loses_nothing_of_an_idle_table_and_brings_no_dropped_one_back() {
    let root = TempDir::new().unwrap();
    let fleet = start(&root, &["a"]);
    train(&fleet, 2).unwrap();
    adam(&fleet.job(), 1000);
    stop(fleet);
    start(&root, &["a"]).tables("drop adam").succeeded();
    let fleet = start(&root, &["a"]);
    assert_eq!(fleet.tables("list --json").json().len(), 1);
    train(&fleet, 1).unwrap();
    assert_eq!(rows(&fleet), [3.0; 3]);
}

#[test]
fn shards_of_different_runs_are_refused_until_they_are_accepted() {
    let root = TempDir::new().unwrap();
    for names in [["a", "b"], ["c", "d"]] {
        let fleet = start(&root, &names);
        train(&fleet, 3).unwrap();
        stop(fleet);
    }
    for names in [["a", "d"], ["c", "new"]] {
        let fleet = start(&root, &names);
        let phrase = "does not have the same steps";
        assert!(train(&fleet, 1).unwrap_err().to_string().contains(phrase));
        assert!(
            fleet.tables("list --json").json()[0]["problem"].as_str().unwrap().contains(phrase)
        );
        fleet
            .tables(&format!("save {}", root.path().join("copy").display()))
            .failed_with(&[phrase]);
        fleet.tables("accept w").succeeded();
        train(&fleet, 1).unwrap();
    }
}

#[test]
fn the_old_rows_of_a_server_that_crashed_are_not_mixed_with_the_new_of_another() {
    let root = TempDir::new().unwrap();
    let fleet = start(&root, &["a", "b"]);
    train(&fleet, 2).unwrap();
    stop(fleet);
    let mut fleet = start(&root, &["a", "b"]);
    train(&fleet, 2).unwrap();
    drop(fleet.processes.pop());
    stop(fleet);

    // A clean stop does not make them any newer.
    stop(start(&root, &["b"]));
    let error = train(&start(&root, &["a", "b"]), 1).unwrap_err().to_string();
    assert!(error.contains("is back at step 2"), "{error}");
}

#[test]
fn a_server_with_no_root_logs_the_rows_that_it_evicts_and_loses() {
    let fleet = Fleet::start(&["--max-memory 1kB --when-full evict"]);
    let job = fleet.job();
    let table = table(&job, "w", 1).unwrap();
    for n in 0..10 {
        increment(&job, &table, &Vec::from_iter(n * 10..n * 10 + 10)).unwrap();
    }
    let said = fleet.stop(Signal::TERM).remove(0).succeeded().stderr;
    assert!(said.contains("evicted rows") && said.contains("lost rows"), "{said}");
}

/// A server took the first two steps of `assert_adam_goes_on`, and was stopped.
#[test]
fn the_golden_snapshot_of_version_1_loads_and_a_damaged_one_is_left_alone() {
    let copy = || {
        let root = TempDir::new().unwrap();
        run(command("cp -rT").arg(workspace().join("tests/golden/snapshot-v1")).arg(root.path()))
            .succeeded();
        root
    };
    let root = copy();
    assert_adam_goes_on(&start(&root, &["golden"]));

    type Damage = fn(Vec<u8>) -> Vec<u8>;
    let cases: [(&str, Damage, &str); 3] = [
        ("table-0.shard-0-of-1.safetensors", |it| [&it[..it.len() - 1], b"!"].concat(), "altered"),
        (
            "tables.json",
            |it| String::from_utf8(it).unwrap().replace("adam", "eve").into(),
            "altered",
        ),
        ("tables.json", |_| br#"{"rowferry_snapshot": 2}"#.into(), "upgrade rowferry"),
    ];
    for (name, damage, phrase) in cases {
        let root = copy();
        let file = root.path().join("server-golden/snapshot-000001").join(name);
        fs::write(&file, damage(fs::read(&file).unwrap())).unwrap();
        let mut serve = rowferry("serve --listen 127.0.0.1:0 --name golden --checkpoint-root");
        run(serve.arg(root.path())).failed_with(&[name, phrase]);
        assert!(file.exists());
    }
}
