//! The keys and types of the JSON that the commands print and store. `tests/golden` has stored bytes.

use std::collections::BTreeSet;

use serde_json::{Deserializer, Value};

use super::assert_is_as_recorded;
use crate::serve::{Fleet, table};
use crate::support::{rowferry, run, workspace};

fn keys(path: &str, value: &Value) -> BTreeSet<String> {
    let kind = match value {
        Value::Object(fields) => {
            let of_field = |(key, value)| keys(&format!("{path}.{key}"), value);
            return fields.iter().flat_map(of_field).collect();
        }
        Value::Array(items) if !items.is_empty() => {
            return items.iter().flat_map(|item| keys(&format!("{path}[]"), item)).collect();
        }
        Value::Array(_) => "list",
        Value::Bool(_) => "bool",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Null => "null",
    };
    [format!("{path} {kind}")].into()
}

#[test]
fn the_json_is_as_recorded() {
    let folder = tempfile::tempdir().unwrap();
    let log = workspace().join("tests/golden/train-v1/log.csv");
    std::fs::copy(log, folder.path().join("log.csv")).unwrap();
    let printed = |arguments| run(rowferry(arguments).current_dir(&folder)).succeeded().stdout;
    let stored = |name| std::fs::read_to_string(folder.path().join("model").join(name)).unwrap();
    let fleet = Fleet::start(&[""]);
    let job = fleet.job();
    table(&job, "items", 1).unwrap();
    let texts = [
        ("tables list", fleet.tables("list --json").succeeded().stdout),
        (
            "train",
            printed("train log.csv --test log.csv --label click --hidden 4 --out model --json"),
        ),
        ("train", printed("train --demo --model lr --batch 65536 --json")),
        ("eval", printed("eval model log.csv --json --group-by click --slice click")),
        ("inspect DATA", printed("inspect log.csv --label click --json")),
        ("inspect MODEL_DIR", printed("inspect model --json")),
        ("bench allreduce", printed("bench allreduce -n 1 --json")),
        ("bench checkpoint", printed("bench checkpoint --size 1MB --json")),
        ("bench read", printed("bench read log.csv --label click --json")),
        ("bench rows", printed("bench rows --rows 1000 --dim 1 --steps 1 --json")),
        ("model.json", stored("model.json")),
        ("metrics.jsonl", stored("metrics.jsonl")),
        ("manifest.json", stored("checkpoint-000001/manifest.json")),
    ];
    let lines = texts.iter().flat_map(|(name, text)| {
        let first = Deserializer::from_str(text).into_iter().next().expect(name).unwrap();
        keys(&format!("{name}: "), &first)
    });
    assert_is_as_recorded("json.txt", lines);
}
