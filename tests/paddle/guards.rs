//! What aborts Paddle's server, and configs that are wrong.

use rowferry::paddle::{Scope, save};
use rowferry::{Tensor, Variable};
use rowferry_paddle::variable_of;
use rowferry_serialization::bytes_of;
use rowferry_serialization::sendrecv::VariableMessage;
use serde_json::{Value, json};

use super::{Server, floats, named, small};
use crate::support::{rowferry, run};

fn rows(name: &str, ids: &[i64], value: f32) -> VariableMessage {
    let dims = vec![ids.len() as i64, 2];
    let serialized = bytes_of(vec![value; 2 * ids.len()]);
    VariableMessage {
        r#type: 1,
        data_type: 5,
        dims,
        serialized,
        rows: bytes_of(ids.to_vec()),
        ..named(name)
    }
}

fn prefetch(table: &str, ids: &[i64]) -> VariableMessage {
    let dims = vec![ids.len() as i64, 1];
    let serialized = bytes_of(ids.to_vec());
    VariableMessage { data_type: 3, dims, serialized, table_name: table.to_owned(), ..named("in") }
}

#[test]
fn bad_calls_are_refused_by_name_and_change_nothing() {
    let server = Server::start(&small("async", 1));
    let raw = server.raw();
    let good = rows("emb@GRAD", &[1], 0.5);
    let cases = [
        ("PrefetchVariable", prefetch("emb", &[0, 4]), "id 4 is out of range"),
        ("PrefetchVariable", prefetch("emb", &[-1]), "id -1 is out of range"),
        ("PrefetchVariable", prefetch("other", &[0]), "no variable other"),
        ("PrefetchVariable", prefetch("", &[0]), "no distributed table"),
        ("GetVariable", named("other"), "no variable other"),
        ("SendVariable", rows("emb@GRAD", &[0, 1 << 32], 1.0), "id 4294967296 is out of range"),
        ("SendVariable", rows("emb@GRAD", &[0], f32::NAN), "holds NaN"),
        ("SendVariable", rows("other@GRAD", &[0], 1.0), "no variable other"),
        ("SendVariable", rows("w@GRAD", &[0], 1.0), "must be 1 rows of 1"),
        ("SendVariable", rows("emb", &[0], 1.0), "neither a gradient"),
        ("SendVariable", rows("emb@GRAD.trainer_0", &[0], 1.0), "mode async"),
        ("SendVariable", rows("emb.delta", &[0], 1.0), "mode async"),
        ("SendVariable", VariableMessage { data_type: 77, ..good.clone() }, "data type 77"),
        ("SendVariable", VariableMessage { data_type: 2, ..good.clone() }, "i32"),
        ("SendVariable", VariableMessage { r#type: 2, ..good.clone() }, "variable type 2"),
        ("SendVariable", VariableMessage { dims: vec![1 << 40, 2], ..good.clone() }, "record 9"),
        ("DistributeNotify", named("@LR_DECAY_COUNTER@"), "cannot decay"),
    ];
    for (method, message, phrase) in cases {
        let said = raw.call(method, message).unwrap_err();
        assert!(said.contains(phrase), "{said}");
    }
    raw.call("SendVariable", good).unwrap();
    assert_eq!(raw.peek("emb"), [1.0, 1.0, 0.5, 0.5, 1.0, 1.0, 1.0, 1.0]);

    let of_2018 = VariableMessage {
        table_name: "emb".into(),
        out_varname: "out".into(),
        ..rows("in", &[3, 1, 3], 9.0)
    };
    let reply = raw.call("PrefetchVariable", of_2018).unwrap();
    assert_eq!(reply.varname, "out");
    let Variable::Rows(found) = variable_of(reply).unwrap() else { panic!("the reply is dense") };
    assert_eq!(
        (found.ids(), found.values().as_slice().unwrap()),
        (&[3, 1, 3][..], &[1.0f32, 1.0, 0.5, 0.5, 1.0, 1.0][..])
    );

    raw.call("SendVariable", named("TERMINATE@RECV")).unwrap();
    server.process.finish().succeeded();
}

#[test]
fn a_lone_trainer_trains_and_so_does_the_next_job() {
    let server = Server::start(&small("sync", 1));
    for expected in [0.75, 0.5] {
        let mut client = server.client(0);
        let mut scope = Scope::new();
        scope.set("w@GRAD", Tensor::from_vec(&[2], vec![0.25f32; 2]).unwrap());
        client.fetch_barrier(&mut scope, &[]).and(client.send(0, &scope, "w@GRAD")).unwrap();
        client.batch_barrier();
        client.get(0, &mut scope, "w").and(client.complete()).unwrap();
        assert_eq!(floats(scope.get("w").unwrap()), [expected; 2]);
    }
}

#[test]
fn the_others_go_on_wherever_a_trainer_leaves() {
    // Trainer 0 makes this many of its calls. Each of its steps has a gradient of 3, and the other's of 1.
    for calls in 0..=8 {
        let server = Server::start(&small("sync", 2));
        let train = |trainer: u32, calls: usize| {
            let mut client = server.client(trainer);
            let mut scope = Scope::new();
            let name = format!("w@GRAD.trainer_{trainer}");
            scope.set(&name, Tensor::from_vec(&[2], vec![3.0 - 2.0 * trainer as f32; 2]).unwrap());
            for call in 0..calls {
                match call % 4 {
                    0 => client.get(0, &mut scope, "w").unwrap(),
                    1 => client.fetch_barrier(&mut scope, &[]).unwrap(),
                    2 => client.send(0, &scope, &name).unwrap(),
                    _ => client.batch_barrier(),
                }
            }
            client.complete().unwrap();
        };
        std::thread::scope(|threads| {
            threads.spawn(|| train(0, calls));
            train(1, 13);
        });
        let shared_steps = (calls / 4) as f32;
        assert_eq!(server.raw().peek("w"), [1.0 - 3.0 - shared_steps; 2], "after {calls} calls");
    }
}

#[test]
fn a_trainer_that_says_twice_that_it_leaves_has_left_once() {
    let server = Server::start(&small("sync", 2));
    for _ in 0..2 {
        server.raw().call("SendVariable", named("COMPLETE@RECV")).unwrap();
    }
    let mut client = server.client(1);
    client.fetch_barrier(&mut Scope::new(), &[]).unwrap();
    client.batch_barrier();
    client.complete().unwrap();
}

#[test]
fn in_geo_mode_each_trainer_gets_the_rows_that_anyone_has_changed() {
    let server = Server::start(&small("geo", 2));
    let raw = server.raw();
    let changed = |trainer_id| {
        let request = VariableMessage { trainer_id, table_name: "emb".into(), ..named("emb") };
        let Variable::Rows(rows) = variable_of(raw.call("GetVariable", request).unwrap()).unwrap()
        else {
            panic!("dense")
        };
        (rows.ids().to_vec(), floats(rows.into()))
    };
    raw.call("SendVariable", rows("emb.delta", &[3, 3], 0.5)).unwrap();
    assert_eq!(changed(0), (vec![3], vec![2.0; 2]));
    raw.call("SendVariable", rows("emb.delta", &[0], 4.0)).unwrap();
    assert_eq!(changed(1), (vec![0, 3], vec![5.0, 5.0, 2.0, 2.0]));
    assert_eq!([changed(0), changed(0)], [(vec![0], vec![5.0; 2]), (vec![], vec![])]);
}

#[test]
fn a_checkpoint_stays_in_its_folder_and_starts_the_next_server() {
    let mut config = small("async", 1);
    config["variables"][0]["default_prefetch_table"] = true.into();
    let server = Server::start(&config);
    let outside = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(&outside, server.folder.path().join("link")).unwrap();
    let raw = server.raw();
    let checkpoint = |path: &str| {
        raw.call(
            "CheckpointNotify",
            VariableMessage { out_varname: path.into(), ..named("SAVE@CHECKPOINTNOTIFY") },
        )
    };
    let sibling = format!("../{}", outside.path().file_name().unwrap().display());
    for folder in [outside.path().to_str().unwrap(), &sibling, "link", "link/new"] {
        assert!(
            checkpoint(&format!("{folder}/__lookup_table__/emb_0"))
                .unwrap_err()
                .contains("is not under")
        );
    }
    assert!(checkpoint("notes.txt").unwrap_err().contains("must be in a folder named"));
    assert_eq!(outside.path().read_dir().unwrap().count(), 0);

    raw.call("SendVariable", rows("emb@GRAD", &[2], 0.5))
        .and(checkpoint("model/__lookup_table__/emb_0"))
        .unwrap();
    let model = server.folder.path().join("model");
    save(model.join("w"), Tensor::from_vec(&[5], vec![0.0f32, 1.0, 2.0, 3.0, 4.0]).unwrap())
        .unwrap();
    config["initial_values"] = json!(model);
    let refused = |config: &Value, phrase: &str| {
        std::fs::write(model.join("config.json"), config.to_string()).unwrap();
        run(rowferry("serve --listen 127.0.0.1:0 --paddle").arg(model.join("config.json")))
            .failed_with(&[phrase]);
    };
    refused(&config, "has saved rows");
    config["variables"][1]["name"] = "w.block1".into();
    config["variables"][0]["file"] = "__lookup_table__/emb_0".into();
    refused(&config, "give this block its `first_row`");
    config["variables"][1] = json!({"name": "w.block1", "shape": [2], "first_row": 3});
    let next = Server::start(&config);
    let found = next.raw().call("PrefetchVariable", prefetch("", &[2, 0])).unwrap();
    assert_eq!(floats(variable_of(found).unwrap()), [0.5, 0.5, 1.0, 1.0]);
    assert_eq!(next.raw().peek("w.block1"), [3.0, 4.0]);
}

#[test]
fn a_wrong_config_or_an_open_address_is_refused_with_its_cause() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let serve = |address: &str, config: &Value| {
        std::fs::write(&file, config.to_string()).unwrap();
        run(rowferry(&format!("serve --listen {address} --paddle")).arg(file.path()))
    };
    serve("0.0.0.0:0", &small("sync", 2))
        .failed_with(&["no authentication", "--allow-unauthenticated"]);
    let cases = [
        ("/mode", json!("fast"), "unknown variant `fast`"),
        ("/trainers", json!(0), "`trainers` is 0"),
        ("/optimizer/type", json!("ftrl"), "unknown variant `ftrl`"),
        ("/optimizer/lr", json!(-1), "lr is -1"),
        ("/variables/1/name", json!("emb"), "listed twice"),
        ("/variables/1/shape", json!([0]), "its shape must be"),
        ("/variables/1/shape", json!([1 << 30, 1 << 20]), "use more servers"),
        ("/variables/1/init", json!(null), "needs a number as `init`"),
        ("/variables/1", json!({"name": "w", "shape": [1], "innit": 0}), "unknown field `innit`"),
        ("", json!({"version": 2, "mode": "geo", "trainers": 1, "variables": []}), "version is 2"),
    ];
    for (place, value, phrase) in cases {
        let mut config = small("sync", 2);
        *config.pointer_mut(place).unwrap() = value;
        serve("127.0.0.1:0", &config).failed_with(&[file.path().to_str().unwrap(), phrase]);
    }
}
