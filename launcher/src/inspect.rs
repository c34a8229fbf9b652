//! `rowferry inspect`, on data or on checkpoints.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use rowferry::internal::inspect::{InspectedTable, Inspection, inspect};
use rowferry_cluster::count;
use rowferry_ctr::ModelConfig;
use rowferry_ctr::memory::Estimate;
use rowferry_dataset::{Alone, Columns, Dataset};
use serde_json::json;

use crate::arguments::Inspect;
use crate::{print, print_as, scoring};

pub(crate) fn run(arguments: &Inspect) -> Result<u8> {
    match &arguments.paths[..] {
        [path] if holds_checkpoints(path) => show_checkpoints(path, arguments.json),
        _ => show_data(arguments),
    }
}

/// Whether it is a job's folder or one of its checkpoints, whole or not.
fn holds_checkpoints(path: &Path) -> bool {
    let is_marker = |name: &OsStr| {
        name == "lock"
            || name == "dense.safetensors"
            || name.to_string_lossy().starts_with("checkpoint-")
    };
    if path.is_dir() && path.file_name().is_some_and(is_marker) {
        return true;
    }
    path.read_dir()
        .is_ok_and(|entries| entries.flatten().any(|entry| is_marker(&entry.file_name())))
}

/// The exit status is 1 if any checkpoint is damaged.
fn show_checkpoints(path: &Path, is_json: bool) -> Result<u8> {
    let found = inspect(path)?;
    for checkpoint in &found {
        print_as(is_json, checkpoint, describe(checkpoint))?;
    }
    Ok(found.iter().any(|checkpoint| !checkpoint.verified).into())
}

fn describe(checkpoint: &Inspection) -> String {
    let Inspection { name, step, base, bytes, tables, dense_weights, problem, .. } = checkpoint;
    let status =
        problem.as_ref().map_or("verifies".to_owned(), |why| format!("does not verify: {why}"));
    let Some(step) = step else { return format!("{name}: {status}") };
    let kind = base.as_ref().map_or("full".to_owned(), |base| format!("changes since {base}"));
    let mut lines = vec![format!("{name}: step {step}, {kind}, {}, {status}", ByteSize(*bytes))];
    for InspectedTable { name, width, optimizer, rows, shards, bytes } in tables {
        let bytes = ByteSize(*bytes);
        let shards = count(*shards, "shard");
        lines.push(format!(
            "  table {name:?}: {rows} rows of width {width}, {optimizer}, {bytes} from {shards}"
        ));
    }
    lines.push(format!("  dense: {dense_weights} weights"));
    lines.join("\n")
}

/// The counts of rows, and how each column is read.
pub(crate) fn summary(data: &Dataset) -> String {
    let mut text =
        format!("{} rows to train on, {} to test on", data.train_rows(), data.test_rows());
    for (role, names) in data.columns().roles() {
        text += &format!("\n  {role:15}{names}");
    }
    text
}

fn show_data(arguments: &Inspect) -> Result<u8> {
    let data =
        Dataset::open(&arguments.reading.source(&arguments.paths, Columns::default())?, &Alone)?;
    let profile = data.profile()?;
    let config = ModelConfig::new(&arguments.shape.choices().for_data(&data), data.columns());
    let memory = Estimate::new(&config, &profile, data.train_rows());
    let mut warnings = data.warnings();
    if let Some(warning) = data.drift_warning(profile.test_weight) {
        warnings.push(warning);
    }
    warnings.extend(memory.advice(rowferry_pserver::usable_memory(), profile.ids));
    for warning in &warnings {
        scoring::warn(warning);
    }

    let fields = data.fields().iter().zip(&profile.distinct);
    if arguments.json {
        let fields = fields.map(|(field, distinct)| {
            let kind = match field.kind() {
                kind if kind.is_bucketed() => "numeric",
                kind if kind.is_list() => "multi",
                _ => "id",
            };
            json!({"name": field.name(), "type": field.kind(), "kind": kind, "distinct": distinct})
        });
        return print(json!({
            "train_rows": data.train_rows(),
            "test_rows": data.test_rows(),
            "skipped_rows": data.skipped_rows(),
            "fields": fields.collect::<Vec<_>>(),
            "rows": profile.ids,
            "bytes": memory,
            "warnings": warnings,
        }))
        .map(|()| 0);
    }
    print(format_args!("{}\n\n{:>12}  column", summary(&data), "distinct ids"))?;
    for (field, distinct) in fields {
        let note = if field.kind().is_bucketed() { " (buckets)" } else { "" };
        print(format_args!("{distinct:12}  {}{note}", field.name().escape_debug()))?;
    }
    let [table, window, worker, total] =
        [memory.table, memory.window, memory.worker, memory.total].map(ByteSize);
    print(format_args!(
        "{:12}  total\n\ntraining needs about {total}: {table} for the table, {window} for the shuffle buffer, and {worker} for each worker",
        profile.ids
    ))
    .map(|()| 0)
}
