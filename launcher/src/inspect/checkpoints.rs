//! `rowferry inspect` on checkpoints.

use std::path::Path;

use anyhow::Result;
use bytesize::ByteSize;
use rowferry::internal::inspect::{InspectedTable, Inspection, inspect};

use crate::print;

/// The exit status is 1 if any checkpoint is damaged.
pub(super) fn run(path: &Path, is_json: bool) -> Result<u8> {
    let found = inspect(path)?;
    for checkpoint in &found {
        print(if is_json { serde_json::to_string(checkpoint)? } else { describe(checkpoint) })?;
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
        let plural = if *shards == 1 { "" } else { "s" };
        lines.push(format!("  table {name:?}: {rows} rows of width {width}, {optimizer}, {bytes} from {shards} shard{plural}"));
    }
    lines.push(format!("  dense: {dense_weights} weights"));
    lines.join("\n")
}
