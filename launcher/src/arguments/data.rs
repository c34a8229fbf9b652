//! The flags that say how to read a table, and the commands that read one without training.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use rowferry::SpillCap;
use rowferry_ctr::ModelFolder;
use rowferry_dataset::{Columns, DateOrder, Encoding, Files, Flags, LineStart, Source};

use super::job::share;
use super::serve::SpillFlags;

fn separator(text: &str) -> Result<char, &'static str> {
    let found = if matches!(text, "\\t" | "tab") { Some('\t') } else { text.parse().ok() };
    let is_usable =
        |found: &char| found.is_ascii() && !found.is_alphanumeric() && !"\0\"\r\n".contains(*found);
    found.filter(is_usable).ok_or("expected one ASCII symbol, such as ';' or '|', or `tab`")
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("expected a name such as windows-1252, latin1, shift_jis, gbk or utf-16le")
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum DateOrderName {
    /// 3/4/2024 is in April
    Dmy,
    /// 3/4/2024 is in March
    Mdy,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum LineStartName {
    Label,
    #[value(name = "label:weight")]
    LabelAndWeight,
    Feature,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Files")]
pub(crate) struct FileFlags {
    /// The names of all columns, for files with no header
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub columns: Vec<String>,
    /// The separator [default: a comma, semicolon, tab, | or Ctrl-A]
    #[arg(long, value_name = "SIGN", value_parser = separator)]
    pub sep: Option<char>,
    /// Numbers are written like 1234,5
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub decimal_comma: Option<bool>,
    /// Whether dates like 3/4/2024 have the day or the month first
    #[arg(long, value_name = "ORDER")]
    pub date_order: Option<DateOrderName>,
    /// The encoding of text with no byte-order mark, such as windows-1252 [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = encoding)]
    pub encoding: Option<&'static Encoding>,
    /// What libSVM lines start with, where 1:0.5 could be a label and its weight or a feature
    #[arg(long, value_name = "WHAT")]
    pub line_start: Option<LineStartName>,
    /// Leave out rows with a bad width, label, weight, number or date, and report them
    #[arg(long)]
    pub skip_bad_rows: bool,
    /// The folder for the parsed rows and for copies of pipes [default: a temporary one on disk]
    #[arg(long, value_name = "DIR")]
    pub scratch: Option<PathBuf>,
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
    /// Columns that are quantities, as those of fractional numbers are anyway
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub numeric: Vec<String>,
    /// Columns that are lists, as those with cells like a|b or [1, 2] are anyway
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub multi: Vec<String>,
    /// Columns in which each value is an id, though they look like quantities or lists
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub ids: Vec<String>,
    #[command(flatten)]
    pub files: FileFlags,
    /// The rows that choose the best weights [default: a random sample of DATA]
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub valid: Vec<PathBuf>,
    /// The rows to score [default: the last ones of DATA]
    #[arg(long, value_name = "PATH", num_args = 1..)]
    pub test: Vec<PathBuf>,
    /// How much of DATA is scored before it is learnt [default: 0.1, up to a million rows]
    #[arg(long, value_name = "SHARE", value_parser = share, conflicts_with = "test")]
    pub holdout: Option<f64>,
}

fn given_or(given: &[String], otherwise: Vec<String>) -> Vec<String> {
    if given.is_empty() { otherwise } else { given.to_vec() }
}

impl FileFlags {
    /// `base`, overridden by the flags that were given.
    pub(crate) fn apply_to(&self, base: Columns) -> Columns {
        let date_order = self.date_order.map(|name| match name {
            DateOrderName::Dmy => DateOrder::Dmy,
            DateOrderName::Mdy => DateOrder::Mdy,
        });
        let line_start = self.line_start.map(|name| match name {
            LineStartName::Label => LineStart::Label,
            LineStartName::LabelAndWeight => LineStart::LabelAndWeight,
            LineStartName::Feature => LineStart::Feature,
        });
        Columns {
            names: given_or(&self.columns, base.names),
            separator: self.sep.or(base.separator),
            decimal_comma: self.decimal_comma.unwrap_or(base.decimal_comma),
            date_order: date_order.or(base.date_order),
            flags: Flags {
                encoding: self.encoding,
                line_start,
                skips_bad_rows: self.skip_bad_rows,
                scratch: self.scratch.clone(),
                ..base.flags
            },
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
    pub(crate) fn source(&self, paths: &[PathBuf], base: Columns) -> Result<Source> {
        let (mut train, mut valid, mut test) =
            (paths.to_vec(), self.valid.clone(), self.test.clone());
        match (train.len(), valid.len(), test.len()) {
            (1.., ..) => {}
            // The flag has taken the path after its own.
            (_, 0 | 1, 2) => train.extend(test.pop()),
            (_, 2, 0 | 1) => train.extend(valid.pop()),
            _ => bail!(
                "{} takes all the paths that follow it, so none is left to train on; put those before it",
                if test.is_empty() { "--valid" } else { "--test" }
            ),
        }
        let mut columns = self.target.apply_to(self.files.apply_to(base));
        let more: Vec<_> =
            self.drop.iter().filter(|name| !columns.drop.contains(name)).cloned().collect();
        columns.drop.extend(more);
        columns.flags.numeric = self.numeric.clone();
        columns.flags.multi = self.multi.clone();
        columns.flags.ids = self.ids.clone();
        Ok(Source::Files(Files { train, valid, test, holdout: self.holdout, columns }))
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
        ModelFolder { path: self.model_dir.clone(), allow_unfinished: self.unfinished, cap: None }
    }

    pub(crate) fn folder_within(&self, memory: &SpillFlags) -> rowferry::Result<ModelFolder> {
        let cap = memory.cap().map(|(bytes, dir)| SpillCap::new(bytes, dir)).transpose()?;
        Ok(ModelFolder { cap, ..self.folder() })
    }
}

#[derive(Args)]
pub(crate) struct Predict {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Files, folders, patterns or - with the columns that the model reads; no label is needed
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
    /// Columns to print before each score
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub keep: Vec<String>,
    /// Columns that may hold mostly values which training never saw
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub allow_unseen: Vec<String>,
    #[command(flatten)]
    pub files: FileFlags,
    #[command(flatten)]
    pub memory: SpillFlags,
}

#[derive(Args)]
pub(crate) struct Eval {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Files, folders, patterns or - with the columns that the model reads, and the label
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
    /// Print the scores as one JSON object
    #[arg(long)]
    pub json: bool,
    /// Also give the mean AUC within the groups of rows that share this column's value, such as a user
    #[arg(long, value_name = "COLUMN")]
    pub group_by: Option<String>,
    /// Also give the scores of each value of these columns
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub slice: Vec<String>,
    /// Columns that may hold mostly values which training never saw
    #[arg(long, value_name = "C,…", value_delimiter = ',')]
    pub allow_unseen: Vec<String>,
    #[command(flatten)]
    pub target: TargetFlags,
    #[command(flatten)]
    pub files: FileFlags,
    #[command(flatten)]
    pub memory: SpillFlags,
}

#[derive(Args)]
pub(crate) struct Export {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Where to write the files
    pub out_dir: PathBuf,
    /// What to write
    #[arg(long, value_enum, default_value = "parquet")]
    pub format: FormatName,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum FormatName {
    /// Rows as Parquet, and dense weights as safetensors; also for the folders of rf.save and Rust
    Parquet,
    /// A graph from ids to scores
    Onnx,
}
