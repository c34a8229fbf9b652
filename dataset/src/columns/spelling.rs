//! The words that stand for values, and text in the form in which it is compared.

use std::borrow::Cow;

use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

/// Why a cell has no value in its column's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Misfit {
    Number,
    Date,
    /// It is a date with the day first, and another with the month first.
    AmbiguousDate,
    /// numpy has left out its middle.
    ShortenedList,
}

/// What programs write for a null. Unlike the others, these are hardly ever a list's text.
const NULLS: [&str; 6] = ["null", "None", "\\N", "NaN", "NaT", "<NA>"];
/// What R, spreadsheets and the UCI sets write.
const NOT_AVAILABLE: [&str; 4] = ["NA", "N/A", "#N/A", "?"];

pub(super) fn is_any_of(text: &[u8], words: &[impl AsRef<str>]) -> bool {
    words.iter().any(|word| text.eq_ignore_ascii_case(word.as_ref().as_bytes()))
}

pub(super) fn is_null(text: &[u8]) -> bool {
    text.is_empty() || is_any_of(text, &NULLS)
}

/// In a column of booleans, numbers or times.
pub(super) fn is_missing(text: &[u8]) -> bool {
    is_null(text) || is_any_of(text, &NOT_AVAILABLE)
}

pub(super) fn true_or_false(text: &[u8]) -> Option<bool> {
    let is_true = text.eq_ignore_ascii_case(b"true");
    (is_true || text.eq_ignore_ascii_case(b"false")).then_some(is_true)
}

/// All the words for a truth value, where one is expected.
pub(super) fn yes_or_no(text: &[u8]) -> Option<bool> {
    let is_yes = is_any_of(text, &["yes", "y", "true", "t"]);
    (is_yes || is_any_of(text, &["no", "n", "false", "f"])).then_some(is_yes)
}

/// Unicode's NFC. Parquet's binary values are no text, and stay as they are.
pub(super) fn composed(bytes: &[u8]) -> Cow<'_, [u8]> {
    if !bytes.is_ascii()
        && let Ok(text) = str::from_utf8(bytes)
        && is_nfc_quick(text.chars()) != IsNormalized::Yes
    {
        return text.nfc().collect::<String>().into_bytes().into();
    }
    bytes.into()
}

/// The form in which column names are compared and hashed.
pub(crate) fn normalize(name: &str) -> String {
    let name = name.trim().to_lowercase();
    if name.is_ascii() { name } else { name.nfc().collect() }
}

/// The index and the value of libSVM's `index:value`. libFFM's `field:index` is an index too.
pub(crate) fn split_feature(word: &[u8]) -> Option<(&[u8], f64)> {
    let colon = word.iter().rposition(|&byte| byte == b':')?;
    let index = &word[..colon];
    if index.is_empty() || !index.iter().all(|&byte| byte.is_ascii_digit() || byte == b':') {
        return None;
    }
    match &word[colon + 1..] {
        b"1" => Some((index, 1.0)),
        value => Some((index, str::from_utf8(value).ok()?.parse().ok()?)),
    }
}
