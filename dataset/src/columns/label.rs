//! Reads labels.

use super::number::parse_number;
use super::options::Columns;
use super::spelling::{composed, is_any_of, normalize, yes_or_no};

/// Decides which labels mean 1.
#[derive(Debug)]
pub(crate) struct LabelRule {
    positive: Vec<String>,
    /// So that `--positive 5` matches the `5.0` that a column of floats is saved as.
    positive_numbers: Vec<f64>,
    /// The label's column. Files that were joined have their headers among the rows.
    name: Option<String>,
}

impl LabelRule {
    pub(crate) fn new(columns: &Columns) -> LabelRule {
        let positive: Vec<String> =
            columns.positive.iter().map(|text| text.trim().to_owned()).collect();
        let positive_numbers = positive.iter().filter_map(|text| text.parse().ok()).collect();
        LabelRule { positive, positive_numbers, name: columns.label.as_deref().map(normalize) }
    }

    /// `None` if the text is no label.
    #[inline]
    pub(crate) fn is_positive(&self, text: &[u8]) -> Option<bool> {
        match text {
            [digit @ (b'0' | b'1')] if self.positive.is_empty() => Some(*digit == b'1'),
            _ => self.is_positive_word(text),
        }
    }

    fn is_positive_word(&self, text: &[u8]) -> Option<bool> {
        if !self.positive.is_empty() {
            let listed_number =
                || parse_number(text).is_some_and(|x| self.positive_numbers.contains(&x));
            let is_listed = |text| is_any_of(text, &self.positive);
            let composed = composed(text);
            let is_positive = is_listed(text) || is_listed(&composed) || listed_number();
            // A column `n` may well hold `y` and `n`.
            let is_name = text.len() > 1 && is_any_of(text, self.name.as_slice());
            return (is_positive || !is_name).then_some(is_positive);
        }
        match parse_number(text) {
            Some(1.0) => Some(true),
            Some(0.0 | -1.0) => Some(false),
            _ => yes_or_no(text),
        }
    }
}
