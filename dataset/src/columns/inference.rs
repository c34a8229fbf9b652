//! Chooses a column's type from its cells.
//!
//! The choice rests on how many distinct cells there are of each form, counted up to a limit. So it
//! is the same in whatever order the rows are seen, and however they are shared among workers.
//! The one exception is the share of fractions, which every worker takes from the same first rows.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::field::{Dialect, Field};
use super::kind::FieldKind;
use super::list::is_list;
use super::number::{Decimal, DecimalMark, Formatting, formatting};
use super::spelling::{Misfit, composed, is_any_of, is_missing, true_or_false};
use super::time::{DateOrder, Time};

/// With no more distinct values than this, a column learns well as text, whatever it holds.
const MANY: usize = 64;
/// So many cells of another form are strays, and leave the column's type alone.
const FEW: usize = 16;
const MAX_KEPT_BYTES: usize = 80;
const RECENT_CELLS: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Boolean,
    Whole,
    /// `007`.
    Padded,
    Fraction,
    /// `1,234.5`.
    Formatted,
    /// `16 GB`.
    WithUnit,
    Date,
    Timestamp,
    List,
    Word,
}

const FORMS: usize = Form::Word as usize + 1;

impl Form {
    /// `None` for a way of writing that the value is missing.
    fn of(text: &[u8], mark: DecimalMark) -> Option<Form> {
        if let Some(number) = Decimal::parse(text, mark) {
            return Some(match (number.is_whole(), number.is_padded()) {
                (false, _) => Form::Fraction,
                (true, false) => Form::Whole,
                (true, true) => Form::Padded,
            });
        }
        let time = || match Time::parse(text, None) {
            Err(Misfit::AmbiguousDate) => Time::parse(text, Some(DateOrder::Dmy)),
            time => time,
        };
        Some(match text {
            _ if is_missing(text) => return None,
            _ if true_or_false(text).is_some() => Form::Boolean,
            _ if let Ok(time) = time() => match time.is_midnight() {
                true => Form::Date,
                false => Form::Timestamp,
            },
            _ if is_any_of(text, &["inf", "-inf", "infinity", "-infinity"]) => Form::Fraction,
            _ => match formatting(text) {
                // `(1,234.5)` is an accountant's negative number, and no tuple.
                Some(Formatting::Marks) if !text.contains(&b'|') => Form::Formatted,
                _ if is_list(text) => Form::List,
                Some(Formatting::UnitOnly) => Form::WithUnit,
                _ => Form::Word,
            },
        })
    }
}

/// What a column's cells have shown so far.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Evidence {
    /// For each form, up to one more than [`MANY`].
    cells: [BTreeSet<String>; FORMS],
    first: Option<String>,
    /// Among the first rows alone, the cells that are not missing, and those with a fraction.
    sampled: usize,
    sampled_fractions: usize,
    is_mostly_fractions: bool,
    /// Hashes of cells that were looked at, so that a frequent one is not looked at again.
    #[serde(skip)]
    recent: Vec<u32>,
}

impl Evidence {
    #[inline]
    pub(crate) fn observe(&mut self, text: &[u8], dialect: Dialect) {
        let hash = xxh3_64(text);
        let tag = (hash >> 32) as u32 | 1;
        if self.recent.get(hash as usize % RECENT_CELLS) != Some(&tag) {
            self.observe_new(text, hash, dialect);
        }
    }

    fn observe_new(&mut self, text: &[u8], hash: u64, dialect: Dialect) {
        self.recent.resize(RECENT_CELLS, 0);
        self.recent[hash as usize % RECENT_CELLS] = (hash >> 32) as u32 | 1;
        if self.has_many_words() && !is_list(text) {
            return;
        }
        let Some(form) = Form::of(text, dialect.decimal_mark) else { return };
        let cells = &mut self.cells[form as usize];
        if cells.len() <= MANY {
            let start = String::from_utf8_lossy(&composed(&text[..text.len().min(MAX_KEPT_BYTES)]))
                .into_owned();
            self.first.get_or_insert_with(|| start.clone());
            cells.insert(if text.len() > MAX_KEPT_BYTES { format!("{hash:x}…") } else { start });
        }
    }

    /// To be called after `observe`, for the first rows.
    pub(crate) fn count_sampled(&mut self, text: &[u8], dialect: Dialect) {
        let number = Decimal::parse(text, dialect.decimal_mark);
        self.sampled += usize::from(number.is_some() || !is_missing(text));
        self.sampled_fractions += usize::from(number.is_some_and(|number| !number.is_whole()));
        self.is_mostly_fractions =
            5 * self.sampled_fractions >= 4 * self.sampled && self.count(&[Form::Fraction]) > MANY;
    }

    /// If a few fractions are all that keeps many whole numbers from being ids, one of them.
    pub(crate) fn stray_fraction(&self) -> Option<&str> {
        let is_stray = self.count(&[Form::Whole]) > MANY && self.count(&[Form::Fraction]) <= FEW;
        self.cells[Form::Fraction as usize].first().filter(|_| is_stray).map(String::as_str)
    }

    /// If so, nothing but lists can change the column's type.
    #[inline]
    pub(crate) fn has_many_words(&self) -> bool {
        self.cells[Form::Word as usize].len() > MANY
    }

    /// If so, no cell can change the column's type.
    #[inline]
    pub(crate) fn has_many_lists(&self) -> bool {
        self.cells[Form::List as usize].len() > FEW
    }

    /// Adds what later rows have shown.
    pub(crate) fn merge(&mut self, later: Evidence) {
        for (cells, more) in self.cells.iter_mut().zip(later.cells) {
            for cell in more {
                if cells.len() <= MANY {
                    cells.insert(cell);
                }
            }
        }
        self.first = self.first.take().or(later.first);
    }

    /// The start of the first cell that was not missing.
    pub(crate) fn first(&self) -> Option<&str> {
        self.first.as_deref()
    }

    /// A number that is written for people to read, if the column holds little else.
    pub(crate) fn formatted_number(&self) -> Option<&str> {
        use Form::*;
        let is_numbers = self.others(&[Whole, Padded, Fraction, Formatted, WithUnit]).count() == 0;
        self.cells[Formatted as usize].first().filter(|_| is_numbers).map(String::as_str)
    }

    fn count(&self, forms: &[Form]) -> usize {
        forms.iter().map(|&form| self.cells[form as usize].len()).sum()
    }

    fn others(&self, forms: &[Form]) -> impl Iterator<Item = &String> {
        let is_other = |(at, _): &(usize, _)| forms.iter().all(|&form| form as usize != *at);
        self.cells.iter().enumerate().filter(is_other).flat_map(|(_, cells)| cells)
    }

    fn has_only(&self, forms: &[Form]) -> bool {
        self.count(forms) > 0 && self.others(forms).count() == 0
    }

    /// The other cells, if they are strays among many of these forms.
    fn strays(&self, forms: &[Form]) -> Option<Vec<String>> {
        let others: Vec<String> = self.others(forms).cloned().collect();
        (self.count(forms) > MANY && others.len() <= FEW).then_some(others)
    }

    /// `field`, with the type that fits. With `is_ids` that is no quantity and no list.
    pub(crate) fn decide(&self, field: &Field, is_ids: bool) -> Field {
        use Form::*;
        let has = |form| self.count(&[form]) > 0;
        let plainly = |kind| field.with_type(kind, Vec::new());
        if !is_ids && has(List) && (self.has_many_lists() || self.others(&[List]).count() <= MANY) {
            return plainly(FieldKind::List);
        }
        if !is_ids && has(Fraction) && self.has_only(&[Whole, Padded, Fraction]) {
            return plainly(FieldKind::Quantity);
        }
        // A formatted number is then refused with its line, where as text it would teach nothing.
        let numbers: &[Form] = match has(Formatted) {
            true => &[Whole, Padded, Fraction, Formatted, WithUnit],
            false => &[Whole, Padded, Fraction],
        };
        if !is_ids && let Some(words) = self.strays(numbers) {
            if has(Fraction) {
                return field.with_type(FieldKind::Quantity, words);
            } else if has(Formatted) && !has(Padded) {
                return plainly(FieldKind::Whole);
            }
        }
        if !is_ids && self.is_mostly_fractions {
            return plainly(FieldKind::Quantity);
        }
        let time = if has(Timestamp) { FieldKind::Timestamp } else { FieldKind::Date };
        if self.has_only(&[Boolean]) {
            plainly(FieldKind::Boolean)
        } else if self.has_only(&[Boolean, Whole]) {
            plainly(FieldKind::Whole)
        } else if self.has_only(&[Date, Timestamp]) {
            plainly(time)
        } else if let Some(words) = self.strays(&[Date, Timestamp]) {
            field.with_type(time, words)
        } else {
            plainly(FieldKind::Text)
        }
    }
}
