//! `report.html`: one page with no script, which loads nothing else.

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::{Series, chart};
use super::history::{Epoch, Phase};
use super::{Report, Run};
use crate::memory::table_bytes;
use crate::metrics::Ranking;

pub(super) const FILE: &str = "report.html";
const MOST_POINTS: usize = 500;

fn figure(value: Option<f64>, decimals: usize) -> String {
    value.map_or("none".to_owned(), |value| format!("{value:.decimals$}"))
}

pub(super) fn render(run: &Run, report: &Report, ranking: &Ranking) -> String {
    let (scores, epochs) = (&report.scores, &run.history.epochs);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "rowferry training report" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "Training report" }
                p {
                    (run.data.train_rows()) " training rows and " (scores.test_rows) " test rows; "
                    (report.steps) " steps at " (report.examples_per_second) " examples/s."
                }
                @for warning in &run.warnings { p.warning { "Warning: " (warning) } }
                div.grid3.headline {
                    div { b { (figure(scores.auc, 4)) } "AUC; a guess has 0.5" }
                    div { b { (figure(scores.logloss, 4)) } "logloss; a constant guess has " (figure(scores.constant_logloss, 4)) }
                    div { b { (figure(scores.predicted_over_actual, 3)) } "predicted over actual rate; 1 is right" }
                }
                div.grid3 { (loss_chart(epochs, scores.constant_logloss)) (test_charts(ranking)) }
                h2 { "Epochs" }
                (epoch_table(epochs))
                h2 { "Where a step's time went" }
                (time_table(epochs))
                h2 { "Sizes" }
                (size_table(run, report.rows))
                h2 { "Plan" }
                pre { (run.job.plan()) }
                div.grid3 {
                    section { h2 { "Columns" } (pairs(&run.card.columns.roles())) }
                    section { h2 { "Settings" } (pairs(&run.card.settings.flags())) }
                }
            }
        }
    };
    page.into_string()
}

fn guide(name: &'static str, points: Vec<[f64; 2]>) -> Series {
    Series { class: "guide", name, points, has_dots: false }
}

fn loss_chart(epochs: &[Epoch], constant: Option<f64>) -> Markup {
    let losses: Vec<_> = epochs.iter().flat_map(|epoch| &epoch.losses).collect();
    let mean = |run: &[&(u64, f64)]| {
        [
            run[run.len() - 1].0 as f64,
            run.iter().map(|point| point.1).sum::<f64>() / run.len() as f64,
        ]
    };
    let points: Vec<_> =
        losses.chunks(losses.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect();
    let tests = epochs.iter().filter_map(|epoch| Some([epoch.step as f64, epoch.scores.logloss?]));
    let ends = [0.0, epochs.last().map_or(0.0, |epoch| epoch.step as f64)];
    let series = [
        guide(
            "constant guess",
            constant.iter().flat_map(|&loss| ends.map(|step| [step, loss])).collect(),
        ),
        Series { class: "main", name: "training", has_dots: points.len() == 1, points },
        Series { class: "second", name: "test", points: tests.collect(), has_dots: true },
    ];
    chart("Loss", ["step", "logloss"], &series)
}

fn test_charts(ranking: &Ranking) -> Markup {
    let tenths = ranking.calibration();
    let highest = tenths.as_flattened().iter().copied().fold(0.0, f64::max);
    let roc = Series { class: "main", name: "model", points: ranking.roc(), has_dots: false };
    let tenths =
        Series { class: "main", name: "tenths of the test rows", points: tenths, has_dots: true };
    html! {
        (chart("ROC", ["false positive rate", "true positive rate"], &[guide("guess", vec![[0.0; 2], [1.0; 2]]), roc]))
        (chart("Calibration", ["mean score", "actual rate"], &[guide("right", vec![[0.0; 2], [highest; 2]]), tenths]))
    }
}

fn epoch_table(epochs: &[Epoch]) -> Markup {
    html! {
        div.scroll { table {
            tr { @for name in ["Epoch", "Step", "Training loss", "Test logloss", "AUC", "Predicted / actual"] { th.number { (name) } } }
            @for Epoch { epoch, step, train_loss, scores, .. } in epochs {
                tr {
                    td.number { (epoch) }
                    td.number { (step) }
                    @for value in [*train_loss, scores.logloss, scores.auc, scores.predicted_over_actual] { td.number { (figure(value, 4)) } }
                }
            }
        } }
    }
}

fn time_table(epochs: &[Epoch]) -> Markup {
    let Some(epoch) = epochs.iter().rfind(|epoch| !epoch.ms_per_step.is_empty()) else {
        return html! {};
    };
    let total: f64 = epoch.ms_per_step.values().sum();
    let name = |phase: &Phase| match phase {
        Phase::Read => "Reading and hashing",
        Phase::WaitForRows => "Waiting for rows",
        Phase::Forward => "Forward",
        Phase::Backward => "Backward",
        Phase::Update => "Sending, allreduce and updates",
        Phase::Save => "Saving, and agreeing whether to",
    };
    html! {
        p { (figure(Some(total), 3)) " ms a step in epoch " (epoch.epoch) ", as a mean over the workers." }
        div.scroll { table {
            @for (phase, &ms) in &epoch.ms_per_step {
                tr {
                    th { (name(phase)) }
                    td.number { (figure(Some(ms), 3)) " ms" }
                    td.number { (figure(Some(100.0 * ms / total), 0)) "%" }
                    td { div.bar style={ "width: " (figure(Some(300.0 * ms / total), 0)) "px" } {} }
                }
            }
        } }
    }
}

fn size_table(run: &Run, rows: u64) -> Markup {
    let (table, width) = (&run.network.table, run.network.table.width());
    html! {
        div.scroll { table {
            tr { th { "Variable" } th.number { "Size" } th.number { "Memory with optimizer state" } }
            tr { td { (table.name()) } td.number { (rows) " rows of " (width) } td.number { (ByteSize(table_bytes(rows, width))) } }
            @for layer in &run.network.layers {
                @let weights = layer.weights();
                tr { td { (layer.name()) } td.number { (weights.len()) " weights" } td.number { (ByteSize(3 * size_of_val(weights) as u64)) } }
            }
        } }
    }
}

fn pairs(pairs: &[(&str, String)]) -> Markup {
    html! { table.names { @for (name, value) in pairs { tr { th { (name) } td { (value) } } } } }
}
