//! `report.html`, which has no script, and loads nothing else.

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::chart::{Series, chart};
use super::evaluation::Outcome;
use super::report::Report;
use super::search::Check;
use crate::folder::config::ModelConfig;
use crate::folder::history::{Epoch, Phase};
use crate::memory::table_bytes;
use crate::network::Network;
use crate::reading::FieldReport;

pub(super) const PAGE_FILE: &str = "report.html";
const MAX_POINTS: usize = 500;

fn rounded(value: Option<f64>, decimals: usize) -> String {
    value.map_or("none".to_owned(), |value| format!("{value:.decimals$}"))
}

pub(super) struct Page<'a> {
    pub report: &'a Report,
    pub outcome: &'a Outcome,
    pub epochs: &'a [Epoch],
    pub checks: &'a [Check],
    pub train_rows: u64,
    pub config: &'a ModelConfig,
    pub network: &'a Network,
    pub plan: String,
}

impl Page<'_> {
    pub(super) fn render(&self) -> String {
        let Page { report, outcome, epochs, checks, .. } = self;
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
                    @if let Some(verdict) = &report.verdict { p.warning { b { (verdict) } } }
                    (self.summary())
                    @for warning in &report.warnings { p.warning { "Warning: " (warning) } }
                    div.grid3.headline {
                        div { b { (rounded(scores.auc, 4)) } "AUC (random: 0.5)" }
                        div { b { (rounded(scores.logloss, 4)) } "logloss (constant baseline: " (rounded(scores.constant_logloss, 4)) ")" }
                        div { b { (rounded(scores.predicted_over_actual, 3)) } "predicted / actual rate (ideal: 1)" }
                    }
                    h2 { "Inputs" }
                    (input_table(&report.fields))
                    h2 { "Training" }
                    div.grid3 { (loss_chart(epochs, checks, scores.constant_logloss)) (test_charts(outcome)) }
                    (epoch_table(epochs, report.validation.as_ref().map(|best| best.epoch.ceil() as u64)))
                    h2 { "Time per step" }
                    p { (report.steps) " steps at " (report.examples_per_second) " examples/s." }
                    (time_table(epochs))
                    h2 { "Sizes" }
                    (size_table(self.network, report.rows))
                    @if let Some(disk) = report.disk { p { (disk) "." } }
                    h2 { "Plan" }
                    pre { (self.plan) }
                    div.grid3 {
                        section { h2 { "Columns" } (pairs(&self.config.columns.roles())) }
                        section { h2 { "Settings" } (pairs(&self.config.settings.flags_in_effect())) }
                    }
                }
            }
        };
        page.into_string()
    }

    fn summary(&self) -> Markup {
        let Page { report, config, .. } = self;
        let epochs = |count: f64| (count * 100.0).round() / 100.0;
        html! {
            p {
                "This " b { (config.settings.flags()[0].1) } " model predicts "
                b { (config.columns.label.as_deref().unwrap_or("the label")) } " from "
                (report.fields.len()) " columns, and was trained on " (self.train_rows) " rows. "
                @if let Some(best) = &report.validation {
                    "Its weights are those of " b { "epoch " (epochs(best.epoch)) } " of " (epochs(report.epochs))
                    ", which did best on " (best.rows) " validation rows. "
                } @else {
                    "Its weights are those of " b { "epoch " (epochs(report.epochs)) } ", the last. "
                }
                "The scores are of " (report.scores.test_rows) " test rows."
            }
        }
    }
}

fn input_table(fields: &[FieldReport]) -> Markup {
    let importance = |field: &FieldReport| field.importance.unwrap_or(0.0);
    let mut fields = Vec::from_iter(fields);
    fields.sort_by(|a, b| importance(b).total_cmp(&importance(a)));
    let most = fields.first().map_or(0.0, |field| importance(field)).max(0.01);
    let percent =
        |share: Option<f64>| share.map_or("none".to_owned(), |it| format!("{:.1}%", 100.0 * it));
    html! {
        p { "Importance is the AUC that is lost when a column is shuffled among some test rows. Unseen values are those that training had not learnt." }
        div.scroll { table {
            tr { th { "Column" } th { "Type" } @for name in ["Unseen", "Empty", "Importance"] { th.number { (name) } } th {} }
            @for field in fields {
                tr {
                    td { (field.name) }
                    td { (field.kind.name()) }
                    td.number { (percent(field.unseen)) }
                    td.number { (percent(field.empty)) }
                    td.number { (rounded(field.importance, 4)) }
                    td { div.bar style={ "width: " (rounded(Some(300.0 * importance(field).max(0.0) / most), 0)) "px" } {} }
                }
            }
        } }
    }
}

fn guide(name: &'static str, points: Vec<[f64; 2]>) -> Series {
    Series { class: "guide", name, points, has_dots: false }
}

fn loss_chart(epochs: &[Epoch], checks: &[Check], constant: Option<f64>) -> Markup {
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
    let mut series = vec![
        guide("constant baseline", baseline),
        Series { class: "main", name: "training", has_dots: points.len() == 1, points },
        Series { class: "second", name: "test", points: tests.collect(), has_dots: true },
    ];
    let points: Vec<_> = checks.iter().map(|check| [check.step as f64, check.logloss]).collect();
    if !points.is_empty() {
        series.push(Series { class: "third", name: "validation", points, has_dots: true });
    }
    chart("Loss", ["step", "logloss"], &series)
}

fn test_charts(outcome: &Outcome) -> Markup {
    let deciles = outcome.calibration.clone();
    let highest = deciles.as_flattened().iter().copied().fold(0.0, f64::max);
    let roc = Series { class: "main", name: "model", points: outcome.roc.clone(), has_dots: false };
    let deciles =
        Series { class: "main", name: "deciles of the test rows", points: deciles, has_dots: true };
    html! {
        (chart("ROC", ["false positive rate", "true positive rate"], &[guide("random", vec![[0.0; 2], [1.0; 2]]), roc]))
        (chart("Calibration", ["mean score", "actual rate"], &[guide("ideal", vec![[0.0; 2], [highest; 2]]), deciles]))
    }
}

fn epoch_table(epochs: &[Epoch], chosen: Option<u64>) -> Markup {
    html! {
        div.scroll { table {
            tr { @for name in ["Epoch", "Step", "Training loss", "Validation logloss", "Validation AUC", "Test logloss", "Test AUC", "Predicted / actual"] { th.number { (name) } } }
            @for Epoch { epoch, step, train_loss, scores, valid_auc, valid_logloss, .. } in epochs {
                tr.chosen[chosen == Some(*epoch)] {
                    td.number { (epoch) }
                    td.number { (step) }
                    @for value in [*train_loss, *valid_logloss, *valid_auc, scores.logloss, scores.auc, scores.predicted_over_actual] { td.number { (rounded(value, 4)) } }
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
