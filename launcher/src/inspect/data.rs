//! `rowferry inspect` on data.

use anyhow::Result;
use bytesize::ByteSize;
use rowferry_ctr::card::{Card, Settings};
use rowferry_ctr::data::{Columns, Dataset, FieldKind};
use rowferry_ctr::memory::Estimate;
use serde_json::json;

use crate::arguments::Inspect;
use crate::{print, scoring};

/// The counts of rows, and how each column is read.
pub(crate) fn outline(data: &Dataset) -> String {
    let roles =
        data.columns().roles().into_iter().map(|(role, names)| format!("\n  {role:9}{names}"));
    format!(
        "{} rows to train on, {} to test on{}",
        data.train_rows(),
        data.test_rows(),
        roles.collect::<String>()
    )
}

pub(super) fn run(arguments: &Inspect) -> Result<u8> {
    let data = Dataset::open(&arguments.reading.source(&arguments.paths, Columns::default()))?;
    let profile = data.profile()?;
    let card = Card::new(&arguments.shape.over(Settings::default()), data.columns());
    let memory = Estimate::new(&card, &profile, data.train_rows());
    data.warnings()
        .into_iter()
        .chain(data.drift_warning(profile.test_weight))
        .for_each(scoring::warn);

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
    print(format_args!("{}\n\n{:>12}  column", outline(&data), "distinct ids"))?;
    for (field, distinct) in fields {
        let note = if field.kind() == FieldKind::Numeric { " (buckets)" } else { "" };
        print(format_args!("{distinct:12}  {}{note}", field.name().escape_debug()))?;
    }
    let [table, window, worker, total] =
        [memory.table, memory.window, memory.worker, memory.total].map(ByteSize);
    print(format_args!(
        "{:12}  in all\n\ntraining needs about {total}: {table} for the table, {window} to shuffle, and {worker} for each worker",
        profile.ids
    ))
    .map(|()| 0)
}
