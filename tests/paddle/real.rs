//! Real PaddlePaddle 1.8.5, against our server and beside its own.

use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use super::{Server, assert_close, config_of, golden_json};
use crate::examples::losses;
use crate::support::{Running, example, free_address, run, skip, workspace};

fn python() -> PathBuf {
    workspace().join(".venv/paddle/bin/python")
}

fn has_paddle() -> bool {
    if !python().exists() {
        skip("PaddlePaddle is not installed; scripts/install-test-tools needs micromamba for it");
    }
    python().exists()
}

fn paddle(script: &str, flags: &str) -> Command {
    let mut command = Command::new(python());
    command.arg(workspace().join("tests/paddle").join(script)).args(flags.split_whitespace());
    command
}

fn job(flags: &str) -> Running {
    Running::start(&mut paddle("job.py", flags))
}

/// What each trainer prints.
fn train(endpoints: &str, flags: &[String]) -> Value {
    let trainers: Vec<_> = flags
        .iter()
        .map(|flags| job(&format!("trainer --endpoints {endpoints} {flags}")))
        .collect();
    trainers.into_iter().map(printed).collect()
}

fn printed(process: Running) -> Value {
    serde_json::from_str(process.finish().succeeded().stdout.lines().last().unwrap()).unwrap()
}

fn endpoints(servers: &[Server]) -> String {
    servers.iter().map(|server| &*server.address).collect::<Vec<_>>().join(",")
}

/// Trains, saves, and has Paddle load what was saved.
fn reach_the_losses_of(name: &str) {
    let case = &golden_json("cases.json")[name];
    let servers: Vec<_> = (0..case["servers"].as_array().unwrap().len())
        .map(|at| Server::start(&config_of(case, at)))
        .collect();
    let words: Vec<Vec<String>> = serde_json::from_value(case["trainer_args"].clone()).unwrap();
    let is_saved = servers.len() == 1 && case["mode"] == "sync";
    let saving = if is_saved {
        format!("--folder {}", servers[0].folder.path().display())
    } else {
        String::new()
    };
    let flags: Vec<_> = words.iter().map(|words| format!("{} {saving}", words.join(" "))).collect();
    let results = train(&endpoints(&servers), &flags);
    let losses: Value =
        results.as_array().unwrap().iter().map(|result| result["losses"].clone()).collect();
    assert_close(&losses, &case["losses"]);
    assert_close(&results[0]["params"], &case["final_params"]);
    if is_saved {
        let request = rowferry_serialization::sendrecv::VariableMessage {
            r#type: 1,
            rows: rowferry_serialization::bytes_of((0..20u64).collect()),
            table_name: "emb".into(),
            ..Default::default()
        };
        let rows = rowferry_paddle::variable_of(
            servers[0].raw().call("PrefetchVariable", request).unwrap(),
        );
        let held = json!(super::floats(rows.unwrap()));
        assert_close(
            &printed(job(&format!("load {}", flags[0])))["table"],
            case.get("final_table").unwrap_or(&held),
        );
    }
}

#[test]
fn trainers_reach_their_losses_with_a_sparse_and_a_distributed_table() {
    if has_paddle() {
        reach_the_losses_of("sparse");
        reach_the_losses_of("distributed");
    }
}

#[test]
#[ignore = "starts Paddle 26 times"]
fn trainers_reach_the_losses_of_all_ten_cases() {
    if has_paddle() {
        for name in golden_json("cases.json").as_object().unwrap().keys() {
            reach_the_losses_of(name);
        }
    }
}

/// A job on Paddle's own servers, and then on ours with the config that the script writes. If it
/// `is_resumed`, ours save halfway, and new ones go on from there.
fn assert_moves_over(flags: &str, servers: usize, trainers: usize, is_resumed: bool) {
    let flags = format!("{flags} --trainers {trainers}");
    let of_trainers = |more: &str| {
        (0..trainers).map(|id| format!("{flags} --id {id} {more}")).collect::<Vec<_>>()
    };
    let theirs = (0..servers).map(|_| free_address()).collect::<Vec<_>>().join(",");
    let of_server = |id| format!("{flags} --endpoints {theirs} --id {id}");
    let running: Vec<_> =
        (0..servers).map(|id| job(&format!("pserver {}", of_server(id)))).collect();
    let mut expected = train(&theirs, &of_trainers(""));
    drop(running);

    let model = tempfile::tempdir().unwrap();
    let move_over = |more: &str| -> Vec<Server> {
        let start = |id| {
            let folder = tempfile::tempdir().unwrap();
            job(&format!("move {} {more} --folder {}", of_server(id), folder.path().display()))
                .finish()
                .succeeded();
            Server::with(
                &folder.path().join("config.json"),
                &format!("--checkpoint-root {}", model.path().display()),
            )
        };
        (0..servers).map(start).collect()
    };
    let mut ours = move_over("");
    let mut steps = "";
    if is_resumed {
        // The batches repeat after three steps.
        train(
            &endpoints(&ours),
            &of_trainers(&format!("--steps 6 --folder {}", model.path().display())),
        );
        ours = move_over(&format!("--saved {}", model.path().display()));
        steps = "--steps 4";
        for result in expected.as_array_mut().unwrap() {
            result["losses"].as_array_mut().unwrap().drain(..6);
        }
    }
    assert_close(&train(&endpoints(&ours), &of_trainers(steps)), &expected);
}

#[test]
#[ignore = "starts Paddle 12 times"]
fn a_split_model_with_random_weights_moves_over_and_resumes() {
    if has_paddle() {
        assert_moves_over("--random --optimizer adam --stride 205", 2, 2, true);
    }
}

#[test]
fn a_regularizer_is_refused() {
    if has_paddle() {
        job("move --endpoints 127.0.0.1:1 --optimizer decayed --folder unused")
            .finish()
            .failed_with(&["no regularizer"]);
    }
}

#[test]
#[ignore = "sleeps for 5 s, since Paddle has no call that waits for its exchange"]
fn a_geo_run_matches_paddles_own_server() {
    if has_paddle() {
        assert_moves_over("--geo --random", 1, 1, false);
    }
}

#[test]
#[ignore = "starts Paddle about 30 times"]
fn other_jobs_move_over() {
    if has_paddle() {
        assert_moves_over("--table distributed", 2, 2, true);
        assert_moves_over("--geo --random --stride 205", 2, 1, false);
        assert_moves_over("--async --random --optimizer adagrad", 1, 1, false);
        assert_moves_over("--random --optimizer momentum --table dense", 1, 2, false);
    }
}

#[test]
fn our_client_trains_alike_against_our_server_and_paddles() {
    let train = |address: &str| {
        let other = Running::start(Command::new(example("paddle")).args([address, "1"]));
        let own =
            losses(&run(Command::new(example("paddle")).args([address, "0"])).succeeded().stdout);
        other.finish().succeeded();
        own
    };
    let ours = train(&Server::from_file(&workspace().join("examples/paddle/config.json")).address);
    assert!(ours.len() == 5 && ours[0] > 1e-3 && ours[4] < 1e-8, "{ours:?}");
    if has_paddle() {
        let address = free_address();
        let _server = Running::start(&mut paddle("example_server.py", &address));
        assert_close(&json!(train(&address)), &json!(ours));
    }
}
