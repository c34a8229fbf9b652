//! `rowferry predict`, `eval` and `export`.

use std::io::ErrorKind;

use anyhow::Result;
use rowferry_ctr::export::{self, Format};
use rowferry_ctr::metrics::Scores;
use rowferry_ctr::trained::{Breakdown, GroupScores, Slice, TrainedModel};
use rowferry_ctr::{Error, ModelConfig};
use rowferry_dataset::{Purpose, Scan};

use crate::arguments::{Eval, Export, FormatName, Predict};
use crate::{print, say};

pub(crate) fn warn(warning: impl std::fmt::Display) {
    say(format_args!("warning: {warning}"));
}

pub(crate) fn predict(arguments: &Predict) -> Result<u8> {
    let config = ModelConfig::read(&arguments.model.model_dir)?;
    let mut columns = arguments.files.apply_to(config.columns.clone());
    columns.flags.keep = arguments.keep.iter().map(|name| ("--keep", name.clone())).collect();
    columns.flags.allow_unseen = arguments.allow_unseen.clone();
    let scan = Scan::open(&arguments.data, &columns, Purpose::Predict)?;
    let model = TrainedModel::load(&arguments.model.folder_within(&arguments.memory)?, &config)?;
    for warning in model.judge(&scan)?.1 {
        warn(warning);
    }
    let ignored = match model.predict(&scan, &arguments.keep, &mut std::io::stdout().lock()) {
        // As after `| head`.
        Err(Error::Output(why)) if why.kind() == ErrorKind::BrokenPipe => return Ok(0),
        result => result?,
    };
    if let Some(report) = ignored.skipped.report() {
        warn(report);
    }
    if ignored.empty_rows > 0 {
        let count = ignored.empty_rows;
        warn(format_args!(
            "lines with only empty cells are not rows, so {count} got no score; match rows by --keep"
        ));
    }
    Ok(0)
}

pub(crate) fn evaluate(arguments: &Eval) -> Result<u8> {
    let config = ModelConfig::read(&arguments.model.model_dir)?;
    let mut columns = arguments.target.apply_to(arguments.files.apply_to(config.columns.clone()));
    columns.flags.needs_weight = arguments.target.weight.is_some();
    columns.flags.allow_unseen = arguments.allow_unseen.clone();
    let mut breakdown = Breakdown::new(arguments.group_by.clone(), &arguments.slice);
    columns.flags.keep = breakdown.columns();
    let scan = Scan::open(&arguments.data, &columns, Purpose::Evaluate)?;
    let model = TrainedModel::load(&arguments.model.folder_within(&arguments.memory)?, &config)?;
    let (fields, mut warnings) = model.judge(&scan)?;
    let (scores, ignored) = model.evaluate(&scan, &mut breakdown)?;
    if let Some(report) = ignored.skipped.report() {
        warnings.push(report);
    }
    for warning in &warnings {
        warn(warning);
    }
    let mut json = serde_json::to_value(&scores)?;
    json["skipped_rows"] = ignored.skipped.rows.into();
    json["fields"] = serde_json::to_value(fields)?;
    json["warnings"] = warnings.into();
    let mut lines = vec![describe(&scores, None)];
    let (groups, slices) = breakdown.finish();
    if let Some(groups) = groups {
        lines.push(describe_groups(&groups));
        json["group_by"] = serde_json::to_value(groups)?;
    }
    if !arguments.slice.is_empty() {
        lines.push(slice_table(&slices));
        json["slices"] = serde_json::to_value(slices)?;
    }
    print(if arguments.json { json.to_string() } else { lines.join("\n") }).map(|()| 0)
}

fn describe_groups(scores: &GroupScores) -> String {
    let GroupScores { column, groups, groups_without_auc, .. } = scores;
    match (scores.auc, scores.weighted_auc) {
        (Some(auc), Some(weighted)) => format!(
            "mean AUC {auc:.4} within {groups} groups by {column:?}, or {weighted:.4} weighted by their \
             rows; {groups_without_auc} more have only one label"
        ),
        _ => format!(
            "no AUC by {column:?}, because each of its {groups_without_auc} groups has only one label"
        ),
    }
}

fn slice_table(slices: &[Slice]) -> String {
    let mut text = format!(
        "{:>10} {:>8} {:>8} {:>9} {:>16}  slice",
        "rows", "AUC", "logloss", "positive", "predicted/actual"
    );
    for Slice { column, value, scores } in slices {
        let figures =
            [scores.auc, scores.logloss, scores.positive_rate, scores.predicted_over_actual];
        let [auc, loss, rate, ratio] =
            figures.map(|it| it.map_or("-".to_owned(), |it| format!("{it:.4}")));
        let (rows, column) = (scores.test_rows, column.escape_debug());
        text +=
            &format!("\n{rows:>10} {auc:>8} {loss:>8} {rate:>9} {ratio:>16}  {column} = {value:?}");
    }
    text
}

pub(crate) fn export(arguments: &Export) -> Result<u8> {
    let format = match arguments.format {
        FormatName::Parquet => Format::Parquet,
        FormatName::Onnx => Format::Onnx,
    };
    print(export::export(&arguments.model.folder(), format, &arguments.out_dir)?).map(|()| 0)
}

pub(crate) fn describe(scores: &Scores, best_auc: Option<f64>) -> String {
    let (Some(logloss), Some(constant)) = (scores.logloss, scores.constant_logloss) else {
        return "no scores, because no row was held out or has any weight; pass --test FILE"
            .to_owned();
    };
    let loss = format!("logloss {logloss:.4} (constant baseline {constant:.4})");
    let rows = scores.test_rows;
    let best = best_auc.map(|best| format!(" (best possible {best:.4})")).unwrap_or_default();
    match (scores.auc, scores.predicted_over_actual) {
        (Some(auc), Some(ratio)) => {
            format!("AUC {auc:.4}{best}, {loss}, predicted/actual {ratio:.3} on {rows} test rows")
        }
        _ => format!(
            "{loss} on {rows} test rows; no AUC, because they all have one label (see --label and --positive)"
        ),
    }
}
