//! How to read a table. A saved model keeps this, with its fields filled in.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::field::Field;
use super::kind::FieldKind;
use super::quantity::bucket;
use super::spelling::normalize;
use super::time::DateOrder;
use crate::error::Problem;

/// What the user said about the columns. Names match in any letter case.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Columns {
    /// `--label`: the column to predict. Without it, the files have Criteo's or libSVM's layout.
    pub label: Option<String>,
    /// `--positive`: the labels that mean 1. Without it, labels are 1/0, yes/no and the like.
    pub positive: Vec<String>,
    /// `--weight`: the column that says how much each row counts.
    pub weight: Option<String>,
    /// `--drop`: columns to leave out.
    pub drop: Vec<String>,
    /// `--columns`: the names, for files with no header.
    pub names: Vec<String>,
    /// `--sep`: the separator to try first.
    pub separator: Option<char>,
    /// `--decimal-comma`: numbers in delimited text are written like `1234,5`.
    pub decimal_comma: bool,
    /// `--date-order`.
    #[serde(default)]
    pub date_order: Option<DateOrder>,
    /// The fields of a trained model. If there are none, the data decides them.
    pub fields: Vec<Field>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub libsvm: Option<LibSvm>,
    #[serde(skip)]
    pub flags: Flags,
}

/// What holds for one command alone.
#[derive(Clone, Debug, Default)]
pub struct Flags {
    /// `--numeric`: columns that are quantities.
    pub numeric: Vec<String>,
    /// `--multi`: columns that are lists.
    pub multi: Vec<String>,
    /// `--ids`: columns that are neither.
    pub ids: Vec<String>,
    /// Columns whose text goes along with the scores, each after the flag that names it.
    pub keep: Vec<(&'static str, String)>,
    /// `--allow-unseen`: columns that may be mostly unknown to the model.
    pub allow_unseen: Vec<String>,
    /// `--encoding`, for text with no byte-order mark.
    pub encoding: Option<&'static Encoding>,
    /// `--line-start`, for libSVM.
    pub line_start: Option<LineStart>,
    /// `--scratch`.
    pub scratch: Option<PathBuf>,
    /// How long a pipe may stay silent.
    pub timeout: Option<Duration>,
    /// Whether rows that are only scored must have the weight too.
    pub needs_weight: bool,
    pub skips_bad_rows: bool,
    /// Whether this goes on with a run that began with ids of version 1.
    pub resumes_version_1: bool,
}

/// What a model knows of the libSVM files that it was trained on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LibSvm {
    /// Whether their lines started with `label:weight`.
    pub(crate) has_weights: bool,
    /// Whether they had a feature 0 or 1, which looks just like that.
    pub(crate) has_index_0_or_1: bool,
    /// By the id of the feature's index.
    pub(crate) cuts: BTreeMap<u64, Vec<f64>>,
}

impl LibSvm {
    /// The id for a [`Field::feature`]. One that has no cuts is told apart only by its sign.
    pub(crate) fn id(&self, [index, bits]: [u64; 2]) -> u64 {
        let value = f64::from_bits(bits);
        let bucket = match self.cuts.get(&index) {
            Some(cuts) => bucket(cuts, value) as i64,
            None if value < 0.0 => -1,
            None => return index,
        };
        xxh3_64_with_seed(&bucket.to_le_bytes(), index)
    }
}

/// What the lines of a libSVM file start with.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LineStart {
    Label,
    LabelAndWeight,
    Feature,
}

/// What a file is read for, which decides the columns that it needs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// The fields, the label and the weight, and no column that is not accounted for.
    Train,
    /// The fields and the label. The weight counts if it is there.
    Evaluate,
    /// The fields alone.
    Predict,
}

impl Columns {
    /// Named values that decide the ids. Checkpoints store them, so names and forms are fixed.
    pub fn identity(&self) -> [(&'static str, String); 2] {
        let describe = |field: &Field| match field.kind() {
            FieldKind::Id | FieldKind::Text => field.name().to_lowercase(),
            kind => format!("{} ({})", field.name().to_lowercase(), kind.name()),
        };
        let of_features = self.libsvm.iter().flat_map(|libsvm| libsvm.cuts.values().flatten());
        let cuts = self.fields.iter().flat_map(Field::cuts).chain(of_features);
        let checksum = xxh3_64(bytemuck::cast_slice(&Vec::from_iter(cuts.copied())));
        [
            ("the list of columns", Vec::from_iter(self.fields.iter().map(describe)).join(", ")),
            ("the set of quantiles", format!("that with checksum {checksum:016x}")),
        ]
    }

    /// The number of fields that give a bag of ids. They come last.
    pub fn list_fields(&self) -> usize {
        self.fields.iter().filter(|field| field.kind().is_list()).count()
    }

    /// The number of fields that give exactly one id.
    pub fn single_fields(&self) -> usize {
        self.fields.len() - self.list_fields()
    }

    /// Whether a model can have been saved with these.
    pub fn is_valid(&self) -> bool {
        let is_valid = |field: &Field| {
            let is_feature = matches!(field.kind(), FieldKind::Feature | FieldKind::Features);
            is_feature == self.libsvm.is_some() && field.cuts().is_sorted()
        };
        self.label.is_some()
            && !self.fields.is_empty()
            && self.fields.iter().all(is_valid)
            && self.fields.is_sorted_by_key(|field| field.kind().is_list())
    }

    pub(crate) fn check_allow_unseen(&self) -> Result<(), Problem> {
        let columns: Vec<String> =
            self.fields.iter().map(|field| field.name().to_owned()).collect();
        match self.flags.allow_unseen.iter().find(|name| !self.has_field(name)) {
            Some(name) => Err(Problem::NotInModel { name: name.clone(), columns }),
            None => Ok(()),
        }
    }

    /// Whether one of the fields has this name.
    pub fn has_field(&self, name: &str) -> bool {
        let name = normalize(name);
        self.fields.iter().any(|field| normalize(field.name()) == name)
    }

    /// Whether ids are those of the first release, which hashed a cell's bytes.
    pub(crate) fn is_version_1(&self) -> bool {
        self.flags.resumes_version_1 || self.fields.iter().any(|field| field.kind().is_version_1())
    }

    /// Each role that a column has, with the names of those that have it.
    pub fn roles(&self) -> Vec<(&'static str, String)> {
        fn names(names: &[String]) -> Vec<&str> {
            names.iter().map(String::as_str).collect()
        }
        let mut roles = vec![
            ("label", names(self.label.as_slice())),
            ("positive", names(&self.positive)),
            ("weight", names(self.weight.as_slice())),
        ];
        for field in &self.fields {
            match roles.iter_mut().find(|(role, _)| *role == field.kind().plural()) {
                Some((_, names)) => names.push(field.name()),
                None => roles.push((field.kind().plural(), vec![field.name()])),
            }
        }
        roles.push(("dropped", names(&self.drop)));
        let escape = |name: &str| name.escape_debug().to_string();
        let join = |names: Vec<&str>| names.into_iter().map(escape).collect::<Vec<_>>().join(", ");
        let filled = roles.into_iter().filter(|(_, names)| !names.is_empty());
        filled.map(|(role, names)| (role, join(names))).collect()
    }
}
