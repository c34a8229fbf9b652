//! A column that the model learns from, and the id that each of its cells gets.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::kind::FieldKind;
use super::number::{Decimal, DecimalMark, Formatting, formatting, is_plain_whole, small_count};
use super::quantity::{Quantity, QuantityIds, finite};
use super::spelling::{self, Misfit, composed, is_missing, normalize, split_feature};
use super::time::{DateOrder, Time};
use super::{list, version1};

/// How one file writes numbers and dates.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dialect {
    pub(crate) decimal_mark: DecimalMark,
    pub(crate) date_order: Option<DateOrder>,
}

/// The shares of a column's values that a model has no row for, and that are missing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    pub unseen: f64,
    pub empty: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "SavedField", into = "SavedField")]
pub struct Field {
    saved: SavedField,
    seed: u64,
    quantity_ids: QuantityIds,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedField {
    name: String,
    #[serde(rename = "type", alias = "kind")]
    kind: FieldKind,
    hashed_as: String,
    /// Where each bucket of a quantity starts, except the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    cuts: Vec<f64>,
    /// The number of the first bucket, which falls when `--init` adds cuts below the others.
    #[serde(default, skip_serializing_if = "is_zero")]
    first_bucket: i32,
    /// The text, such as `unknown`, that training found among the numbers or times.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    words: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    example: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    held_out: Option<Rates>,
}

fn is_zero(number: &i32) -> bool {
    *number == 0
}

impl From<SavedField> for Field {
    fn from(saved: SavedField) -> Field {
        let seed = xxh3_64(saved.hashed_as.as_bytes());
        let mut field = Field { saved, seed, quantity_ids: QuantityIds::default() };
        if field.kind() == FieldKind::Quantity {
            let numbers = (i64::from(field.saved.first_bucket)..).take(field.cuts().len() + 1);
            let buckets = numbers.map(|it| field.id(&it.to_le_bytes()));
            let words = field.words().iter().map(|word| field.text_id(word.as_bytes()));
            let others = [field.missing_id()].into_iter().chain(words);
            field.quantity_ids = QuantityIds::new(field.cuts(), buckets.collect(), others);
        }
        field
    }
}

impl From<Field> for SavedField {
    fn from(field: Field) -> SavedField {
        field.saved
    }
}

impl Field {
    pub(crate) fn new(name: &str, kind: FieldKind) -> Field {
        Field::hashed_as(name, kind, name)
    }

    /// Fields with the same `hashed_as` share their ids.
    pub(crate) fn hashed_as(name: &str, kind: FieldKind, hashed_as: &str) -> Field {
        let hashed_as = match kind.is_version_1() {
            true => hashed_as.trim().to_lowercase(),
            false => normalize(hashed_as),
        };
        Field::from(SavedField {
            name: name.to_owned(),
            kind,
            hashed_as,
            cuts: Vec::new(),
            first_bucket: 0,
            words: Vec::new(),
            example: None,
            held_out: None,
        })
    }

    pub(super) fn with_type(&self, kind: FieldKind, words: Vec<String>) -> Field {
        Field::from(SavedField { kind, words, ..self.saved.clone() })
    }

    /// The buckets between the cuts that it has keep their ids.
    pub(crate) fn add_cuts(&mut self, below: &[f64], above: &[f64]) {
        let cuts = [below, self.cuts(), above].concat();
        let first_bucket = self.saved.first_bucket.saturating_sub(below.len() as i32);
        *self = Field::from(SavedField { cuts, first_bucket, ..self.saved.clone() });
    }

    pub(crate) fn set_example(&mut self, example: Option<String>) {
        self.saved.example = example;
    }

    pub fn set_held_out(&mut self, rates: Option<Rates>) {
        self.saved.held_out = rates;
    }

    /// The name as the first file's header spells it.
    pub fn name(&self) -> &str {
        &self.saved.name
    }

    pub fn kind(&self) -> FieldKind {
        self.saved.kind
    }

    pub(crate) fn cuts(&self) -> &[f64] {
        &self.saved.cuts
    }

    pub(crate) fn words(&self) -> &[String] {
        &self.saved.words
    }

    /// The first value that training saw.
    pub(crate) fn example(&self) -> Option<&str> {
        self.saved.example.as_deref()
    }

    /// How the test rows fared when training ended.
    pub fn held_out(&self) -> Option<Rates> {
        self.saved.held_out
    }

    #[inline]
    pub(crate) fn id(&self, token: &[u8]) -> u64 {
        xxh3_64_with_seed(token, self.seed)
    }

    pub(crate) fn missing_id(&self) -> u64 {
        self.id(b"")
    }

    pub(crate) fn text_id(&self, text: &[u8]) -> u64 {
        self.id(&composed(text))
    }

    /// For a boolean too, so that `true` and `1` are one value.
    #[inline]
    pub(crate) fn whole_id(&self, text: &[u8], dialect: Dialect) -> Result<u64, Misfit> {
        if is_plain_whole(text) { Ok(self.id(text)) } else { self.other_whole_id(text, dialect) }
    }

    fn other_whole_id(&self, text: &[u8], dialect: Dialect) -> Result<u64, Misfit> {
        let truth = match self.kind() {
            FieldKind::Boolean => spelling::yes_or_no,
            _ => spelling::true_or_false,
        };
        match Decimal::parse(text, dialect.decimal_mark) {
            Some(number) if number.is_whole() => Ok(self.id(&number.whole_digits())),
            None if is_missing(text) => Ok(self.missing_id()),
            None if let Some(truth) = truth(text) => Ok(self.id(if truth { b"1" } else { b"0" })),
            None if formatting(text) == Some(Formatting::Marks) => Err(Misfit::Number),
            _ => Ok(self.text_id(text)),
        }
    }

    pub(crate) fn time_id(&self, text: &[u8], dialect: Dialect) -> Result<u64, Misfit> {
        match Time::parse(text, dialect.date_order) {
            Ok(time) if self.kind() == FieldKind::Date => Ok(self.id(&time.date().to_le_bytes())),
            Ok(time) => Ok(self.id(&time.instant.to_le_bytes())),
            Err(_) if is_missing(text) => Ok(self.missing_id()),
            Err(_) if self.word(text).is_some() => Ok(self.text_id(text)),
            Err(misfit) => Err(misfit),
        }
    }

    fn word(&self, text: &[u8]) -> Option<usize> {
        let text = composed(text);
        self.words().iter().position(|word| word.as_bytes() == &*text)
    }

    #[inline]
    pub(crate) fn quantity(&self, text: &[u8], dialect: Dialect) -> Result<Quantity, Misfit> {
        match small_count(text) {
            Some(count) => Ok(Quantity::small_count(count)),
            None if text.is_empty() => Ok(Quantity::MISSING),
            None => self.any_quantity(text, dialect),
        }
    }

    #[inline(never)]
    fn any_quantity(&self, text: &[u8], dialect: Dialect) -> Result<Quantity, Misfit> {
        match dialect.decimal_mark.parse(text) {
            Some(x) if !x.is_nan() => Ok(Quantity::number(x)),
            None if let Some(word) = self.word(text) => Ok(Quantity::word(word)),
            None if !is_missing(text) => Err(Misfit::Number),
            _ => Ok(Quantity::MISSING),
        }
    }

    #[inline]
    pub(crate) fn quantity_id(&self, quantity: Quantity) -> u64 {
        self.quantity_ids.get(self.cuts(), quantity)
    }

    pub(crate) fn numeric_id(&self, text: &[u8], dialect: Dialect) -> Result<u64, Misfit> {
        Ok(match version1::bucket(text, dialect.decimal_mark)? {
            Some(bucket) => self.id(&bucket.to_le_bytes()),
            None => self.missing_id(),
        })
    }

    /// The id of a libSVM feature's index, and the bits of its value.
    pub(crate) fn feature(&self, text: &[u8]) -> [u64; 2] {
        let (index, value) = split_feature(text).unwrap_or((text, 1.0));
        [self.id(index), finite(value).to_bits()]
    }

    /// Appends at least one id, or for libSVM at least one [feature](Self::feature).
    pub(crate) fn push_members(&self, text: &[u8], out: &mut Vec<u64>) -> Result<(), Misfit> {
        let between_bars = text.split(|&byte| byte == b'|');
        match self.kind() {
            FieldKind::Features => out.extend(between_bars.flat_map(|word| self.feature(word))),
            FieldKind::Multi => out.extend(between_bars.map(|member| self.id(member.trim_ascii()))),
            _ => list::for_each_member(text, |member| out.push(self.member_id(member)))?,
        }
        Ok(())
    }

    fn member_id(&self, text: &[u8]) -> u64 {
        // Without a point, `1e5` is as likely a hexadecimal id.
        if text.contains(&b'.')
            && let Some(number) = Decimal::parse(text, DecimalMark::Point)
            && number.is_whole()
            && !number.is_padded()
        {
            return self.id(&number.whole_digits());
        }
        match spelling::true_or_false(text) {
            Some(truth) => self.id(if truth { b"true" } else { b"false" }),
            None => self.text_id(text),
        }
    }
}
