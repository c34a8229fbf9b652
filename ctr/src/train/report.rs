//! The result of a run: what `--json` prints, and `report.html`.
//! That page has no script, and loads nothing else.

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde::Serialize;

use super::chart::{Series, chart};
use crate::folder::config::ModelConfig;
use crate::folder::history::{Epoch, Phase};
use crate::memory::table_bytes;
use crate::metrics::{Evaluation, Scores};
use crate::network::Network;
use crate::reading::FieldReport;

pub(super) const PAGE_FILE: &str = "report.html";
const MAX_POINTS: usize = 500;

/// How a run went. Every rank gets the same scores.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub scores: Scores,
    /// With the reading of the data, and without evaluation.
    pub examples_per_second: f64,
    pub steps: u64,
    pub workers: usize,
    pub servers: usize,
    pub collective: String,
    pub rows: u64,
    pub digest: String,
    pub skipped_rows: u64,
    /// The rates and the warnings are on rank 0 alone.
    pub fields: Vec<FieldReport>,
    pub warnings: Vec<String>,
    /// For the demo, what the true click probabilities score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_auc: Option<f64>,
}

fn rounded(value: Option<f64>, decimals: usize) -> String {
    value.map_or("none".to_owned(), |value| format!("{value:.decimals$}"))
}

pub(super) struct Page<'a> {
    pub report: &'a Report,
    pub evaluation: &'a Evaluation,
    pub epochs: &'a [Epoch],
    pub train_rows: u64,
    pub config: &'a ModelConfig,
    pub network: &'a Network,
    pub plan: String,
}

impl Page<'_> {
    pub(super) fn render(&self) -> String {
        let Page { report, evaluation, epochs, .. } = self;
        let scores = &report.scores;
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
                        (self.train_rows) " training rows and " (scores.test_rows) " test rows; "
                        (report.steps) " steps at " (report.examples_per_second) " examples/s."
                    }
                    @for warning in &report.warnings { p.warning { "Warning: " (warning) } }
                    div.grid3.headline {
                        div { b { (rounded(scores.auc, 4)) } "AUC (random: 0.5)" }
                        div { b { (rounded(scores.logloss, 4)) } "logloss (constant baseline: " (rounded(scores.constant_logloss, 4)) ")" }
                        div { b { (rounded(scores.predicted_over_actual, 3)) } "predicted / actual rate (ideal: 1)" }
                    }
                    div.grid3 { (loss_chart(epochs, scores.constant_logloss)) (test_charts(evaluation)) }
                    h2 { "Epochs" }
                    (epoch_table(epochs))
                    h2 { "Time per step" }
                    (time_table(epochs))
                    h2 { "Sizes" }
                    (size_table(self.network, report.rows))
                    h2 { "Plan" }
                    pre { (self.plan) }
                    div.grid3 {
                        section { h2 { "Columns" } (pairs(&self.config.columns.roles())) }
                        section { h2 { "Settings" } (pairs(&self.config.settings.flags())) }
                    }
                }
            }
        };
        page.into_string()
    }
}

fn guide(name: &'static str, points: Vec<[f64; 2]>) -> Series {
    Series { class: "guide", name, points, has_dots: false }
}

fn loss_chart(epochs: &[Epoch], constant: Option<f64>) -> Markup {
    let losses: Vec<_> = epochs.iter().flat_map(|epoch| &epoch.losses).collect();
    let mean = |chunk: &[&(u64, f64)]| {
        let loss = chunk.iter().map(|point| point.1).sum::<f64>() / chunk.len() as f64;
        [chunk[chunk.len() - 1].0 as f64, loss]
    };
    let points: Vec<_> =
        losses.chunks(losses.len().div_ceil(MAX_POINTS).max(1)).map(mean).collect();
    let tests = epochs.iter().filter_map(|epoch| Some([epoch.step as f64, epoch.scores.logloss?]));
    let ends = [0.0, epochs.last().map_or(0.0, |epoch| epoch.step as f64)];
    let baseline = match constant {
        Some(loss) => ends.map(|step| [step, loss]).to_vec(),
        None => Vec::new(),
    };
    let series = [
        guide("constant baseline", baseline),
        Series { class: "main", name: "training", has_dots: points.len() == 1, points },
        Series { class: "second", name: "test", points: tests.collect(), has_dots: true },
    ];
    chart("Loss", ["step", "logloss"], &series)
}

fn test_charts(evaluation: &Evaluation) -> Markup {
    let deciles = evaluation.calibration();
    let highest = deciles.as_flattened().iter().copied().fold(0.0, f64::max);
    let roc = Series { class: "main", name: "model", points: evaluation.roc(), has_dots: false };
    let deciles =
        Series { class: "main", name: "deciles of the test rows", points: deciles, has_dots: true };
    html! {
        (chart("ROC", ["false positive rate", "true positive rate"], &[guide("random", vec![[0.0; 2], [1.0; 2]]), roc]))
        (chart("Calibration", ["mean score", "actual rate"], &[guide("ideal", vec![[0.0; 2], [highest; 2]]), deciles]))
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
                    @for value in [*train_loss, scores.logloss, scores.auc, scores.predicted_over_actual] { td.number { (rounded(value, 4)) } }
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
        Phase::Update => "Gradient exchange and update",
        Phase::Save => "Checkpoints and signal checks",
    };
    html! {
        p { (rounded(Some(total), 3)) " ms per step in epoch " (epoch.epoch) ", averaged over the workers." }
        div.scroll { table {
            @for (phase, &ms) in &epoch.ms_per_step {
                tr {
                    th { (name(phase)) }
                    td.number { (rounded(Some(ms), 3)) " ms" }
                    td.number { (rounded(Some(100.0 * ms / total), 0)) "%" }
                    td { div.bar style={ "width: " (rounded(Some(300.0 * ms / total), 0)) "px" } {} }
                }
            }
        } }
    }
}

fn size_table(network: &Network, rows: u64) -> Markup {
    let table = &network.table;
    let width = table.width();
    html! {
        div.scroll { table {
            tr { th { "Variable" } th.number { "Size" } th.number { "Memory with optimizer state" } }
            tr { td { (table.name()) } td.number { (rows) " rows of " (width) } td.number { (ByteSize(table_bytes(rows, width))) } }
            @for layer in &network.layers {
                @let weights = layer.weights();
                tr { td { (layer.name()) } td.number { (weights.len()) " weights" } td.number { (ByteSize(3 * size_of_val(weights) as u64)) } }
            }
        } }
    }
}

fn pairs(pairs: &[(&str, String)]) -> Markup {
    html! { table.names { @for (name, value) in pairs { tr { th { (name) } td { (value) } } } } }
}
