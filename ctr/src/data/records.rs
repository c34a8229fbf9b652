//! Cuts delimited text, plain or gzip, into records and records into cells.
//!
//! A line without quotes is found with `memchr` and is not split until somebody asks, so passing
//! over another worker's row costs little. A line with a quote goes through `csv-core`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::Path;

use csv_core::ReadFieldResult;
use flate2::read::MultiGzDecoder;

use super::error::{DataError, Problem};

pub(super) const MAX_ROW_BYTES: usize = 1 << 20;
/// Small enough to be still in the cache when it is scanned.
const READ_BYTES: usize = 1 << 16;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The records of one file, without the blank ones.
pub(super) struct Records<'a> {
    path: &'a Path,
    input: Box<dyn Read + Send>,
    gzip: bool,
    separator: u8,
    buffer: Vec<u8>,
    unread: Range<usize>,
    at_end: bool,
    /// The line on which `unread` starts.
    line: u64,
    after_carriage_return: bool,
    quoted: Box<QuotedRow>,
}

/// One row of a file.
pub(super) struct Record<'a> {
    pub(super) line: u64,
    /// The cells, with one byte between neighbours.
    text: &'a [u8],
    separator: u8,
    /// Where the cells end, if the row had quotes and so is split already.
    ends: Option<&'a [u32]>,
}

/// A row that has been split.
#[derive(Clone, Copy)]
pub(super) struct Cells<'a> {
    text: &'a [u8],
    ends: &'a [u32],
}

impl<'a> Records<'a> {
    pub(super) fn open(path: &'a Path, separator: u8) -> Result<Records<'a>, DataError> {
        let (input, gzip) = open_bytes(path).map_err(|error| Problem::Io(error).in_file(path))?;
        let mut records = Records {
            path,
            input,
            gzip,
            separator,
            buffer: vec![0; MAX_ROW_BYTES + READ_BYTES + 1],
            unread: 0..0,
            at_end: false,
            line: 1,
            after_carriage_return: false,
            quoted: Box::new(QuotedRow::new(separator)),
        };
        records.refill()?;
        let start = &records.buffer[records.unread.clone()];
        if start.contains(&0) {
            return Err(Problem::NotText.in_file(path));
        }
        if start.starts_with(BYTE_ORDER_MARK) {
            records.unread.start += BYTE_ORDER_MARK.len();
        }
        Ok(records)
    }

    #[inline]
    pub(super) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        loop {
            let (start, line, separator) = (self.unread.start, self.line, self.separator);
            let unread = &self.buffer[self.unread.clone()];
            let unread = &unread[..unread.len().min(MAX_ROW_BYTES + 1)];
            let Some(stop) = memchr::memchr3(b'\n', b'\r', b'"', unread) else {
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
                if !is_blank(&self.buffer[start..start + stop], separator) {
                    let text = &self.buffer[start..start + stop];
                    return Ok(Some(Record { line, text, separator, ends: None }));
                }
            } else if self.next_quoted()? && !is_blank(self.quoted.text(), separator) {
                let (text, ends) = (self.quoted.text(), Some(&self.quoted.ends[..]));
                return Ok(Some(Record { line, text, separator, ends }));
            }
        }
    }

    /// Parses a row that has quotes. False if it read more input instead, to be tried again.
    fn next_quoted(&mut self) -> Result<bool, DataError> {
        let unread = &self.buffer[self.unread.clone()];
        let unread = &unread[..unread.len().min(MAX_ROW_BYTES + 1)];
        let problem = match self.quoted.parse(unread) {
            Parsed::Row { length } => {
                self.line += line_breaks(&unread[..length]);
                self.finish_line(length);
                return Ok(true);
            }
            Parsed::Incomplete if unread.len() <= MAX_ROW_BYTES && !self.at_end => {
                return self.refill().map(|()| false);
            }
            Parsed::Incomplete if line_breaks(unread) == 0 => Problem::RowTooLong,
            Parsed::Incomplete | Parsed::RunawayQuote => Problem::UnclosedQuote,
        };
        Err(problem.in_file(self.path).at_line(self.line).at_column(self.quoted.ends.len(), ""))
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

    /// Reads on. The input's end is given a line break, so that every row has one.
    fn refill(&mut self) -> Result<(), DataError> {
        self.buffer.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let goal = self.unread.end + READ_BYTES;
        while self.unread.end < goal && !self.at_end {
            match self.input.read(&mut self.buffer[self.unread.end..goal]) {
                Ok(0) => {
                    self.buffer[self.unread.end] = b'\n';
                    self.unread.end += 1;
                    self.at_end = true;
                }
                Ok(read) => self.unread.end += read,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if self.gzip && error.raw_os_error().is_none() => {
                    let line = self.line + line_breaks(&self.buffer[self.unread.clone()]);
                    return Err(Problem::Gzip(error).in_file(self.path).at_line(line));
                }
                Err(error) => return Err(Problem::Io(error).in_file(self.path)),
            }
        }
        Ok(())
    }
}

/// The file's bytes, and whether they come out of gzip. Its name has no say.
fn open_bytes(path: &Path) -> io::Result<(Box<dyn Read + Send>, bool)> {
    let mut file = File::open(path)?;
    let mut magic = Vec::new();
    (&file).take(GZIP_MAGIC.len() as u64).read_to_end(&mut magic)?;
    file.rewind()?;
    let gzip = magic == GZIP_MAGIC;
    Ok((if gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) }, gzip))
}

/// Spreadsheets save an empty row as its separators.
#[inline]
fn is_blank(text: &[u8], separator: u8) -> bool {
    text.iter().all(|&byte| byte == separator || byte.is_ascii_whitespace())
}

fn line_breaks(text: &[u8]) -> u64 {
    let ends_crlf = |at: usize| text[at] == b'\n' && text[..at].ends_with(b"\r");
    memchr::memchr2_iter(b'\n', b'\r', text).filter(|&at| !ends_crlf(at)).count() as u64
}

/// The latest row with quotes, unquoted.
struct QuotedRow {
    parser: csv_core::Reader,
    separator: u8,
    text: Vec<u8>,
    ends: Vec<u32>,
}

enum Parsed {
    /// `length` leaves out the final line break.
    Row {
        length: usize,
    },
    Incomplete,
    /// A quote ran over lines until one that was meant to open another cell.
    RunawayQuote,
}

impl QuotedRow {
    fn new(separator: u8) -> QuotedRow {
        let parser = csv_core::ReaderBuilder::new().delimiter(separator).build();
        QuotedRow { parser, separator, text: vec![0; MAX_ROW_BYTES + 2], ends: Vec::new() }
    }

    fn text(&self) -> &[u8] {
        &self.text[..self.ends.last().map_or(0, |&end| end as usize)]
    }

    fn parse(&mut self, input: &[u8]) -> Parsed {
        self.parser.reset();
        self.ends.clear();
        let (mut read, mut written) = (0, 0);
        loop {
            // csv-core sees a quote only as a cell's first byte, and people write `a, "b"`.
            read += input[read..].iter().take_while(|&&byte| byte == b' ').count();
            if read == input.len() {
                return Parsed::Incomplete;
            }
            let (result, cell_read, cell_written) =
                self.parser.read_field(&input[read..], &mut self.text[written..]);
            let ReadFieldResult::Field { record_end } = result else {
                return Parsed::Incomplete;
            };
            let raw = &input[read..read + cell_read - 1];
            if raw.starts_with(b"\"") && !raw.trim_ascii().ends_with(b"\"") && line_breaks(raw) > 0
            {
                return Parsed::RunawayQuote;
            }
            read += cell_read;
            written += cell_written;
            self.ends.push(written as u32);
            if record_end {
                return Parsed::Row { length: read - 1 };
            }
            self.text[written] = self.separator;
            written += 1;
        }
    }
}

impl<'a> Record<'a> {
    /// The number of cells, without splitting.
    pub(super) fn width(&self) -> usize {
        let count = || memchr::memchr_iter(self.separator, self.text).count() + 1;
        self.ends.map_or_else(count, <[u32]>::len)
    }

    /// Cell `index` of `width`, without splitting: it searches from the nearer end.
    pub(super) fn cell(&self, index: usize, width: usize) -> &'a [u8] {
        if let Some(ends) = self.ends {
            return Cells { text: self.text, ends }.get(index);
        }
        let mut cells = self.text.split(|&byte| byte == self.separator);
        let cell =
            if index < width / 2 { cells.nth(index) } else { cells.nth_back(width - 1 - index) };
        cell.unwrap_or_default().trim_ascii()
    }

    #[inline]
    pub(super) fn split(&self, scratch: &'a mut Vec<u32>) -> Cells<'a> {
        let ends = self.ends.unwrap_or_else(|| {
            find_cell_ends(self.text, self.separator, scratch);
            scratch
        });
        Cells { text: self.text, ends }
    }

    pub(super) fn to_strings(&self) -> Vec<String> {
        let mut scratch = Vec::new();
        let cells = self.split(&mut scratch);
        (0..cells.len()).map(|index| to_string(cells.get(index))).collect()
    }
}

impl<'a> Cells<'a> {
    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    /// The cell without the white space around it.
    #[inline]
    pub(super) fn get(&self, index: usize) -> &'a [u8] {
        let start = if index == 0 { 0 } else { self.ends[index - 1] + 1 };
        self.text[start as usize..self.ends[index] as usize].trim_ascii()
    }
}

pub(super) fn to_string(cell: &[u8]) -> String {
    String::from_utf8_lossy(cell).into_owned()
}

/// Cells are a few bytes long, too short for a `memchr` call each, so this finds the separators
/// of 64 bytes at a time.
fn find_cell_ends(text: &[u8], separator: u8, ends: &mut Vec<u32>) {
    ends.clear();
    let (blocks, rest) = text.as_chunks::<64>();
    let mut last = [!separator; 64];
    last[..rest.len()].copy_from_slice(rest);
    for (start, block) in (0..).step_by(64).zip(blocks.iter().chain([&last])) {
        let mut found = positions_of(separator, block);
        ends.extend((0..found.count_ones()).map(|_| {
            let end = start + found.trailing_zeros();
            found &= found - 1;
            end
        }));
    }
    ends.push(text.len() as u32);
}

/// Bit `i` is set where `block[i]` is `needle`.
#[inline]
fn positions_of(needle: u8, block: &[u8; 64]) -> u64 {
    /// Multiplying by this moves the low bit of each byte into the top byte.
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let matches = block.map(|byte| u8::from(byte == needle));
    let words = matches.as_chunks::<8>().0.iter().map(|&word| u64::from_le_bytes(word));
    words.rev().fold(0, |found, word| found << 8 | word.wrapping_mul(GATHER) >> 56)
}
