//! Cuts delimited text, plain, gzip or zstd, into records.
//!
//! A line without quotes is found with `memchr` and is not split until somebody asks, so passing
//! over another worker's row costs little. A line with a quote goes through `csv-core`.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::path::Path;

use csv_core::ReadFieldResult;
use flate2::read::MultiGzDecoder;

use super::cells::{BLOCK, Cells, Record};
use crate::error::{DataError, Problem};
use crate::limits::MAX_ROW_BYTES;

/// Small enough to be still in the cache when it is scanned.
const READ_BYTES: usize = 1 << 16;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The records of one file, without the blank ones.
pub(crate) struct Records<'a> {
    path: &'a Path,
    input: Box<dyn Read + Send>,
    compression: Option<&'static str>,
    separator: u8,
    buffer: Vec<u8>,
    unread: Range<usize>,
    at_end: bool,
    /// The line on which `unread` starts.
    line: u64,
    after_carriage_return: bool,
    quoted: Box<QuotedRow>,
    /// The lines that had separators and nothing else.
    pub(super) empty_rows: u64,
}

impl<'a> Records<'a> {
    pub(crate) fn open(path: &'a Path, separator: u8) -> Result<Records<'a>, DataError> {
        let (input, compression) =
            open_bytes(path).map_err(|error| Problem::Io(error).in_file(path))?;
        let mut records = Records {
            path,
            input,
            compression,
            empty_rows: 0,
            separator,
            buffer: vec![0; MAX_ROW_BYTES + READ_BYTES + BLOCK],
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

    #[inline(always)] // A record returned through memory stalls the loads that unpack it.
    pub(crate) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        loop {
            let start = self.unread.start;
            let line = self.line;
            let separator = self.separator;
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
                    return Ok(Some(Record::plain(line, &self.buffer[start..], stop, separator)));
                }
                self.empty_rows += u64::from(self.buffer[start..start + stop].contains(&separator));
            } else if self.next_quoted()? {
                if !is_blank(self.quoted.cells().text, separator) {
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
                Err(error)
                    if let (Some(format), None) = (self.compression, error.raw_os_error()) =>
                {
                    let line = self.line + line_breaks(&self.buffer[self.unread.clone()]);
                    let problem = Problem::Damaged { format, why: error.to_string() };
                    return Err(problem.in_file(self.path).at_line(line));
                }
                Err(error) => return Err(Problem::Io(error).in_file(self.path)),
            }
        }
        Ok(())
    }
}

/// Opens a file, and reads the bytes that tell its format. Its name has no say.
pub(super) fn open_with_magic(path: &Path) -> io::Result<(File, Vec<u8>)> {
    let mut file = File::open(path)?;
    let mut magic = Vec::new();
    (&file).take(4).read_to_end(&mut magic)?;
    file.rewind()?;
    Ok((file, magic))
}

/// The file's bytes, and the compression that they come out of.
fn open_bytes(path: &Path) -> io::Result<(Box<dyn Read + Send>, Option<&'static str>)> {
    let (file, magic) = open_with_magic(path)?;
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => (Box::new(MultiGzDecoder::new(file)), Some("gzip")),
        // pzstd starts with a frame that is to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            (Box::new(zstd::Decoder::new(file)?), Some("zstd"))
        }
        _ => (Box::new(file), None),
    })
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

/// csv-core forgives stray quotes. In a cell of several lines, that would swallow rows.
fn is_strictly_quoted(raw: &[u8]) -> bool {
    let doubled = |run: &[u8]| run[0] != b'"' || run.len().is_multiple_of(2);
    matches!(raw.trim_ascii(), [b'"', inner @ .., b'"'] if inner.chunk_by(u8::eq).all(doubled))
}

/// The latest row with quotes, unquoted.
struct QuotedRow {
    parser: csv_core::Reader,
    separator: u8,
    text: Vec<u8>,
    starts: Vec<u32>,
}

enum Parsed {
    /// `length` leaves out the final line break.
    Row { length: usize },
    /// The input ends inside the row.
    Incomplete,
    /// A quote ran over lines until one that was meant to open another cell.
    RunawayQuote,
}

impl QuotedRow {
    fn new(separator: u8) -> QuotedRow {
        let parser = csv_core::ReaderBuilder::new().delimiter(separator).build();
        QuotedRow { parser, separator, text: vec![0; MAX_ROW_BYTES + 2], starts: vec![0] }
    }

    fn cells(&self) -> Cells<'_> {
        let end = self.starts.last().map_or(0, |&next| next as usize);
        Cells { text: &self.text[..end], starts: &self.starts }
    }

    fn parse(&mut self, input: &[u8]) -> Parsed {
        self.parser.reset();
        self.starts.truncate(1);
        let first_line = memchr::memchr2(b'\n', b'\r', input).unwrap_or(input.len());
        let mut read = 0;
        let mut written = 0;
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
            if read + raw.len() > first_line && line_breaks(raw) > 0 && !is_strictly_quoted(raw) {
                return Parsed::RunawayQuote;
            }
            read += cell_read;
            self.text[written + cell_written] = self.separator;
            written += cell_written + 1;
            self.starts.push(written as u32);
            if record_end {
                let is_one_line = read - 1 <= first_line;
                return if is_one_line || !self.swallowed_rows() {
                    Parsed::Row { length: read - 1 }
                } else {
                    Parsed::RunawayQuote
                };
            }
        }
    }

    /// Whether two stray quotes in one column, as in `"Weird Al` and later `12"`, have turned the
    /// rows between them into one cell. Its lines are then the end of a row, whole rows, and the
    /// start of a row. If so, the cells before it are kept, to place the error.
    fn swallowed_rows(&mut self) -> bool {
        let separators = self.starts.len() - 2;
        let separator = self.separator;
        let is_rows = |(column, bounds): (usize, &[u32])| {
            let cell = &self.text[bounds[0] as usize..bounds[1] as usize - 1];
            let lines = cell.split(|byte| b"\r\n".contains(byte)).filter(|line| !line.is_empty());
            let counts: Vec<usize> =
                lines.map(|line| memchr::memchr_iter(separator, line).count()).collect();
            matches!(&counts[..], [first, whole @ .., last]
                if (*first, *last) == (separators - column, column)
                    && !whole.is_empty()
                    && whole.iter().all(|&count| count == separators))
        };
        match self.starts.windows(2).enumerate().position(is_rows) {
            Some(cell) if separators > 0 => {
                self.starts.truncate(cell + 1);
                true
            }
            _ => false,
        }
    }
}
