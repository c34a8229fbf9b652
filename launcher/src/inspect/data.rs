//! `rowferry inspect` on data.

use anyhow::Result;
use bytesize::ByteSize;
use rowferry_ctr::memory::Estimate;
use rowferry_ctr::{ModelConfig, Settings};
use rowferry_dataset::{Columns, Dataset, FieldKind};
use serde_json::json;

use crate::arguments::Inspect;
use crate::{print, scoring};

/// The counts of rows, and how each column is read.
pub(crate) fn summary(data: &Dataset) -> String {
    let mut text =
        format!("{} rows to train on, {} to test on", data.train_rows(), data.test_rows());
    for (role, names) in data.columns().roles() {
        text += &format!("\n  {role:9}{names}");
    }
    text
}

pub(super) fn run(arguments: &Inspect) -> Result<u8> {
    let data = Dataset::open(&arguments.reading.source(&arguments.paths, Columns::default()))?;
    let profile = data.profile()?;
    let config = ModelConfig::new(&arguments.shape.apply_to(Settings::default()), data.columns());
    let memory = Estimate::new(&config, &profile, data.train_rows());
    for warning in data.warnings() {
        scoring::warn(warning);
    }
    if let Some(warning) = data.drift_warning(profile.test_weight) {
        scoring::warn(warning);
    }

    let fields = data.fields().iter().zip(&profile.distinct);
    if arguments.json {
        let fields = fields.map(|(field, distinct)| json!({"name": field.name(), "kind": field.kind(), "distinct": distinct}));
        return print(json!({
            "train_rows": data.train_rows(),
            "test_rows": data.test_rows(),
            "skipped_rows": data.skipped_rows(),
            "fields": fields.collect::<Vec<_>>(),
            "rows": profile.ids,
            "bytes": memory,
        }))
        .map(|()| 0);
    }
    print(format_args!("{}\n\n{:>12}  column", summary(&data), "distinct ids"))?;
    for (field, distinct) in fields {
        let note = if field.kind() == FieldKind::Numeric { " (buckets)" } else { "" };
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
