//! Servers that outlive their jobs, as their users and operators meet them.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rowferry::{ErrorKind, Initializer, Job, Optimizer, Reader, Result, Servers, Table};
use rustix::process::{Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use crate::support::{Finished, Running, command, rowferry, run, with_rowferry, workspace};
use crate::train::{Log, auc};

const SOON: Duration = Duration::from_secs(10);

pub struct Fleet {
    folder: TempDir,
    pub processes: Vec<Running>,
    pub addresses: Vec<String>,
}

impl Fleet {
    /// One server for each set of flags, all with a token in a file as Notepad saves it.
    pub fn start(flags: &[&str]) -> Self {
        let mut fleet =
            Self { folder: TempDir::new().unwrap(), processes: vec![], addresses: vec![] };
        std::fs::write(fleet.token_file(), "\u{feff}sesame\r\n").unwrap();
        for flags in flags {
            let mut serve =
                rowferry(&format!("serve --listen 127.0.0.1:0 --metrics 127.0.0.1:0 {flags}"));
            let process = Running::start(serve.arg("--token-file").arg(fleet.token_file()));
            fleet
                .addresses
                .push(process.wait_for("listening on").rsplit(' ').next().unwrap().to_owned());
            fleet.processes.push(process);
        }
        fleet
    }

    /// Starts a server that has ended again, at its address.
    pub fn restart(&mut self, server: usize, flags: &str) {
        let address = &self.addresses[server];
        let mut serve =
            rowferry(&format!("serve --listen {address} --metrics 127.0.0.1:0 {flags}"));
        let _ = waitid(
            WaitId::Pid(self.processes[server].pid()),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        );
        self.processes[server] = Running::start(serve.arg("--token-file").arg(self.token_file()));
        self.processes[server].wait_for("listening on");
    }

    pub fn token_file(&self) -> PathBuf {
        self.folder.path().join("token")
    }

    pub fn flags(&self) -> String {
        format!(
            "--connect {} --token-file {}",
            self.addresses.join(","),
            self.token_file().display()
        )
    }

    pub fn servers(&self) -> Servers {
        Servers::at(&self.addresses).token("sesame")
    }

    pub fn job(&self) -> Job {
        Job::builder().connect(self.servers()).init().unwrap()
    }

    /// Runs `rowferry tables`.
    pub fn tables(&self, words: &str) -> Finished {
        run(&mut rowferry(&format!("tables {words} {}", self.flags())))
    }

    /// Ends all the servers, and returns how each did.
    pub fn stop(self, signal: Signal) -> Vec<Finished> {
        for server in &self.processes {
            kill_process(server.pid(), signal).unwrap();
        }
        self.processes.into_iter().map(Running::finish).collect()
    }

    pub fn metrics(&self, server: usize) -> String {
        let line = self.processes[server].wait_for("metrics are at");
        let mut stream = TcpStream::connect(line.split('/').nth(2).unwrap()).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).unwrap();
        page
    }
}

pub fn table(job: &Job, name: &str, width: usize) -> Result<Table> {
    job.table(name, width)
        .initializer(Initializer::constant(0.0))
        .optimizer(Optimizer::sgd(1.0))
        .build()
}

/// Adds 1 to every value of these rows.
pub fn increment(job: &Job, table: &Table, ids: &[u64]) -> Result<()> {
    let rows = table.prefetch(ids)?.wait()?;
    let mut step = job.step(1.0)?;
    step.distinct_rows(&rows, |gradient| gradient.fill(-1.0))?;
    step.commit(0.0)?;
    job.flush()
}

pub fn python(script: &str) -> Command {
    let mut python = Command::new(workspace().join(".venv/bin/python"));
    python.arg(workspace().join(script));
    python
}

#[test]
fn training_on_running_servers_gives_the_same_digest() {
    let fleet = Fleet::start(&["", "", ""]);
    let log = Log::new();
    let flags = "-n 2 --model fm --min-count 2 --max-age 6";
    let inside = log.train(flags);
    let first = log.train(&format!("{flags} {}", fleet.flags()));
    assert_eq!((&first["digest"], &first["servers"]), (&inside["digest"], &3.into()));
    assert!(
        first["rows"].as_u64() < log.train("--model fm")["rows"].as_u64() && auc(&first) > 0.7,
        "{first}"
    );
    assert!(fleet.metrics(0).contains("\nrowferry_jobs 0\n"));

    let refused = |flags: String| run(&mut rowferry(&format!("{} {flags}", log.arguments())));
    refused(format!("{flags} --dim 8 {}", fleet.flags())).failed_with(&["width 17", "width 9"]);
    refused(format!("--connect {}", fleet.addresses.join(","))).failed_with(&["token is wrong"]);
    let fewer = fleet.flags().replace(&format!("{},", fleet.addresses[0]), "");
    refused(fewer).failed_with(&["of 3, not shard", "same order"]);
}

#[test]
fn a_later_job_carries_on_with_the_rows() {
    let fleet = Fleet::start(&["", ""]);
    for _ in 0..2 {
        let job = fleet.job();
        increment(&job, &table(&job, "w", 1).unwrap(), &[1, 2]).unwrap();
        job.finish().unwrap();
    }
    assert_eq!(Reader::connect(&fleet.servers()).unwrap().lookup("w", &[1, 2]).unwrap(), [2.0; 2]);
}

#[test]
fn a_table_cannot_be_declared_again_with_another_optimizer() {
    let fleet = Fleet::start(&[""]);
    table(&fleet.job(), "w", 2).unwrap();
    let job = fleet.job();
    let other = job
        .table("w", 2)
        .initializer(Initializer::constant(0.0))
        .optimizer(Optimizer::ftrl(1.0))
        .build();
    assert!(
        other
            .unwrap_err()
            .to_string()
            .contains("exists with SGD, but was declared again with FTRL")
    );
}

#[test]
fn a_reader_sees_whole_rows_while_a_job_trains_and_python_sees_the_same() {
    let fleet = Fleet::start(&["", ""]);
    let reader = Reader::connect(&fleet.servers()).unwrap();
    let job = fleet.job();
    let table = table(&job, "w", 64).unwrap();
    let ids = (0..2000).collect::<Vec<u64>>();
    std::thread::scope(|scope| {
        let training = scope.spawn(|| (0..100).try_for_each(|_| increment(&job, &table, &ids)));
        let mut newest = 0.0;
        while !training.is_finished() {
            let rows = reader.lookup("w", &ids).unwrap();
            assert!(rows.chunks(64).all(|row| row == [row[0]; 64]) && rows[0] >= newest);
            newest = rows[0];
        }
        training.join().unwrap().unwrap();
    });
    let ids = [3, 2500, u64::MAX, 1, 12_345];
    table.set(&ids[2..], &[[-7.0; 64], [0.5; 64], [2.0; 64]].concat()).unwrap();
    job.finish().unwrap();
    let expected = [100.0, 0.0, -7.0, 0.5, 2.0].map(|value| vec![value; 64]);
    assert_eq!(
        (reader.lookup("w", &ids).unwrap(), reader.width("w").unwrap()),
        (expected.concat(), 64)
    );
    assert!(reader.lookup("v", &[1]).unwrap_err().to_string().contains("they have [\"w\"]"));

    let mut script = python("examples/read_rows/read_rows.py");
    script.args(fleet.flags().split(' ')).arg("w").args(ids.map(|id| id.to_string()));
    assert_eq!(run(&mut script).json(), [serde_json::json!(expected)]);
}

#[test]
fn when_one_server_is_full_no_server_changes_a_row() {
    let fleet = Fleet::start(&["", "--max-memory 10kB"]);
    let job = fleet.job();
    let table = table(&job, "w", 1).unwrap();
    increment(&job, &table, &(0..100).collect::<Vec<_>>()).unwrap();
    let ids: Vec<u64> = (0..2000).collect();
    assert_eq!(increment(&job, &table, &ids).unwrap_err().kind(), ErrorKind::Full);
    let rows = Reader::connect(&fleet.servers()).unwrap().lookup("w", &ids).unwrap();
    assert_eq!(rows, [vec![1.0; 100], vec![0.0; 1900]].concat());
}

#[test]
fn a_server_that_evicts_stays_near_its_cap_as_ids_keep_coming() {
    let fleet = Fleet::start(&["--max-memory 32MiB --when-full evict"]);
    let job = fleet.job();
    let table = table(&job, "w", 64).unwrap();
    // 256 MB of rows in all.
    for step in 0..200 {
        increment(&job, &table, &(step * 5000..(step + 1) * 5000).collect::<Vec<_>>()).unwrap();
    }
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", fleet.processes[0].pid().as_raw_pid()))
            .unwrap();
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    assert!(
        kilobytes.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 64 << 10,
        "{kilobytes}"
    );
    assert!(table.summary().unwrap().rows > 100_000);
}

#[test]
fn metrics_show_a_waiting_rank_and_a_stop_wakes_it() {
    for stops_by_call in [false, true] {
        let mut fleet = Fleet::start(&[""]);
        let ranks = Job::builder().connect(fleet.servers()).into_ranks(2).unwrap();
        let jobs = ranks
            .into_iter()
            .map(|rank| std::thread::spawn(|| rank.init().unwrap()))
            .collect::<Vec<_>>();
        let jobs: Vec<Job> = jobs.into_iter().map(|thread| thread.join().unwrap()).collect();
        let table = table(&jobs[0], "say \"hi\"\n", 2).unwrap();
        table.set(&[1, 2, 3], &[0.0; 6]).unwrap();
        std::thread::scope(|scope| {
            let parked = scope.spawn(|| increment(&jobs[0], &table, &[1]));
            let waiting = |_| {
                std::thread::sleep(Duration::from_millis(10));
                Some(fleet.metrics(0)).filter(|page| page.contains("\nrowferry_waiting_ranks 1\n"))
            };
            let page = (0..1000).find_map(waiting).expect("no rank was seen waiting");
            let lines = [
                r#"rowferry_table_rows{table="say \"hi\"\n"} 3"#,
                r#"rowferry_table_bytes{table="say \"hi\"\n"} 102"#,
                r#"rowferry_call_seconds_count{method="Set"} 1"#,
            ];
            assert!(lines.iter().all(|line| page.contains(line)), "{page}");

            let server = fleet.processes.remove(0);
            if stops_by_call {
                run(python("tests/operate.py").args([&fleet.addresses[0], "sesame"])).succeeded();
            } else {
                kill_process(server.pid(), Signal::TERM).unwrap();
            }
            let log = server.finish_within(SOON).succeeded().stderr;
            assert!(
                log.contains("a job joined") && log.contains("stopped") && !log.contains("sesame"),
                "{log}"
            );
            assert!(parked.join().unwrap().unwrap_err().to_string().contains("shutting down"));
        });
    }
}

#[test]
fn tls_works_only_with_the_right_authority() {
    let folder = TempDir::new().unwrap();
    let openssl = |words: &str| {
        let common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        run(command(&format!("{common} {words}")).current_dir(&folder)).succeeded()
    };
    openssl("-subj /CN=ours -keyout ca.key -out ca.pem");
    openssl("-subj /CN=theirs -keyout other.key -out other.pem");
    openssl(
        "-subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    );
    let path = folder.path().display();
    let log = Log::new();
    let fleet = Fleet::start(&[&format!("--tls-cert {path}/cert.pem --tls-key {path}/key.pem")]);

    let flags = format!("-n 2 --model fm {}", fleet.flags());
    assert_eq!(
        log.train(&format!("{flags} --tls-ca {path}/ca.pem"))["digest"],
        log.train("-n 2 --model fm")["digest"]
    );
    let refused = |flags: String| run(&mut rowferry(&format!("{} {flags}", log.arguments())));
    refused(format!("{flags} --tls-ca {path}/other.pem")).failed_with(&["certificate"]);
    refused(flags).failed_with(&["TLS"]);
    let swapped =
        format!("serve --listen 127.0.0.1:0 --tls-cert {path}/key.pem --tls-key {path}/cert.pem");
    run(&mut rowferry(&swapped)).failed_with(&["--tls-cert"]);

    // Each message about a certificate that signs itself leads to the next, and the last works.
    let list = |extensions: &str| {
        openssl(&format!("-subj /CN=server -keyout own.key -out own.pem {extensions}"));
        let fleet = Fleet::start(&[&format!("--tls-cert {path}/own.pem --tls-key {path}/own.key")]);
        fleet.tables(&format!("list --tls-ca {path}/own.pem"))
    };
    let leaf = "-addext basicConstraints=CA:FALSE";
    list("").failed_with(&[leaf, "subjectAltName"]);
    list(leaf).failed_with(&["must name this host", "subjectAltName"]);
    list(&format!("{leaf} -addext subjectAltName=IP:127.0.0.1")).succeeded();
}

#[test]
fn listening_beyond_loopback_needs_a_token_or_the_flag() {
    run(&mut rowferry("serve --listen 0.0.0.0:0"))
        .failed_with(&["--token-file", "--allow-unauthenticated"]);
    run(&mut rowferry("serve --listen 127.0.0.1:0 --token-file /dev/null"))
        .failed_with(&["must hold one word"]);
    for flags in ["127.0.0.1:0", "0.0.0.0:0 --allow-unauthenticated"] {
        Running::start(&mut rowferry(&format!("serve --listen {flags}"))).wait_for("listening on");
    }
}

#[test]
fn the_rows_benchmark_runs_its_workload() {
    let record = run(&mut rowferry("bench rows --rows 1000000 --steps 1 --json")).json().remove(0);
    assert_eq!(
        (&record["workers"], &record["servers"], &record["dim"]),
        (&1.into(), &1.into(), &16.into())
    );
    // NumPy draws about 32000 distinct ids from the same law.
    assert!(record["distinct_ids"].as_u64().unwrap().abs_diff(32000) < 600, "{record}");
}

#[test]
fn a_killed_or_frozen_server_is_named_and_an_empty_replacement_is_refused() {
    for signal in [Signal::KILL, Signal::STOP] {
        let fleet = Fleet::start(&["", ""]);
        let job = fleet.job();
        let trained = table(&job, "w", 1).unwrap();
        for _ in 0..2 {
            increment(&job, &trained, &[1, 2, 3]).unwrap();
        }
        kill_process(fleet.processes[1].pid(), signal).unwrap();
        // A signal takes effect some time after it is sent, in which a step can still succeed.
        let has_effect = WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(fleet.processes[1].pid()), has_effect).unwrap();
        let start = std::time::Instant::now();
        let error = increment(&job, &trained, &[1, 2, 3]).unwrap_err().to_string();
        assert!(start.elapsed() < Duration::from_secs(if signal == Signal::KILL { 2 } else { 15 }));
        assert!(
            error.contains(&fleet.addresses[1]) && error.contains("cannot be reached"),
            "{error}"
        );

        let replacement = Fleet::start(&[""]);
        let servers = Servers::at([&fleet.addresses[0], &replacement.addresses[0]]).token("sesame");
        let next = Job::builder().connect(servers).init().unwrap();
        assert!(
            table(&next, "w", 1).unwrap_err().to_string().contains("restarted and lost its rows")
        );
    }
}

#[test]
fn a_mistyped_list_of_servers_or_a_tight_cap_can_be_put_right() {
    let fleet = Fleet::start(&[""]);
    let log = Log::of_24_steps();
    let train =
        |flags: String| run(&mut rowferry(&format!("{} --model fm {flags}", log.arguments())));
    let twice = fleet.flags().replace("--connect ", &format!("--connect {},", fleet.addresses[0]));
    train(twice).failed_with(&["same order"]);
    train(format!("--max-memory 20kB {}", fleet.flags())).failed_with(&["raise the cap"]);
    train(format!("--max-memory 20MB {}", fleet.flags())).succeeded();
}

#[test]
fn a_read_only_token_reads_rows_and_changes_nothing() {
    let folder = TempDir::new().unwrap();
    let root = folder.path().display();
    let file = folder.path().join("read");
    std::fs::write(&file, "peek").unwrap();
    let flags = format!("--read-token-file {} --checkpoint-root {root}", file.display());
    let fleet = Fleet::start(&[&flags]);
    let job = fleet.job();
    increment(&job, &table(&job, "w", 1).unwrap(), &[7]).and_then(|()| job.finish()).unwrap();

    let with_it = |words: &str| {
        let flags = format!("--connect {} --token-file {}", fleet.addresses[0], file.display());
        run(&mut rowferry(&format!("{words} {flags}")))
    };
    for words in ["tables drop w", &format!("tables save {root}/copy"), "train --demo"] {
        with_it(words).failed_with(&["read-only"]);
    }
    run(python("tests/operate.py").args([&fleet.addresses[0], "peek"])).failed_with(&["read-only"]);
    assert_eq!(with_it("tables list --json").json()[0]["rows"], 1);
    let reader = Reader::connect(&Servers::at(&fleet.addresses).token("peek")).unwrap();
    assert_eq!(reader.lookup("w", &[7]).unwrap(), [1.0]);

    let same = format!("serve --listen 127.0.0.1:0 {flags} --token-file {}", file.display());
    run(&mut rowferry(&same)).failed_with(&["the same token"]);
}

fn serve_with_few_files(files: usize) -> (Running, String) {
    let mut shell = command("sh -c");
    shell.arg(format!("ulimit -n {files}; exec \"$0\" \"$@\""));
    let server = Running::start(with_rowferry(&mut shell, "serve --listen 127.0.0.1:0"));
    let address = server.wait_for("listening on").rsplit(' ').next().unwrap().to_owned();
    (server, address)
}

fn connect_silently(address: &str, count: usize) -> Vec<TcpStream> {
    (0..count).map(|_| TcpStream::connect(address).unwrap()).collect()
}

/// In hundredths of a second.
fn cpu_time(process: &Running) -> u64 {
    let stat =
        std::fs::read_to_string(format!("/proc/{}/stat", process.pid().as_raw_pid())).unwrap();
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
fn silent_connections_make_room_and_are_dropped_and_a_server_out_of_files_does_not_spin() {
    // This one has so few files that even the silent connections that it allows use them up.
    let (starved, address) = serve_with_few_files(14);
    let _queued = connect_silently(&address, 14);
    starved.wait_for("cannot accept connections");

    let (server, address) = serve_with_few_files(128);
    let job = Job::builder().connect(Servers::at([&address])).init().unwrap();
    let table = table(&job, "w", 1).unwrap();
    let mut silent = connect_silently(&address, 200);
    run(&mut rowferry(&format!("tables list --connect {address}"))).succeeded();
    server.wait_for("do not authenticate");
    let mut newest = silent.pop().unwrap();
    newest.set_read_timeout(Some(3 * SOON)).unwrap();
    newest.read_to_end(&mut Vec::new()).unwrap();
    increment(&job, &table, &[1]).unwrap();
    // Spinning through those ten seconds would have taken most of a core.
    assert!(cpu_time(&starved) < 100, "{}", cpu_time(&starved));
}
