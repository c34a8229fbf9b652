//! Bytes that Paddle wrote: messages, saved files and whole conversations.

use std::io::{self, Read};

use prost::Message;
use prost::bytes::Buf;
use rowferry::paddle::{load_rows, load_tensor, save};
use rowferry::{DType, Variable};
use rowferry_paddle::{saved, variable_of};
use rowferry_serialization::sendrecv::VariableMessage;
use serde_json::{Value, json};

use super::{Server, assert_close, config_of, floats, golden, golden_json};

/// Gives at most so many bytes at a time.
struct Trickle<'a>(&'a [u8], usize);

impl Buf for Trickle<'_> {
    fn remaining(&self) -> usize {
        self.0.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.0[..self.0.len().min(self.1)]
    }

    fn advance(&mut self, count: usize) {
        self.0 = &self.0[count..];
    }
}

impl Read for Trickle<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.chunk().read(out).inspect(|&count| self.advance(count))
    }
}

fn assert_holds(variable: &Variable, expected: &Value, values: &Value) {
    let tensor = variable.values();
    match tensor.dtype() {
        DType::F32 => assert_eq!(
            floats(variable.clone()),
            serde_json::from_value::<Vec<f32>>(values.clone()).unwrap()
        ),
        DType::F64 => assert_eq!(json!(tensor.as_slice::<f64>().unwrap()), *values),
        DType::I32 => assert_eq!(json!(tensor.as_slice::<i32>().unwrap()), *values),
        DType::I64 => assert_eq!(json!(tensor.as_slice::<i64>().unwrap()), *values),
        _ => assert_eq!(json!(tensor.as_slice::<bool>().unwrap()), *values),
    }
    let (lod, rows, height) = match variable {
        Variable::Rows(rows) => (json!([]), json!(rows.ids()), json!(rows.height())),
        Variable::LoD(lists) => (json!(lists.lod()), Value::Null, Value::Null),
        _ => (json!([]), Value::Null, Value::Null),
    };
    assert_eq!(json!(tensor.shape()), expected["dims"]);
    assert_eq!((&lod, &rows), (expected.get("lod").unwrap_or(&json!([])), &expected["rows"]));
    assert_eq!(&height, expected.get("height").unwrap_or(&expected["slr_height"]));
}

#[test]
fn messages_decode_whole_and_byte_by_byte() {
    for expected in golden_json("messages.json").as_array().unwrap() {
        let bytes = std::fs::read(golden(expected["file"].as_str().unwrap())).unwrap();
        for step in [usize::MAX, 1] {
            let message = VariableMessage::decode(Trickle(&bytes, step)).unwrap();
            let names = ["varname", "out_varname", "table_name"]
                .map(|key| expected[key].as_str().unwrap_or(""));
            assert_eq!([&message.varname, &message.out_varname, &message.table_name], names);
            assert_eq!(message.trainer_id, expected["trainer_id"].as_i64().unwrap_or(0));
            if let Some(values) = expected.get("serialized") {
                assert_holds(&variable_of(message).unwrap(), expected, values);
            }
        }
    }
}

#[test]
fn saved_files_load_whole_and_byte_by_byte_and_are_written_alike() {
    let folder = tempfile::tempdir().unwrap();
    for mut expected in golden_json("saved.json").as_array().unwrap().clone() {
        let path = golden(expected["file"].as_str().unwrap());
        let copy = folder.path().join("copy");
        let bytes = std::fs::read(&path).unwrap();
        let count = expected["rows"].as_array().map(Vec::len);
        let read = |bytes, step| match count {
            Some(_) => saved::read_rows(Trickle(bytes, step)),
            None => saved::read_tensor(Trickle(bytes, step)),
        };
        if let Some(count) = count {
            expected["dims"][0] = count.into();
            expected["values"].as_array_mut().unwrap().truncate(4 * count);
        }
        let variable = read(&bytes, 1).unwrap();
        assert_holds(&variable, &expected, &expected["values"]);
        assert!((0..bytes.len()).all(|cut| read(&bytes[..cut], usize::MAX).is_err()), "{path:?}");

        save(&copy, variable.clone()).unwrap();
        let (own, other) = if count.is_some() {
            (load_rows(&copy), load_tensor(&path))
        } else {
            (load_tensor(&copy), load_rows(&path))
        };
        assert!(own.unwrap() == variable && other.is_err());
        assert!(count.is_some() || std::fs::read(&copy).unwrap() == bytes);
    }
}

#[test]
fn conversations_replay_with_equal_replies() {
    let conversations = [
        ("sync-sparse", "sparse", 0),
        ("sync-distributed", "distributed", 0),
        ("sync-sparse-server1", "sparse_two_servers", 1),
        ("sync-distributed-server1", "distributed_two_servers", 1),
    ];
    for (name, case, number) in conversations {
        let server = Server::start(&config_of(&golden_json("cases.json")[case], number));
        let raw = server.raw();
        let bytes = std::fs::read(golden(&format!("{name}.bin"))).unwrap();
        let calls: Vec<(String, [usize; 2], Option<[usize; 2]>)> =
            serde_json::from_value(golden_json(&format!("{name}.json"))).unwrap();
        let message = |[start, end]: [usize; 2]| {
            VariableMessage::decode(Trickle(&bytes[start..end], 1)).unwrap()
        };
        for (method, request, reply) in calls {
            let found = raw.call(&method, message(request)).unwrap();
            assert_eq!(found, reply.map(message).unwrap_or_default(), "{name} at {request:?}");
        }
        if name == "sync-distributed" {
            let by_id = |path| {
                let Variable::Rows(rows) = load_rows(path).unwrap() else { unreachable!() };
                json!(rows.to_dense().unwrap().as_slice::<f32>().unwrap())
            };
            let ours = by_id(server.folder.path().join("model/__lookup_table__/emb_0"));
            assert_close(&ours, &by_id(golden("saved-selected-rows.bin")));
        }
    }
}
