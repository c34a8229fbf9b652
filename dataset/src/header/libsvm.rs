//! Recognizes libSVM and libFM, and chooses the number of slots.

use std::path::Path;

use super::implied::IMPLIED_LABEL;
use crate::columns::{Columns, FieldKind, parse_number};
use crate::error::DataError;
use crate::formats::libsvm::{feature, words};
use crate::formats::{Format, Records};

pub(crate) const LIBSVM_HASHED_AS: &str = "feature";
/// The slots are as many as the longest of this many first rows needs.
const SAMPLE_ROWS: usize = 1000;
const MAX_SLOTS: usize = 100;

/// The format and the names, if the first line that has more than a label is of this kind.
pub(crate) fn header(
    path: &Path,
    columns: &Columns,
    first: Option<&Format>,
) -> Result<Option<(Format, Vec<String>)>, DataError> {
    if !columns.names.is_empty() {
        return Ok(None);
    }
    let mut records = Records::open(path, b' ')?;
    let mut has_label = None;
    let mut longest = 0;
    for _ in 0..SAMPLE_ROWS {
        let Ok(Some(record)) = records.next() else { break };
        let words: Vec<&[u8]> = words(record.text()).collect();
        let labels = words.first().map_or(0, |&word| parse_number(word).is_some().into());
        let features = words.iter().filter_map(|word| feature(word));
        if has_label.is_none() && words.len() > labels {
            if labels + features.clone().count() < words.len() {
                return Ok(None);
            }
            has_label = Some(labels == 1);
        }
        longest = longest.max(features.filter(|&(_, value)| value != 0.0).count());
    }
    let Some(has_label) = has_label else { return Ok(None) };
    let slots = match first {
        Some(&Format::LibSvm { slots, .. }) => slots,
        _ if !columns.fields.is_empty() => columns.fields_of(FieldKind::Id).count(),
        _ => longest.min(MAX_SLOTS),
    };
    let mut names = if has_label { vec![IMPLIED_LABEL.to_owned()] } else { Vec::new() };
    names.extend((1..=slots).map(|slot| format!("{LIBSVM_HASHED_AS} {slot}")));
    names.push("more features".to_owned());
    Ok(Some((Format::LibSvm { has_label, slots }, names)))
}
