//! The flags that say how to read a table, and the commands that read one without training.

use std::path::PathBuf;

use clap::Args;
use rowferry_ctr::ModelFolder;
use rowferry_dataset::{Columns, Source};

fn separator(text: &str) -> Result<char, &'static str> {
    let found = if matches!(text, "\\t" | "tab") { Some('\t') } else { text.parse().ok() };
    let is_usable =
        |found: &char| found.is_ascii() && !found.is_alphanumeric() && !"\0\"\r\n".contains(*found);
    found.filter(is_usable).ok_or("expected one ASCII symbol, such as ';' or '|', or `tab`")
}

#[derive(Args, Default)]
#[command(next_help_heading = "Files")]
pub(crate) struct FileFlags {
    /// The names of all columns, for files with no header
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// The separator [default: a comma, semicolon or tab]
    #[arg(long, value_name = "SIGN", value_parser = separator)]
    pub sep: Option<char>,
    /// Numbers are written like 1234,5
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub decimal_comma: Option<bool>,
    /// Leave out rows with a bad width, label, weight or number, and report them
    #[arg(long)]
    pub skip_bad_rows: bool,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Columns")]
pub(crate) struct TargetFlags {
    /// The column to predict
    #[arg(long, value_name = "COLUMN")]
    pub label: Option<String>,
    /// The labels that mean a click [default: 1, yes, true]
    #[arg(long, value_name = "V,…", value_delimiter = ',', allow_negative_numbers = true)]
    pub positive: Vec<String>,
    /// The column with each row's weight
    #[arg(long, value_name = "COLUMN")]
    pub weight: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Columns")]
pub(crate) struct DataFlags {
    #[command(flatten)]
    pub target: TargetFlags,
    /// Columns to leave out
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub drop: Vec<String>,
    /// Columns of numbers, to be bucketed; all others are ids
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub numeric: Vec<String>,
    /// Columns of |-separated lists
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub multi: Vec<String>,
    #[command(flatten)]
    pub files: FileFlags,
    /// The rows to score [default: the last tenth of DATA]
    #[arg(long, value_name = "FILE")]
    pub test: Option<PathBuf>,
}

fn given_or(given: &[String], otherwise: Vec<String>) -> Vec<String> {
    if given.is_empty() { otherwise } else { given.to_vec() }
}

impl FileFlags {
    /// `base`, overridden by the flags that were given.
    pub(crate) fn apply_to(&self, base: Columns) -> Columns {
        Columns {
            names: given_or(&self.columns, base.names),
            separator: self.sep.or(base.separator),
            decimal_comma: self.decimal_comma.unwrap_or(base.decimal_comma),
            skips_bad_rows: self.skip_bad_rows,
            ..base
        }
    }
}

impl TargetFlags {
    pub(crate) fn apply_to(&self, mut base: Columns) -> Columns {
        if let Some(new) = &self.label
            && let Some(old) = &base.label
            && new.to_lowercase() != old.to_lowercase()
        {
            base.positive.clear();
        }
        let label = self.label.clone().or(base.label);
        let weight = self.weight.clone().or(base.weight);
        Columns { label, positive: given_or(&self.positive, base.positive), weight, ..base }
    }
}

impl DataFlags {
    /// The table at `paths`, read as `base` says where these flags do not.
    pub(crate) fn source(&self, paths: &[PathBuf], base: Columns) -> Source {
        let mut columns = self.target.apply_to(self.files.apply_to(base));
        let more: Vec<_> =
            self.drop.iter().filter(|name| !columns.drop.contains(name)).cloned().collect();
        columns.drop.extend(more);
        let columns =
            Columns { numeric: self.numeric.clone(), multi: self.multi.clone(), ..columns };
        Source::Files { train: paths.to_vec(), test: self.test.clone(), columns }
    }
}

#[derive(Args)]
pub(crate) struct ModelFlags {
    /// The folder that `rowferry train --out` has written
    pub model_dir: PathBuf,
    /// Use the newest good checkpoint even if the run did not finish
    #[arg(long)]
    pub unfinished: bool,
}

impl ModelFlags {
    pub(crate) fn folder(&self) -> ModelFolder {
        ModelFolder { path: self.model_dir.clone(), allow_unfinished: self.unfinished }
    }
}

#[derive(Args)]
pub(crate) struct Predict {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Files or folders with the columns that the model reads; no label is needed
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
    /// Columns to print before each score
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub keep: Vec<String>,
    #[command(flatten)]
    pub files: FileFlags,
}

#[derive(Args)]
pub(crate) struct Eval {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Files or folders with the columns that the model reads, and the label
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
    /// Print the scores as one JSON object
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub target: TargetFlags,
    #[command(flatten)]
    pub files: FileFlags,
}

#[derive(Args)]
pub(crate) struct Export {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Where to write dense.safetensors, rows.parquet and config.json
    pub out_dir: PathBuf,
}
