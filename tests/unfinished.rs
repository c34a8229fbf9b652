//! A run that did not finish is not taken for a model.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::support::{Finished, command, rowferry, run, workspace};
use crate::train::Log;

/// What each command that reads a model makes of it.
fn uses(model: &Path, data: &Path, flag: &str) -> [Finished; 4] {
    let model = model.display();
    let data = data.display();
    let to = TempDir::new().unwrap();
    [
        format!("predict {model} {data}"),
        format!("eval {model} {data}"),
        format!("export {model} {}", to.path().display()),
        format!("train {data} --init {model}"),
    ]
    .map(|words| run(&mut rowferry(&format!("{words} {flag}"))))
}

fn assert_opens(model: &Path, data: &Path, flag: &str) {
    for used in uses(model, data, flag) {
        used.succeeded();
    }
}

fn assert_is_unfinished(model: &Path, data: &Path, step: &str) {
    for used in uses(model, data, "") {
        assert_eq!(used.failed_with(&["did not finish", step, "--unfinished"]).stdout, "");
    }
    assert_opens(model, data, "--unfinished");
}

#[test]
fn a_model_opens_only_at_the_last_step_of_its_run_unless_asked() {
    let log = Log::of_24_steps();
    let folder = TempDir::new().unwrap();
    let out = folder.path();
    let data = log.path();
    run(&mut log.saving_to(out, "--model lr --checkpoint-every 8 --keep-checkpoints 3"))
        .succeeded();
    assert_opens(out, &data, "");
    // The checkpoint before those of the last step is at the end of an epoch, but not of the run.
    for number in [3, 4] {
        let rows = format!("checkpoint-00000{number}/table-0.shard-0-of-1.safetensors");
        fs::write(out.join(rows), "").unwrap();
    }
    assert_is_unfinished(out, &data, "step 16");

    let shorter = log.arguments().replace("--epochs 3", "--epochs 2");
    run(rowferry(&format!("{shorter} --model lr --resume --out")).arg(out)).succeeded();
    assert_opens(out, &data, "");
}

#[test]
fn a_folder_of_the_first_release_opens_if_its_run_finished() {
    let golden = workspace().join("tests/golden/model-v1");
    let folder = TempDir::new().unwrap();
    let model = folder.path();
    let data = folder.path().join("new.csv");
    run(command("cp -rT").arg(&golden).arg(model)).succeeded();
    let rows = fs::read_to_string(golden.join("rows.csv")).unwrap();
    let without_scores: Vec<&str> = rows.lines().map(|it| it.rsplit_once(',').unwrap().0).collect();
    fs::write(&data, without_scores.join("\n")).unwrap();
    assert_opens(model, &data, "");

    let metrics = fs::read_to_string(model.join("metrics.jsonl")).unwrap();
    let before_last: Vec<&str> = metrics.lines().take(4).collect();
    fs::write(model.join("metrics.jsonl"), before_last.join("\n")).unwrap();
    assert_is_unfinished(model, &data, "step 10");
    fs::remove_file(model.join("metrics.jsonl")).unwrap();
    assert_opens(model, &data, "");
}
