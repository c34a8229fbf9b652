//! The text of a cell as an id or a label. Trained models depend on every rule here.

use std::sync::LazyLock;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// How the cells of a column become ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FieldKind {
    /// The text is the id.
    Id,
    /// The number's logarithmic bucket is the id.
    Numeric,
    /// Each member of a `|`-separated list is an id.
    Multi,
}

/// A column that the model learns from.
#[derive(Clone, Debug)]
pub struct Field {
    name: String,
    kind: FieldKind,
    seed: u64,
}

impl Field {
    pub(super) fn new(name: &str, kind: FieldKind) -> Field {
        Field { name: name.to_owned(), kind, seed: xxh3_64(fold(name).as_bytes()) }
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
    pub(super) fn numeric_id(&self, text: &[u8]) -> Option<u64> {
        let bucket = match small_count(text).and_then(|count| SMALL_BUCKETS.get(count)) {
            Some(&bucket) => i64::from(bucket),
            None if text.is_empty() => return Some(self.id(b"")),
            None => match number(text) {
                Some(x) if !x.is_nan() => bucket(x),
                None if !is_any_of(text, &MISSING) => return None,
                _ => return Some(self.id(b"")),
            },
        };
        Some(self.id(&bucket.to_le_bytes()))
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

/// Most numbers in a click log are small counts, and a logarithm costs more than all the rest.
static SMALL_BUCKETS: LazyLock<[u8; 10_000]> =
    LazyLock::new(|| std::array::from_fn(|count| bucket(count as f64) as u8));

/// sign(x) · floor(ln(1 + |x|)²). The infinities saturate.
fn bucket(x: f64) -> i64 {
    let log = x.abs().ln_1p();
    (log * log).copysign(x) as i64
}

#[inline]
fn small_count(text: &[u8]) -> Option<usize> {
    if !(1..=4).contains(&text.len()) {
        return None;
    }
    text.iter().try_fold(0, |count, byte| {
        byte.is_ascii_digit().then(|| count * 10 + usize::from(byte - b'0'))
    })
}

fn number(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn is_any_of(text: &[u8], words: &[impl AsRef<str>]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word.as_ref().as_bytes()))
}

/// Decides which labels mean 1.
#[derive(Debug)]
pub(super) struct LabelRule {
    pub(super) positive: Vec<String>,
    /// So that `--positive 5` matches the `5.0` that a column of floats is saved as.
    positive_numbers: Vec<f64>,
}

impl LabelRule {
    pub(super) fn new(positive: &[String]) -> LabelRule {
        let positive: Vec<String> = positive.iter().map(|text| text.trim().to_owned()).collect();
        let positive_numbers = positive.iter().filter_map(|text| text.parse().ok()).collect();
        LabelRule { positive, positive_numbers }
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
            return Some(is_any_of(text, &self.positive) || listed_number());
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
