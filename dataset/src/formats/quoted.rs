//! Parses a row of delimited text that has quotes.

use csv_core::ReadFieldResult;

use super::cells::Cells;

pub(super) fn line_breaks(text: &[u8]) -> u64 {
    let ends_crlf = |at: usize| text[at] == b'\n' && text[..at].ends_with(b"\r");
    memchr::memchr2_iter(b'\n', b'\r', text).filter(|&at| !ends_crlf(at)).count() as u64
}

/// csv-core forgives stray quotes. In a cell of several lines, that would swallow rows.
fn is_strictly_quoted(raw: &[u8]) -> bool {
    let doubled = |run: &[u8]| run[0] != b'"' || run.len().is_multiple_of(2);
    matches!(raw.trim_ascii(), [b'"', inner @ .., b'"'] if inner.chunk_by(u8::eq).all(doubled))
}

/// The latest row with quotes, unquoted.
pub(super) struct QuotedRow {
    /// Without and with backslashes. They are costly to build, and most files have no quotes.
    parsers: [Option<Box<csv_core::Reader>>; 2],
    /// Whether a cell has quotes that are not as CSV has them.
    has_stray_quotes: bool,
    separator: u8,
    text: Vec<u8>,
    starts: Vec<u32>,
}

pub(super) enum Parsed {
    /// `length` leaves out the final line break.
    Row { length: usize },
    /// The input ends inside the row.
    Incomplete,
    /// A quote ran over lines until one that was meant to open another cell.
    RunawayQuote,
}

impl QuotedRow {
    pub(super) fn new(separator: u8) -> QuotedRow {
        QuotedRow {
            parsers: [None, None],
            has_stray_quotes: false,
            separator,
            text: Vec::new(),
            starts: vec![0],
        }
    }

    pub(super) fn text(&self) -> &[u8] {
        &self.text[..self.starts.last().map_or(0, |&next| next as usize)]
    }

    pub(super) fn cells(&self) -> Cells<'_> {
        Cells::new(self.text(), &self.starts)
    }

    /// Spark writes `\"` for a quote in a cell. That is tried for a row which is no proper CSV.
    /// `is_all` says that no more input will come.
    pub(super) fn parse_any(
        &mut self,
        input: &[u8],
        is_all: bool,
        reads_backslashes: bool,
    ) -> Parsed {
        let plain = self.parse(input, false);
        let is_improper = match plain {
            Parsed::Row { .. } => self.has_stray_quotes,
            Parsed::Incomplete => is_all,
            Parsed::RunawayQuote => true,
        };
        let mut first_line = input.split(|&byte| byte == b'\n').take(1);
        if !(reads_backslashes
            && is_improper
            && first_line.any(|line| memchr::memmem::find(line, b"\\\"").is_some()))
        {
            return plain;
        }
        match self.parse(input, true) {
            Parsed::Incomplete if !is_all => Parsed::Incomplete,
            row @ Parsed::Row { .. } => row,
            _ => self.parse(input, false),
        }
    }

    fn parse(&mut self, input: &[u8], has_backslashes: bool) -> Parsed {
        let build = || {
            let mut builder = csv_core::ReaderBuilder::new();
            Box::new(
                builder.delimiter(self.separator).escape(has_backslashes.then_some(b'\\')).build(),
            )
        };
        let parser = self.parsers[usize::from(has_backslashes)].get_or_insert_with(build);
        self.has_stray_quotes = false;
        parser.reset();
        if self.text.len() < input.len() + 2 {
            self.text.resize(input.len() + 2, 0);
        }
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
                parser.read_field(&input[read..], &mut self.text[written..]);
            let ReadFieldResult::Field { record_end } = result else {
                return Parsed::Incomplete;
            };
            let raw = &input[read..read + cell_read - 1];
            // Most cells have just their two quotes, or none.
            let may_be_stray = match raw {
                [b'"', inner @ .., b'"'] => inner.contains(&b'"'),
                _ => raw.starts_with(b"\""),
            };
            let is_stray = may_be_stray && !is_strictly_quoted(raw);
            self.has_stray_quotes |= is_stray;
            let is_lenient = !has_backslashes || !raw.ends_with(b"\"");
            if is_stray && is_lenient && read + raw.len() > first_line && line_breaks(raw) > 0 {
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
