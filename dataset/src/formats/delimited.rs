//! Cuts text into records. A line without quotes is found with `memchr`, and is split when somebody asks.

use std::ops::Range;
use std::path::Path;

use super::cells::{BLOCK, Record};
use super::part::{Part, Stop};
use super::quoted::{Parsed, QuotedRow, line_breaks};
use super::text::Text;
use crate::error::{DataError, Problem};
use crate::limits::MAX_ROW_BYTES;

/// Small enough to be still in the cache when it is scanned.
const READ_BYTES: usize = 1 << 16;
/// The most of a file's start that is kept while its format is worked out.
const MAX_KEPT_BYTES: usize = 32 << 20;
const NO_STOP: u64 = u64::MAX;

/// The records of one file, without the blank ones.
pub(crate) struct Records<'a> {
    pub(crate) path: &'a Path,
    text: Text,
    separator: u8,
    /// A line feed if the format has no quotes.
    quote: u8,
    buffer: Vec<u8>,
    /// Where in the text the buffer starts.
    offset: u64,
    unread: Range<usize>,
    keeps_start: bool,
    at_end: bool,
    /// No row is read that starts from here on.
    stop: u64,
    /// The line on which `unread` starts.
    line: u64,
    after_carriage_return: bool,
    quoted: QuotedRow,
    pub(super) keeps_blank_lines: bool,
    /// Models of version 1 have hashed Spark's `\"` as it is.
    pub(crate) reads_backslashes: bool,
    /// The lines that had separators and nothing else.
    pub(super) empty_rows: u64,
}

impl<'a> Records<'a> {
    /// It can be [rewound](Self::rewind) until [`release_start`](Self::release_start) is called.
    pub(crate) fn new(path: &'a Path, text: Text) -> Result<Records<'a>, DataError> {
        let mut records = Records {
            path,
            offset: text.start,
            text,
            separator: b' ',
            quote: b'\n',
            buffer: Vec::new(),
            unread: 0..0,
            keeps_start: true,
            at_end: false,
            stop: NO_STOP,
            line: 1,
            after_carriage_return: false,
            quoted: QuotedRow::new(b' '),
            keeps_blank_lines: false,
            reads_backslashes: false,
            empty_rows: 0,
        };
        records.refill()?;
        let start = &records.buffer[records.unread.clone()];
        if start.iter().take_while(|&&byte| byte != b'\n').any(|&byte| byte == 0) {
            return Err(Problem::NotText.in_file(path));
        }
        Ok(records)
    }

    /// Starts again, with cells between `separator`, or else with whole lines.
    pub(crate) fn rewind(&mut self, separator: Option<u8>) {
        debug_assert!(self.keeps_start);
        self.separator = separator.unwrap_or(b' ');
        self.quote = if separator.is_some() { b'"' } else { b'\n' };
        self.quoted = QuotedRow::new(self.separator);
        self.unread.start = 0;
        self.line = 1;
        self.after_carriage_return = false;
        self.empty_rows = 0;
    }

    /// Whether it is fine to look at more rows before rewinding.
    pub(crate) fn may_look_further(&self) -> bool {
        self.unread.start < MAX_KEPT_BYTES / 2
    }

    pub(crate) fn release_start(&mut self) {
        self.keeps_start = false;
    }

    fn position(&self) -> u64 {
        self.offset + self.unread.start as u64
    }

    /// Reads only `part` from now on. If that starts within the text, this returns where, and
    /// counts the lines from there. It is a guess, since the line may be inside a quoted cell.
    pub(super) fn restrict(&mut self, part: &Part) -> Result<Option<u64>, DataError> {
        let failed = |why| Problem::Io(why).in_file(self.path);
        if !self.text.is_seekable() {
            if !part.has_middle_of(0..part.file_bytes) {
                self.unread = 0..0;
                self.at_end = true;
            }
            return Ok(None);
        }
        let line_start = |byte| self.text.line_start(byte).map(|it| it.unwrap_or(part.file_bytes));
        if part.bytes.end < part.file_bytes {
            self.stop = line_start(part.bytes.end).map_err(failed)?;
        }
        let start = match part.start {
            _ if part.bytes.start == 0 => return Ok(None),
            Some(start) => start,
            None => line_start(part.bytes.start).map_err(failed)?,
        };
        self.text.seek(start).map_err(failed)?;
        self.offset = start;
        self.unread = 0..0;
        self.at_end = false;
        self.line = 1;
        self.after_carriage_return = false;
        Ok(Some(start))
    }

    /// Where a part has ended that was not to reach the end of the text.
    pub(super) fn stopped_at(&self, part: &Part) -> Option<Stop> {
        let byte = self.position().min(part.file_bytes);
        (self.stop != NO_STOP).then_some(Stop { byte, lines: self.line - 1 })
    }

    #[inline(always)] // A record returned through memory stalls the loads that unpack it.
    pub(crate) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        loop {
            if self.position() >= self.stop && !self.after_carriage_return {
                return Ok(None);
            }
            let start = self.unread.start;
            let line = self.line;
            let separator = self.separator;
            let unread = &self.buffer[self.unread.clone()];
            let unread = &unread[..unread.len().min(MAX_ROW_BYTES + 1)];
            let Some(stop) = memchr::memchr3(b'\n', b'\r', self.quote, unread) else {
                if unread.len() > MAX_ROW_BYTES {
                    return Err(Problem::RowTooLong.in_file(self.path).at_line(line));
                } else if self.at_end {
                    return Ok(None);
                }
                self.refill()?;
                continue;
            };
            if unread[stop] != b'"' {
                self.finish_line(stop);
                // Neither the end of CRLF nor the break that was added to the text is a line.
                let is_line = self.line > line && !(self.at_end && self.unread.is_empty());
                if !is_blank(&self.buffer[start..start + stop], separator)
                    || self.keeps_blank_lines && is_line
                {
                    return Ok(Some(Record::plain(line, &self.buffer[start..], stop, separator)));
                }
                self.empty_rows += u64::from(self.buffer[start..start + stop].contains(&separator));
            } else if self.next_quoted()? {
                if !is_blank(self.quoted.text(), separator) {
                    return Ok(Some(Record::already_split(line, self.quoted.cells())));
                }
                self.empty_rows += 1;
            }
        }
    }

    /// Parses a row that has quotes. False if it read more input instead, to be tried again.
    fn next_quoted(&mut self) -> Result<bool, DataError> {
        let unread = &self.buffer[self.unread.clone()];
        let unread = &unread[..unread.len().min(MAX_ROW_BYTES + 1)];
        let is_all = unread.len() > MAX_ROW_BYTES || self.at_end;
        let problem = match self.quoted.parse_any(unread, is_all, self.reads_backslashes) {
            Parsed::Row { length } => {
                self.line += line_breaks(&unread[..length]);
                self.finish_line(length);
                return Ok(true);
            }
            Parsed::Incomplete if !is_all => return self.refill().map(|()| false),
            Parsed::Incomplete if line_breaks(unread) == 0 => Problem::RowTooLong,
            Parsed::Incomplete | Parsed::RunawayQuote => Problem::UnclosedQuote,
        };
        Err(problem.in_file(self.path).at_line(self.line).at_column(self.quoted.cells().len(), ""))
    }

    /// Consumes `length` bytes and the line break after them. CRLF passes as a line and a blank.
    #[inline]
    fn finish_line(&mut self, length: usize) {
        let line_break = self.buffer[self.unread.start + length];
        let ends_crlf = self.after_carriage_return && length == 0 && line_break == b'\n';
        self.line += u64::from(!ends_crlf);
        self.after_carriage_return = line_break == b'\r';
        self.unread.start += length + 1;
    }

    /// Reads on. The text's end is given a line break, so that every row has one.
    fn refill(&mut self) -> Result<(), DataError> {
        const LONGEST_CHARACTER: usize = 4;
        if !self.keeps_start {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.offset += self.unread.start as u64;
            self.unread = 0..self.unread.len();
        } else if self.unread.end > MAX_KEPT_BYTES {
            return Err(Problem::Empty.in_file(self.path));
        }
        let before = self.unread.end;
        let goal = before + READ_BYTES;
        if self.buffer.len() < goal + BLOCK {
            self.buffer.resize(goal + BLOCK, 0);
        }
        while self.unread.end + LONGEST_CHARACTER <= goal && !self.at_end {
            match self.text.read(&mut self.buffer[self.unread.end..goal]) {
                Ok(0) => {
                    self.buffer[self.unread.end] = b'\n';
                    self.unread.end += 1;
                    self.at_end = true;
                }
                Ok(read) => self.unread.end += read,
                // The rows before the fault come first.
                Err(_) if self.unread.end > before => break,
                Err(problem) => {
                    let line = self.line + line_breaks(&self.buffer[self.unread.clone()]);
                    return Err(problem.in_file(self.path).at_line(line));
                }
            }
        }
        Ok(())
    }
}

/// Spreadsheets save an empty row as its separators.
#[inline]
fn is_blank(text: &[u8], separator: u8) -> bool {
    text.iter().all(|&byte| byte == separator || byte.is_ascii_whitespace())
}
