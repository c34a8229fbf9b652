//! Reads numbers: as floats, and exactly where they are whole.

use crate::limits::MAX_WEIGHT;

/// With an exponent, a number of more digits is a float that is merely large, and no id.
const MAX_EXPANDED_DIGITS: i64 = 20;
const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];
const GROUP_SEPARATORS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// What stands between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DecimalMark {
    Point,
    Comma,
    /// Typed data has numbers of its own, and text that may be as in a delimited file.
    Either,
}

impl DecimalMark {
    pub(super) fn parse(self, text: &[u8]) -> Option<f64> {
        match self {
            DecimalMark::Point => parse_number(text),
            // There a point would separate thousands, or be a mistake.
            DecimalMark::Comma if text.contains(&b'.') => None,
            DecimalMark::Comma | DecimalMark::Either => {
                str::from_utf8(text).ok()?.replace(',', ".").parse().ok()
            }
        }
    }

    pub(crate) fn weight(self, text: &[u8]) -> Option<f32> {
        let weight = self.parse(text)?;
        (0.0..=MAX_WEIGHT).contains(&weight).then_some(weight as f32)
    }

    /// For the cells of Parquet, JSON and the like.
    pub(crate) fn of_typed_data(has_decimal_comma: bool) -> DecimalMark {
        if has_decimal_comma { DecimalMark::Either } else { DecimalMark::Point }
    }

    fn is(self, byte: u8) -> bool {
        matches!(
            (self, byte),
            (Self::Point | Self::Either, b'.') | (Self::Comma | Self::Either, b',')
        )
    }
}

pub(crate) fn parse_number(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Reads up to three digits with no branch on their number, which could not be predicted.
#[inline]
pub(super) fn small_count(text: &[u8]) -> Option<usize> {
    const PLACE_VALUES: [[usize; 2]; 3] = [[0, 0], [10, 0], [100, 10]];
    let [first_place, middle_place] = *PLACE_VALUES.get(text.len().wrapping_sub(1))?;
    let digit = |at: usize| usize::from(text[at].wrapping_sub(b'0'));
    let first = digit(0);
    let middle = digit(text.len() / 2);
    let last = digit(text.len() - 1);
    (first.max(middle).max(last) <= 9).then(|| first * first_place + middle * middle_place + last)
}

/// Whether it is a whole number's one spelling already, and not negative.
#[inline]
pub(super) fn is_plain_whole(text: &[u8]) -> bool {
    matches!(text, [b'0'] | [b'1'..=b'9', ..]) && text.iter().all(u8::is_ascii_digit)
}

pub(super) fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}

/// A number as it is written, so that ids of any length stay exact.
pub(super) struct Decimal<'a> {
    is_negative: bool,
    whole: &'a [u8],
    fraction: &'a [u8],
    exponent: i32,
}

impl<'a> Decimal<'a> {
    pub(super) fn parse(text: &'a [u8], mark: DecimalMark) -> Option<Self> {
        let has_sign = matches!(text.first()?, b'-' | b'+');
        let (whole, rest) = split_digits(&text[usize::from(has_sign)..]);
        let (fraction, rest) = match rest {
            [first, rest @ ..] if mark.is(*first) => split_digits(rest),
            _ => (&[][..], rest),
        };
        let exponent = match rest {
            [] => 0,
            [b'e' | b'E', exponent @ ..] => str::from_utf8(exponent).ok()?.parse().ok()?,
            _ => return None,
        };
        let has_digits = !whole.is_empty() || !fraction.is_empty();
        has_digits.then_some(Decimal { is_negative: text[0] == b'-', whole, fraction, exponent })
    }

    /// Whether it has leading zeros, as codes do.
    pub(super) fn is_padded(&self) -> bool {
        matches!(self.whole, [b'0', _, ..])
    }

    fn digits(&self) -> impl DoubleEndedIterator<Item = u8> {
        self.whole.iter().chain(self.fraction).copied()
    }

    /// How many of the digits come before the mark, once the exponent has moved it.
    fn point(&self) -> i64 {
        self.whole.len() as i64 + i64::from(self.exponent)
    }

    pub(super) fn is_whole(&self) -> bool {
        let zeros = self.digits().rev().take_while(|&digit| digit == b'0').count();
        let significant = (self.whole.len() + self.fraction.len() - zeros) as i64;
        let is_short = self.exponent <= 0 || self.point() <= MAX_EXPANDED_DIGITS;
        is_short && (significant == 0 || significant <= self.point())
    }

    /// The one spelling of a number that [is whole](Self::is_whole).
    pub(super) fn whole_digits(&self) -> Vec<u8> {
        let digits =
            self.digits().chain(std::iter::repeat(b'0')).take(self.point().max(0) as usize);
        let mut digits: Vec<u8> = digits.skip_while(|&digit| digit == b'0').collect();
        if digits.is_empty() {
            digits.push(b'0');
        } else if self.is_negative {
            digits.insert(0, b'-');
        }
        digits
    }
}

/// A number that was written for people to read.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Formatting {
    /// `1,234.5`, `12,5`, `$3`, `45%`, `(3.5)` or `1.5 kg`.
    Marks,
    /// `16 GB`, which is as likely a name.
    UnitOnly,
}

/// For text that is no [`Decimal`].
pub(super) fn formatting(text: &[u8]) -> Option<Formatting> {
    const MAX_UNIT_CHARS: usize = 5;
    let is_digit = |sign: char| sign.is_ascii_digit() || ('０'..='９').contains(&sign);
    let text = str::from_utf8(text).ok()?;
    let start = text.find(is_digit)?;
    let (last, digit) = text.char_indices().rfind(|&(_, sign)| is_digit(sign))?;
    let prefix = &text[..start];
    let (number, unit) = text[start..].split_at(last + digit.len_utf8() - start);
    let is_prefix = |sign: char| "+-−( ".contains(sign) || CURRENCIES.contains(&sign);
    if !prefix.chars().all(is_prefix) || unit.trim().chars().count() > MAX_UNIT_CHARS {
        return None;
    }
    let marks: Vec<char> = number.chars().filter(|&sign| !is_digit(sign)).collect();
    let lengths: Vec<usize> =
        number.split(|sign| !is_digit(sign)).map(|run| run.chars().count()).collect();
    let has_fraction = match marks[..] {
        [mark @ (',' | '.' | '．')] | [_, .., mark @ (',' | '.')] => {
            marks.len() == 1 || mark != marks[0]
        }
        _ => false,
    };
    let groups = marks.len() - usize::from(has_fraction);
    let is_grouped = (groups == 0 || lengths[0] <= 3)
        && lengths[1..=groups].iter().all(|&length| length == 3)
        && marks[..groups].iter().all(|mark| *mark == marks[0] && GROUP_SEPARATORS.contains(mark));
    if !is_grouped {
        return None;
    }
    let is_plain = marks.is_empty() && number.is_ascii() && !text.contains(CURRENCIES);
    let has_unit = unit.contains(char::is_alphabetic);
    match (is_plain && !unit.contains('%'), has_unit) {
        (true, true) => Some(Formatting::UnitOnly),
        (true, false) if !prefix.contains(['−', '(']) => None,
        _ => Some(Formatting::Marks),
    }
}
