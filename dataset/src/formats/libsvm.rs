//! libSVM and libFM: `label index:value index:value …`.
//!
//! These lines have no fields, so a row's features fill numbered slots, and any that are left over
//! go into a list. All slots hash alike, so a feature has one row of weights wherever it stands.

use std::io::Write;
use std::path::Path;

use super::cells::{CellWriter, Record, to_string};
use super::delimited::Records;
use crate::columns::parse_number;
use crate::error::{DataError, Problem};

/// The words of a line, without its comment and query id.
pub(crate) fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let line = &line[..memchr::memchr(b'#', line).unwrap_or(line.len())];
    line.split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty() && !word.starts_with(b"qid:"))
}

/// The index and the value. libFFM's `field:index` is an index too.
pub(crate) fn feature(word: &[u8]) -> Option<(&[u8], f64)> {
    let colon = memchr::memrchr(b':', word)?;
    let is_index =
        colon > 0 && word[..colon].iter().all(|&byte| byte.is_ascii_digit() || byte == b':');
    Some((&word[..colon], parse_number(&word[colon + 1..]).filter(|_| is_index)?))
}

pub(crate) struct Lines<'a> {
    path: &'a Path,
    records: Records<'a>,
    has_label: bool,
    /// The list's column, which is the last.
    list: usize,
    wants_features: bool,
    cells: CellWriter,
}

impl<'a> Lines<'a> {
    pub(super) fn open(
        path: &'a Path,
        has_label: bool,
        slots: usize,
        wanted: &[bool],
    ) -> Result<Self, DataError> {
        let records = Records::open(path, b' ')?;
        let labels = usize::from(has_label);
        let wants_features = wanted[labels..].contains(&true);
        let cells = CellWriter::default();
        Ok(Lines { path, records, has_label, list: labels + slots, wants_features, cells })
    }

    pub(super) fn skip(&mut self) -> Result<bool, DataError> {
        while let Some(record) = self.records.next()? {
            if words(record.text()).next().is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        let cells = &mut self.cells;
        while let Some(record) = self.records.next()? {
            let mut words = words(record.text()).peekable();
            if words.peek().is_none() {
                continue;
            }
            cells.start_row();
            if self.has_label {
                cells.text.extend(words.next().unwrap_or_default());
                cells.end_cell();
            }
            if !self.wants_features {
                // For the checksum.
                cells.text.extend(record.text());
            }
            let mut is_listing = false;
            for word in words.take_while(|_| self.wants_features) {
                let Some((index, value)) = feature(word) else {
                    let problem = Problem::BadFeature { text: to_string(word) };
                    return Err(problem.in_file(self.path).at_line(record.line));
                };
                if value == 0.0 || value.is_nan() {
                    continue;
                }
                if is_listing {
                    cells.text.push(b'|');
                }
                write_token(index, value, &mut cells.text);
                is_listing = cells.len() == self.list;
                if !is_listing {
                    cells.end_cell();
                }
            }
            while cells.len() <= self.list {
                cells.end_cell();
            }
            return Ok(Some(cells.record(record.line)));
        }
        Ok(None)
    }
}

/// Such files are often scaled to ±1, where the buckets of `--numeric` would be too wide.
fn write_token(index: &[u8], value: f64, out: &mut Vec<u8>) {
    out.extend(index);
    if value != 1.0 {
        let sign = if value < 0.0 { '-' } else { '+' };
        let bucket = (2.0 * value.abs().log2()).floor() as i32;
        let _ = write!(out, ":{sign}:{bucket}");
    }
}
