//! libSVM and libFM: `label index:value index:value …`, where the label may be `label:weight`.
//!
//! These lines have no fields, so a row's features fill numbered slots in the order of their
//! indices, and any that are left over go into a list. All slots hash alike, so a feature has one
//! row of weights wherever it stands. The cells are the label, the slots, the list and the weight.

use std::cmp::Ordering;

use super::cells::{CellWriter, Record, to_string};
use super::delimited::Records;
use crate::columns::{Columns, LineStart, parse_number, split_feature, write_feature_token};
use crate::error::{DataError, Problem};

/// The words of a line, without its comment and query id.
pub(crate) fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let line = &line[..memchr::memchr(b'#', line).unwrap_or(line.len())];
    line.split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty() && !word.starts_with(b"qid:"))
}

/// The two halves of a word that is a number, a colon and a number.
pub(crate) fn pair(word: &[u8]) -> Option<(&[u8], &[u8])> {
    let colon = word.iter().position(|&byte| byte == b':')?;
    let halves = (&word[..colon], &word[colon + 1..]);
    parse_number(halves.0).and(parse_number(halves.1)).map(|_| halves)
}

/// Whether a [`pair`] can be a label and its weight.
pub(crate) fn may_be_target(label: &[u8], weight: &[u8]) -> bool {
    matches!(parse_number(label), Some(-1.0 | 0.0 | 1.0)) && !weight.starts_with(b"-")
}

pub(crate) struct Lines<'a> {
    pub(super) records: Records<'a>,
    start: LineStart,
    /// With `--positive`, any number is a label.
    has_any_labels: bool,
    is_version_1: bool,
    /// The list's column.
    list: usize,
    wants_label: bool,
    wants_features: bool,
    cells: CellWriter,
}

struct Feature<'a> {
    word: &'a [u8],
    index: &'a [u8],
    value: f64,
}

impl<'a> Lines<'a> {
    pub(crate) fn new(mut records: Records<'a>, start: LineStart, columns: &Columns) -> Self {
        // With no label, a row of zeros is a blank line.
        records.keeps_blank_lines = start == LineStart::Feature && !columns.is_version_1();
        Lines {
            records,
            start,
            has_any_labels: !columns.positive.is_empty(),
            is_version_1: columns.is_version_1(),
            list: 1 + columns.single_fields(),
            wants_label: true,
            wants_features: true,
            cells: CellWriter::default(),
        }
    }

    pub(super) fn select(&mut self, wanted: &[bool]) {
        self.wants_label = wanted[0];
        self.wants_features = wanted[1..=self.list].contains(&true);
    }

    pub(super) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        let path = self.records.path;
        let cells = &mut self.cells;
        let keeps_blank_lines = self.records.keeps_blank_lines;
        while let Some(record) = self.records.next()? {
            let fail = |problem: Problem| problem.in_file(path).at_line(record.line);
            let mut words = words(record.text()).peekable();
            let first = match words.peek() {
                Some(&first) => first,
                None if keeps_blank_lines && !record.text().contains(&b'#') => b"",
                None => continue,
            };
            let halves = pair(first)
                .filter(|(label, weight)| self.has_any_labels || may_be_target(label, weight));
            let target = match (self.start, halves) {
                _ if !first.contains(&b':') => Some((first, &b"1"[..])),
                (LineStart::LabelAndWeight, Some(halves)) => Some(halves),
                (LineStart::Label, Some(_)) => {
                    return Err(fail(Problem::LabelOrFeature { text: to_string(first) }));
                }
                _ if self.wants_label => {
                    return Err(fail(Problem::NoLabel { text: to_string(first) }));
                }
                _ => None,
            };
            words.next_if(|_| target.is_some());
            let (label, weight) = target.unwrap_or_default();
            cells.start_row();
            cells.text.extend(label);
            cells.end_cell();

            if !self.wants_features {
                // The checksum of version 1 has the whole line here.
                cells.text.extend(record.text());
            }
            let words = words.take_while(|_| self.wants_features);
            write_features(words, self.list - 1, self.is_version_1, cells).map_err(fail)?;
            cells.text.extend(weight);
            cells.end_cell();
            return Ok(Some(cells.record(record.line)));
        }
        Ok(None)
    }
}

/// Adds a cell for each of the `slots`, and one for the list.
pub(crate) fn write_features<'a>(
    words: impl Iterator<Item = &'a [u8]>,
    slots: usize,
    is_version_1: bool,
    cells: &mut CellWriter,
) -> Result<(), Problem> {
    let list = cells.len() + slots;
    let mut features = Vec::new();
    for word in words {
        let bad = || Problem::BadFeature { text: to_string(word) };
        let (index, value) = split_feature(word).ok_or_else(bad)?;
        if value != 0.0 && !value.is_nan() {
            features.push(Feature { word, index, value });
        }
    }
    if !is_version_1 {
        features.sort_unstable_by(Feature::compare);
    }
    for (place, feature) in features.iter().enumerate() {
        if place > slots {
            cells.text.push(b'|');
        }
        match is_version_1 {
            true => write_feature_token(feature.index, feature.value, &mut cells.text),
            false => cells.text.extend(feature.word),
        }
        if cells.len() < list {
            cells.end_cell();
        }
    }
    while cells.len() <= list {
        cells.end_cell();
    }
    Ok(())
}

impl Feature<'_> {
    /// By libFFM's field, then by the index, and then by the value.
    fn compare(&self, other: &Self) -> Ordering {
        fn numbers(index: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
            index.split(|&byte| byte == b':').map(|digits| (digits.len(), digits))
        }
        numbers(self.index).cmp(numbers(other.index)).then(self.value.total_cmp(&other.value))
    }
}
