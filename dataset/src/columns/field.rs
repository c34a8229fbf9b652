//! The types of column, and the id that a cell gets in each.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::number::{DecimalMark, is_any_of};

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
    pub(crate) fn new(name: &str, kind: FieldKind) -> Field {
        Field::hashed_as(name, kind, name)
    }

    /// Fields with the same `hashed_as` share their ids.
    pub(crate) fn hashed_as(name: &str, kind: FieldKind, hashed_as: &str) -> Field {
        let name = name.to_owned();
        let hashed_as = normalize(hashed_as);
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

    pub fn kind(&self) -> FieldKind {
        self.kind
    }

    #[inline]
    pub(crate) fn id(&self, token: &[u8]) -> u64 {
        xxh3_64_with_seed(token, self.seed)
    }

    /// `None` if the text is neither a number nor a way of writing that it is missing.
    #[inline]
    pub(crate) fn numeric_id(&self, text: &[u8], decimal_mark: DecimalMark) -> Option<u64> {
        match small_count(text) {
            Some(count) => Some(self.small_count_ids[count]),
            None if text.is_empty() => Some(self.id(b"")),
            None => self.any_number_id(text, decimal_mark),
        }
    }

    #[inline(never)]
    fn any_number_id(&self, text: &[u8], decimal_mark: DecimalMark) -> Option<u64> {
        match decimal_mark.parse(text) {
            Some(x) if !x.is_nan() => Some(self.bucket_id(x)),
            None if !is_any_of(text, &MISSING) => None,
            _ => Some(self.id(b"")),
        }
    }

    pub(crate) fn bucket_id(&self, x: f64) -> u64 {
        self.id(&bucket(x).to_le_bytes())
    }

    /// An empty cell has one member, the missing token, so no bag is empty.
    pub(crate) fn member_ids(&self, text: &[u8]) -> impl Iterator<Item = u64> {
        text.split(|&byte| byte == b'|').map(|member| self.id(member.trim_ascii()))
    }
}

/// The form in which column names are compared and hashed.
pub(crate) fn normalize(name: &str) -> String {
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
    let first = digit(0);
    let middle = digit(text.len() / 2);
    let last = digit(text.len() - 1);
    (first.max(middle).max(last) <= 9).then(|| first * first_place + middle * middle_place + last)
}
