//! How to read a table. A saved model keeps this, with its fields filled in.

use serde::{Deserialize, Serialize};

use super::field::{Field, FieldKind};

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
    /// The fields of a trained model. If there are none, the first file decides them.
    pub fields: Vec<Field>,
    /// `--numeric`: columns of numbers, to be bucketed.
    #[serde(skip)]
    pub numeric: Vec<String>,
    /// `--multi`: columns of `|`-separated lists.
    #[serde(skip)]
    pub multi: Vec<String>,
    /// `--keep`: columns whose text goes along with the scores.
    #[serde(skip)]
    pub keep: Vec<String>,
    /// `--decimal-comma`: numbers in delimited text are written like `1234,5`.
    pub decimal_comma: bool,
    /// Whether rows that are only scored must have the weight too.
    #[serde(skip)]
    pub needs_weight: bool,
    #[serde(skip)]
    pub skips_bad_rows: bool,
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
    pub fn fields_of(&self, kind: FieldKind) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(move |field| field.kind() == kind)
    }

    /// Each role that a column has, with the names of those that have it.
    pub fn roles(&self) -> Vec<(&'static str, String)> {
        let join = |names: &mut dyn Iterator<Item = &str>| {
            names.map(|name| name.escape_debug().to_string()).collect::<Vec<_>>().join(", ")
        };
        let of_kind = |kind| join(&mut self.fields_of(kind).map(Field::name));
        let listed = |names: &[String]| join(&mut names.iter().map(String::as_str));
        let roles = [
            ("label", listed(self.label.as_slice())),
            ("positive", listed(&self.positive)),
            ("weight", listed(self.weight.as_slice())),
            ("ids", of_kind(FieldKind::Id)),
            ("numbers", of_kind(FieldKind::Numeric)),
            ("lists", of_kind(FieldKind::Multi)),
            ("dropped", listed(&self.drop)),
        ];
        roles.into_iter().filter(|(_, names)| !names.is_empty()).collect()
    }
}
