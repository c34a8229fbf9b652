//! The types of column.

use serde::{Deserialize, Serialize};

/// How the cells of a column become ids. docs/columns.md has the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FieldKind {
    Boolean,
    Whole,
    Quantity,
    Date,
    Timestamp,
    Text,
    List,
    /// A slot for one of libSVM's `index:value` pairs.
    Feature,
    /// The pairs that are left over.
    Features,
    /// In models of version 1, the cell's bytes.
    Id,
    /// In models of version 1, a number's logarithmic bucket.
    Numeric,
    /// In models of version 1, the bytes between the cell's `|` signs.
    Multi,
}

impl FieldKind {
    /// Whether a cell gives a bag of ids, and not just one.
    pub fn is_list(self) -> bool {
        matches!(self, Self::List | Self::Features | Self::Multi)
    }

    pub fn is_bucketed(self) -> bool {
        matches!(self, Self::Quantity | Self::Numeric)
    }

    pub(crate) fn is_time(self) -> bool {
        matches!(self, Self::Date | Self::Timestamp)
    }

    pub(crate) fn is_version_1(self) -> bool {
        matches!(self, Self::Id | Self::Numeric | Self::Multi)
    }

    /// The name in `model.json`.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The heading for the columns of this type.
    pub(super) fn plural(self) -> &'static str {
        match self {
            Self::Boolean => "booleans",
            Self::Whole => "whole numbers",
            Self::Quantity => "quantities",
            Self::Date => "dates",
            Self::Timestamp => "timestamps",
            Self::Text => "text",
            Self::List | Self::Multi => "lists",
            Self::Feature | Self::Features => "features",
            Self::Id => "ids",
            Self::Numeric => "numbers",
        }
    }
}
