//! The text of a cell as an id or a label. Trained models depend on every rule here.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::Columns;

/// How the cells of a column become ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum FieldKind {
    /// The text is the id.
    Id,
    /// The number's logarithmic bucket is the id.
    Numeric,
    /// Each member of a `|`-separated list is an id.
    Multi,
}

/// A column that the model learns from.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "SavedField")]
pub struct Field {
    name: String,
    kind: FieldKind,
    hashed_as: String,
    #[serde(skip)]
    seed: u64,
    /// For a numeric field, the ids of 0 to 999. Most numbers in a click log are small counts, and
    /// parsing a float and taking its logarithm would cost more than all the rest.
    #[serde(skip)]
    small_count_ids: Vec<u64>,
}

#[derive(Deserialize)]
struct SavedField {
    name: String,
    kind: FieldKind,
    hashed_as: String,
}

impl From<SavedField> for Field {
    fn from(saved: SavedField) -> Field {
        Field::hashed_as(&saved.name, saved.kind, &saved.hashed_as)
    }
}

impl Field {
    pub(super) fn new(name: &str, kind: FieldKind) -> Field {
        Field::hashed_as(name, kind, name)
    }

    /// Fields with the same `hashed_as` share their ids.
    pub(super) fn hashed_as(name: &str, kind: FieldKind, hashed_as: &str) -> Field {
        let (name, hashed_as) = (name.to_owned(), fold(hashed_as));
        let seed = xxh3_64(hashed_as.as_bytes());
        let mut field = Field { name, kind, hashed_as, seed, small_count_ids: Vec::new() };
        if kind == FieldKind::Numeric {
            field.small_count_ids = (0..1000).map(|count| field.bucket_id(count.into())).collect();
        }
        field
    }

    /// The name as the first file's header spells it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How its cells are read.
    pub fn kind(&self) -> FieldKind {
        self.kind
    }

    #[inline]
    pub(super) fn id(&self, token: &[u8]) -> u64 {
        xxh3_64_with_seed(token, self.seed)
    }

    /// `None` if the text is neither a number nor a way of writing that it is missing.
    #[inline]
    pub(super) fn numeric_id(&self, text: &[u8], notation: Notation) -> Option<u64> {
        match small_count(text) {
            Some(count) => Some(self.small_count_ids[count]),
            None if text.is_empty() => Some(self.id(b"")),
            None => self.any_number_id(text, notation),
        }
    }

    #[inline(never)]
    fn any_number_id(&self, text: &[u8], notation: Notation) -> Option<u64> {
        match notation.number(text) {
            Some(x) if !x.is_nan() => Some(self.bucket_id(x)),
            None if !is_any_of(text, &MISSING) => None,
            _ => Some(self.id(b"")),
        }
    }

    pub(super) fn bucket_id(&self, x: f64) -> u64 {
        self.id(&bucket(x).to_le_bytes())
    }

    /// An empty cell has one member, the missing token, so no bag is empty.
    pub(super) fn member_ids(&self, text: &[u8]) -> impl Iterator<Item = u64> {
        text.split(|&byte| byte == b'|').map(|member| self.id(member.trim_ascii()))
    }
}

/// The form in which column names are compared and hashed.
pub(super) fn fold(name: &str) -> String {
    name.trim().to_lowercase()
}

/// What R, pandas, spreadsheets, databases and the UCI sets write for a missing number.
const MISSING: [&str; 7] = ["NA", "N/A", "#N/A", "null", "None", "\\N", "?"];

/// sign(x) · floor(ln(1 + |x|)²). The infinities saturate.
fn bucket(x: f64) -> i64 {
    let log = x.abs().ln_1p();
    (log * log).copysign(x) as i64
}

/// Reads up to three digits with no branch on their number, which could not be predicted.
#[inline]
fn small_count(text: &[u8]) -> Option<usize> {
    const PLACE_VALUES: [[usize; 2]; 3] = [[0, 0], [10, 0], [100, 10]];
    let [first_place, middle_place] = *PLACE_VALUES.get(text.len().wrapping_sub(1))?;
    let digit = |at: usize| usize::from(text[at].wrapping_sub(b'0'));
    let (first, middle, last) = (digit(0), digit(text.len() / 2), digit(text.len() - 1));
    (first.max(middle).max(last) <= 9).then(|| first * first_place + middle * middle_place + last)
}

/// What stands between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug)]
pub(super) enum Notation {
    Point,
    Comma,
}

/// Sums of many such weights stay finite in f32.
pub(super) const MAX_WEIGHT: f64 = 1e15;

impl Notation {
    fn number(self, text: &[u8]) -> Option<f64> {
        match self {
            Notation::Point => number(text),
            // There a point would separate thousands, or be a mistake.
            Notation::Comma => str::from_utf8(text)
                .ok()
                .filter(|text| !text.contains('.'))?
                .replace(',', ".")
                .parse()
                .ok(),
        }
    }

    pub(super) fn weight(self, text: &[u8]) -> Option<f32> {
        self.number(text)
            .filter(|weight| (0.0..=MAX_WEIGHT).contains(weight))
            .map(|weight| weight as f32)
    }
}

pub(super) fn number(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn is_any_of(text: &[u8], words: &[impl AsRef<str>]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word.as_ref().as_bytes()))
}

/// Decides which labels mean 1.
#[derive(Debug)]
pub(super) struct LabelRule {
    positive: Vec<String>,
    /// So that `--positive 5` matches the `5.0` that a column of floats is saved as.
    positive_numbers: Vec<f64>,
    /// The label's column. Files that were joined have their headers among the rows.
    name: Option<String>,
}

impl LabelRule {
    pub(super) fn new(columns: &Columns) -> LabelRule {
        let positive: Vec<String> =
            columns.positive.iter().map(|text| text.trim().to_owned()).collect();
        let positive_numbers = positive.iter().filter_map(|text| text.parse().ok()).collect();
        LabelRule { positive, positive_numbers, name: columns.label.as_deref().map(fold) }
    }

    /// `None` if the text is no label.
    #[inline]
    pub(super) fn is_positive(&self, text: &[u8]) -> Option<bool> {
        match text {
            [digit @ (b'0' | b'1')] if self.positive.is_empty() => Some(*digit == b'1'),
            _ => self.is_positive_word(text),
        }
    }

    fn is_positive_word(&self, text: &[u8]) -> Option<bool> {
        if !self.positive.is_empty() {
            let listed_number = || number(text).is_some_and(|x| self.positive_numbers.contains(&x));
            let is_positive = is_any_of(text, &self.positive) || listed_number();
            // A column `n` may well hold `y` and `n`.
            let is_name = text.len() > 1 && is_any_of(text, self.name.as_slice());
            return (is_positive || !is_name).then_some(is_positive);
        }
        match number(text) {
            Some(1.0) => Some(true),
            Some(0.0 | -1.0) => Some(false),
            _ if is_any_of(text, &["yes", "y", "true", "t"]) => Some(true),
            _ if is_any_of(text, &["no", "n", "false", "f"]) => Some(false),
            _ => None,
        }
    }
}
