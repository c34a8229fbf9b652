//! Reads dates and timestamps.

use chrono::{Month, NaiveDate};
use serde::{Deserialize, Serialize};

use super::number::split_digits;
use super::spelling::Misfit;

const SECOND: i128 = 1_000_000_000;
const DAY: i128 = 86_400 * SECOND;

/// How to read `3/4/2024`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    Dmy,
    Mdy,
}

/// In nanoseconds since 1970. A time with no zone counts as UTC.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Time {
    pub(super) instant: i128,
    written_day: i128,
}

impl Time {
    pub(super) fn parse(text: &[u8], order: Option<DateOrder>) -> Result<Time, Misfit> {
        let mut scanner = Scanner(text);
        let readings = scanner.date(order).ok_or(Misfit::Date)?;
        let time = scanner.time().filter(|_| scanner.0.is_empty()).ok_or(Misfit::Date)?;
        let day = match readings {
            [Some(one), Some(other)] if one != other => return Err(Misfit::AmbiguousDate),
            [one, other] => one.or(other).ok_or(Misfit::Date)?,
        };
        let written_day = i128::from(day.to_epoch_days()) * DAY;
        Ok(Time { instant: written_day + time, written_day })
    }

    pub(super) fn is_midnight(self) -> bool {
        self.instant % DAY == 0
    }

    /// The midnight that starts its day.
    pub(super) fn date(self) -> i128 {
        if self.is_midnight() { self.instant } else { self.written_day }
    }
}

/// The text that is still to be read. Trying chrono's formats in turn is too slow for every cell.
struct Scanner<'a>(&'a [u8]);

impl Scanner<'_> {
    fn take(&mut self, signs: &[u8]) -> Option<u8> {
        let (&first, rest) = self.0.split_first().filter(|(first, _)| signs.contains(first))?;
        self.0 = rest;
        Some(first)
    }

    fn take_word(&mut self, word: &str) -> bool {
        let text = self.0.trim_ascii_start();
        let is_there =
            text.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word.as_bytes()));
        if is_there {
            self.0 = &text[word.len()..];
        }
        is_there
    }

    /// A number with one of these numbers of digits.
    fn number(&mut self, lengths: &[usize]) -> Option<u32> {
        let (digits, rest) = split_digits(self.0);
        if !lengths.contains(&digits.len()) {
            return None;
        }
        self.0 = rest;
        Some(digits.iter().fold(0, |value, digit| 10 * value + u32::from(digit - b'0')))
    }

    fn month_name(&mut self) -> Option<u32> {
        let letters = self.0.iter().take_while(|byte| byte.is_ascii_alphabetic()).count();
        let month: Month = str::from_utf8(&self.0[..letters]).ok()?.parse().ok()?;
        self.0 = &self.0[letters..];
        Some(month.number_from_month())
    }

    fn year(&mut self, may_be_short: bool) -> Option<u32> {
        if let Some(year) = self.number(&[4]) {
            return Some(year);
        }
        // The century is the one that POSIX gives.
        let year = self.number(&[2]).filter(|_| may_be_short)?;
        Some(if year < 69 { 2000 + year } else { 1900 + year })
    }

    /// The days that it can mean.
    fn date(&mut self, order: Option<DateOrder>) -> Option<[Option<NaiveDate>; 2]> {
        let date = |year: u32, month, day| NaiveDate::from_ymd_opt(year as i32, month, day);
        if let Some(year) = self.number(&[4]) {
            let sign = self.take(b"-/.")?;
            let month = self.number(&[1, 2])?;
            self.take(&[sign])?;
            return Some([date(year, month, self.number(&[1, 2])?), None]);
        }
        if let Some(month) = self.month_name() {
            self.take(b" ")?;
            let day = self.number(&[1, 2])?;
            self.take(b",");
            self.take(b" ")?;
            return Some([date(self.year(false)?, month, day), None]);
        }
        let first = self.number(&[1, 2])?;
        let sign = self.take(b"-/. ")?;
        if let Some(month) = self.month_name() {
            self.take(&[sign])?;
            return Some([date(self.year(true)?, month, first), None]);
        }
        let second = self.number(&[1, 2]).filter(|_| sign != b' ')?;
        self.take(&[sign])?;
        // 1.2.10 is a version.
        let year = self.year(sign == b'/')?;
        let day_first = date(year, second, first).filter(|_| order != Some(DateOrder::Mdy));
        let month_first = date(year, first, second).filter(|_| order != Some(DateOrder::Dmy));
        Some([day_first, month_first])
    }

    /// The nanoseconds from the day's midnight in UTC.
    fn time(&mut self) -> Option<i128> {
        if self.take(b"Tt ").is_none() {
            return Some(0);
        }
        let mut hour = self.number(&[1, 2]).filter(|&hour| hour < 24)?;
        self.take(b":")?;
        let minute = self.number(&[2]).filter(|&minute| minute < 60)?;
        let mut second = 0;
        let mut fraction = 0;
        if self.take(b":").is_some() {
            second = self.number(&[2]).filter(|&second| second <= 60)?;
        }
        if self.take(b".,").is_some() {
            let (digits, rest) = split_digits(self.0);
            self.0 = rest;
            let nine = digits.iter().chain(std::iter::repeat(&b'0')).take(9);
            fraction = nine.fold(0, |value, digit| 10 * value + i128::from(digit - b'0'));
        }
        if self.take_word("AM") {
            hour %= 12;
        } else if self.take_word("PM") {
            hour = hour % 12 + 12;
        }
        let seconds = i128::from(3600 * hour + 60 * minute + second) - self.zone()?;
        Some(seconds * SECOND + fraction)
    }

    /// The seconds east of UTC.
    fn zone(&mut self) -> Option<i128> {
        if self.0.is_empty() || self.take_word("Z") || self.take_word("UTC") {
            return Some(0);
        }
        self.take(b" ");
        let sign = if self.take(b"+-")? == b'-' { -1 } else { 1 };
        let minutes = if let Some(both) = self.number(&[4]) {
            60 * (both / 100) + both % 100
        } else {
            let hours = self.number(&[2])?;
            60 * hours + if self.take(b":").is_some() { self.number(&[2])? } else { 0 }
        };
        Some(sign * 60 * i128::from(minutes))
    }
}
