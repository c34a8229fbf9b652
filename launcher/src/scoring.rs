//! `rowferry predict`, `eval` and `export`.

use std::io::ErrorKind;

use anyhow::Result;
use rowferry_ctr::Error;
use rowferry_ctr::card::Card;
use rowferry_ctr::data::{Columns, Purpose, Scan};
use rowferry_ctr::metrics::Scores;
use rowferry_ctr::trained::Trained;

use crate::arguments::{Eval, Export, Predict};
use crate::{print, say};

pub(crate) fn warn(warning: impl std::fmt::Display) {
    say(format_args!("warning: {warning}"));
}

pub(crate) fn predict(arguments: &Predict) -> Result<u8> {
    let card = Card::read(&arguments.model.model_dir)?;
    let columns =
        Columns { keep: arguments.keep.clone(), ..arguments.files.over(card.columns.clone()) };
    let scan = Scan::open(&arguments.data, &columns, Purpose::Predict)?;
    scan.warnings().for_each(warn);
    let write =
        |model: &mut Trained| model.predict(&scan, &arguments.keep, &mut std::io::stdout().lock());
    let omissions = match Trained::with(&arguments.model.folder(), &card, write) {
        // As after `| head`.
        Err(Error::Output(why)) if why.kind() == ErrorKind::BrokenPipe => return Ok(0),
        outcome => outcome?,
    };
    omissions.skipped.report().into_iter().for_each(warn);
    if omissions.empty_rows > 0 {
        let count = omissions.empty_rows;
        warn(format_args!(
            "lines with only empty cells are no rows, so {count} got no line; match rows by --keep"
        ));
    }
    Ok(0)
}

pub(crate) fn evaluate(arguments: &Eval) -> Result<u8> {
    let card = Card::read(&arguments.model.model_dir)?;
    let mut columns = arguments.outcome.over(arguments.files.over(card.columns.clone()));
    columns.needs_weight = arguments.outcome.weight.is_some();
    let scan = Scan::open(&arguments.data, &columns, Purpose::Evaluate)?;
    scan.warnings().for_each(warn);
    let (scores, omissions) =
        Trained::with(&arguments.model.folder(), &card, |model| model.evaluate(&scan))?;
    omissions.skipped.report().into_iter().for_each(warn);
    let mut json = serde_json::to_value(&scores)?;
    json["skipped_rows"] = omissions.skipped.rows.into();
    print(if arguments.json { json.to_string() } else { in_words(&scores, None) }).map(|()| 0)
}

pub(crate) fn export(arguments: &Export) -> Result<u8> {
    let card = Card::read(&arguments.model.model_dir)?;
    let rows =
        Trained::with(&arguments.model.folder(), &card, |model| model.export(&arguments.out_dir))?;
    print(format_args!(
        "wrote the dense weights and {rows} rows to {}",
        arguments.out_dir.display()
    ))
    .map(|()| 0)
}

pub(crate) fn in_words(scores: &Scores, best_auc: Option<f64>) -> String {
    let (Some(logloss), Some(constant)) = (scores.logloss, scores.constant_logloss) else {
        return "no scores, because no row was held out or has any weight; pass --test FILE"
            .to_owned();
    };
    let (loss, rows) =
        (format!("logloss {logloss:.4} (a constant guess has {constant:.4})"), scores.test_rows);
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
