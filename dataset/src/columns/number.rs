//! Reads numbers, and the words that stand for values.

use crate::limits::MAX_WEIGHT;

/// What stands between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DecimalMark {
    Point,
    Comma,
}

impl DecimalMark {
    pub(super) fn parse(self, text: &[u8]) -> Option<f64> {
        match self {
            DecimalMark::Point => parse_number(text),
            // There a point would separate thousands, or be a mistake.
            DecimalMark::Comma if text.contains(&b'.') => None,
            DecimalMark::Comma => str::from_utf8(text).ok()?.replace(',', ".").parse().ok(),
        }
    }

    pub(crate) fn weight(self, text: &[u8]) -> Option<f32> {
        let weight = self.parse(text)?;
        (0.0..=MAX_WEIGHT).contains(&weight).then_some(weight as f32)
    }
}

pub(crate) fn parse_number(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub(super) fn is_any_of(text: &[u8], words: &[impl AsRef<str>]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word.as_ref().as_bytes()))
}
