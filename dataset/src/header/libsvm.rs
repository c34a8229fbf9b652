//! Recognizes libSVM and libFM, and works out what their lines start with.

use super::implied::IMPLIED_LABEL;
use crate::columns::{Columns, Field, FieldKind, LineStart, Purpose, parse_number, split_feature};
use crate::error::{DataError, Problem};
use crate::formats::libsvm::{may_be_target, pair, words};
use crate::formats::{Records, to_string};

/// The slots are as many as the longest of this many first rows needs.
pub(crate) const LIBSVM_SAMPLE_ROWS: usize = 1000;
/// Beyond so many, a few long rows do not add slots.
const USUAL_SLOTS: usize = 100;
const MAX_SLOTS: usize = 4000;
const HASHED_AS: &str = "feature";
const LIST: &str = "more features";

pub(super) struct Found {
    pub(super) start: LineStart,
    pub(super) names: Vec<String>,
    /// The number of features on each of the first lines.
    pub(super) lengths: Vec<usize>,
}

impl Found {
    pub(super) fn has_weights(&self) -> bool {
        self.start == LineStart::LabelAndWeight
    }
}

/// The fields of a new model, whose first rows have so many features each.
pub(crate) fn libsvm_fields(mut lengths: Vec<usize>, is_version_1: bool) -> Vec<Field> {
    lengths.sort_unstable();
    let mut slots = lengths.last().map_or(0, |&longest| longest.min(USUAL_SLOTS));
    if !is_version_1 && let Some(&of_most_rows) = lengths.get(lengths.len() * 95 / 100) {
        // The features in the list are averaged, and so count for little.
        slots = slots.max(of_most_rows.min(MAX_SLOTS));
    }
    let slot = if is_version_1 { FieldKind::Id } else { FieldKind::Feature };
    let list = if is_version_1 { FieldKind::Multi } else { FieldKind::Features };
    let slots = slot_names(slots).map(|name| Field::hashed_as(&name, slot, HASHED_AS));
    slots.chain([Field::hashed_as(LIST, list, HASHED_AS)]).collect()
}

/// Whether these are the columns of a model of libSVM files.
pub(crate) fn has_libsvm_fields(columns: &Columns) -> bool {
    let names = slot_names(columns.single_fields()).chain([LIST.to_owned()]);
    names.eq(columns.fields.iter().map(|field| field.name().to_owned()))
}

fn slot_names(slots: usize) -> impl Iterator<Item = String> {
    (1..=slots).map(|slot| format!("{HASHED_AS} {slot}"))
}

/// `None` unless the first line that has more than a label is of this kind.
pub(super) fn header(
    records: &mut Records,
    columns: &Columns,
    purpose: Purpose,
) -> Result<Option<Found>, DataError> {
    if !columns.names.is_empty() {
        return Ok(None);
    }
    records.rewind(None);
    let mut starts = Starts::default();
    let mut lines = Vec::new();
    let mut has_features = false;
    for _ in 0..LIBSVM_SAMPLE_ROWS {
        let Ok(Some(record)) = records.next() else { break };
        let words: Vec<&[u8]> = words(record.text()).collect();
        let Some((&first, rest)) = words.split_first() else { continue };
        let features: Vec<_> = rest.iter().filter_map(|word| split_feature(word)).collect();
        let is_label = parse_number(first).is_some();
        if !has_features && (!is_label || !rest.is_empty()) {
            let is_first_good = is_label || pair(first).is_some() || split_feature(first).is_some();
            if !is_first_good || features.len() < rest.len() {
                return Ok(None);
            }
            has_features = true;
        }
        starts.add(first, &features, record.line);
        lines.push(features.iter().filter(|&&(_, value)| value != 0.0).count());
        if !records.may_look_further() {
            break;
        }
    }
    if !has_features {
        return Ok(None);
    }
    let start = match columns.flags.line_start {
        Some(start) => start,
        None => starts.decide(columns, purpose).map_err(|(text, line)| {
            Problem::LabelOrFeature { text }.in_file(records.path).at_line(line)
        })?,
    };
    records.rewind(None);
    let mut names = vec![IMPLIED_LABEL.to_owned()];
    names.extend(slot_names(columns.single_fields()));
    // The weight has no name, since no flag is needed for it.
    names.extend([LIST.to_owned(), String::new()]);
    Ok(Some(Found { start, names, lengths: lines }))
}

/// How the first lines start. `1:0.5` may be a label with its weight, or feature 1 of a line that
/// has no label.
#[derive(Default)]
struct Starts {
    has_labels: bool,
    has_features: bool,
    /// The first word that may be either, and its line.
    unclear: Option<(String, u64)>,
    /// One of those is no feature: it has a sign, or its index comes again on the line.
    has_proof: bool,
    has_weight_besides_1: bool,
    /// Whether those start with 0, and with 1.
    classes: [bool; 2],
    has_later_index_0_or_1: bool,
}

impl Starts {
    fn add(&mut self, first: &[u8], features: &[(&[u8], f64)], line: u64) {
        self.has_later_index_0_or_1 |=
            features.iter().any(|(index, _)| matches!(*index, b"0" | b"1"));
        match pair(first) {
            Some((label, weight)) if may_be_target(label, weight) => {
                self.unclear.get_or_insert_with(|| (to_string(first), line));
                self.has_proof |= !matches!(label, b"0" | b"1");
                self.has_proof |= features.iter().any(|&(index, _)| index == label);
                self.has_weight_besides_1 |= parse_number(weight) != Some(1.0);
                self.classes[usize::from(label == b"1")] = true;
            }
            _ if first.contains(&b':') => self.has_features = true,
            _ => self.has_labels = true,
        }
    }

    /// Fails with the word that cannot be settled, and its line.
    fn decide(self, columns: &Columns, purpose: Purpose) -> Result<LineStart, (String, u64)> {
        let plain = if self.has_labels { LineStart::Label } else { LineStart::Feature };
        let Some(unclear) = self.unclear else { return Ok(plain) };
        let (had_weights, had_index_0_or_1) = match &columns.libsvm {
            Some(model) => (model.has_weights, model.has_index_0_or_1),
            None => (false, columns.is_version_1()),
        };
        let needs_labels = purpose != Purpose::Predict;
        let looks_weighted = self.has_weight_besides_1
            && !self.has_later_index_0_or_1
            && (self.has_labels || self.classes == [true; 2]);
        let is_weighted = self.has_proof
            || !had_index_0_or_1 && (looks_weighted || had_weights)
            || had_weights && needs_labels;
        if is_weighted {
            let has_both = self.has_features && had_index_0_or_1 && !needs_labels;
            return if has_both { Err(unclear) } else { Ok(LineStart::LabelAndWeight) };
        }
        let is_like_training = !needs_labels && !had_weights && had_index_0_or_1;
        if self.has_labels || self.has_features || is_like_training {
            Ok(plain)
        } else {
            Err(unclear)
        }
    }
}
