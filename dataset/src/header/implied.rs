//! The column names of files that have no header: those of `--columns`, or else Criteo's.

use crate::columns::Columns;

pub(crate) const IMPLIED_LABEL: &str = "label";
const CRITEO_COUNTS: usize = 13;
const CRITEO_IDS: usize = 26;

pub(crate) fn criteo_counts() -> impl Iterator<Item = String> {
    (1..=CRITEO_COUNTS).map(|number| format!("I{number}"))
}

pub(crate) fn criteo_fields() -> impl Iterator<Item = String> {
    criteo_counts().chain((1..=CRITEO_IDS).map(|number| format!("C{number}")))
}

/// The names that a file with no header has.
pub(crate) fn implied_names(columns: &Columns) -> Vec<String> {
    if columns.label.is_some() || !columns.names.is_empty() {
        return columns.names.iter().map(|name| name.trim().to_owned()).collect();
    }
    [IMPLIED_LABEL.to_owned()].into_iter().chain(criteo_fields()).collect()
}
