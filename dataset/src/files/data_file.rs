//! One file of a table: turns its rows into labels, weights and ids.

use super::encoder::Encoder;
use super::input::Input;
use super::layout::FileLayout;
use crate::batching::EncodedRows;
use crate::columns::{Columns, DecimalMark, Dialect, LabelRule, Purpose};
use crate::error::{DataError, Problem};
use crate::formats::{CellWriter, Cells, Record, Rows, to_string};
use crate::header::Format;

/// If so many first rows of a file are all bad, a flag is more likely wrong than they are.
pub(crate) const CHECKED_ROWS: u64 = 100;

pub(crate) struct DataFile<'a> {
    pub(crate) input: &'a Input,
    pub(crate) layout: FileLayout,
    pub(crate) dialect: Dialect,
    columns: &'a Columns,
    labels: LabelRule,
    /// As `y` is. The header of a file that was appended would then pass for a row.
    has_name_like_a_label: bool,
    /// The cells that the folders' names add to each row, if any of them is read.
    partitions: Vec<String>,
}

/// Holds the cells of the latest row.
#[derive(Default)]
pub(crate) struct RowBuffer {
    starts: Vec<u32>,
    extended: CellWriter,
}

impl<'a> DataFile<'a> {
    pub(crate) fn open(
        input: &'a Input,
        columns: &'a Columns,
        purpose: Purpose,
    ) -> Result<(DataFile<'a>, Rows<'a>), DataError> {
        DataFile::open_columns(input, columns, purpose, FileLayout::wanted)
    }

    /// Only the cells that are `wanted` will be right.
    pub(crate) fn open_columns(
        input: &'a Input,
        columns: &'a Columns,
        purpose: Purpose,
        wanted: fn(&FileLayout) -> Vec<bool>,
    ) -> Result<(DataFile<'a>, Rows<'a>), DataError> {
        let (header, mut rows) = input.open(columns, purpose)?;
        let decimal_mark = match header.format {
            Format::Delimited { .. } if columns.decimal_comma => DecimalMark::Comma,
            _ => DecimalMark::of_typed_data(columns.decimal_comma),
        };
        let dialect = Dialect { decimal_mark, date_order: columns.date_order };
        let layout = FileLayout::new(input.path(), header, columns, purpose)?;
        let wanted = wanted(&layout);
        rows.select(&wanted)?;
        let mut partitions = Vec::new();
        if wanted[layout.header.width..].contains(&true) {
            let names = &layout.header.names[layout.header.width..];
            let found = names.iter().filter_map(|name| input.partition(name));
            partitions.extend(found.map(|partition| partition.value.clone()));
        }
        let labels = LabelRule::new(columns);
        let has_name_like_a_label = !columns.is_version_1()
            && matches!(layout.header.format, Format::Delimited { has_header: true, .. })
            && columns
                .label
                .as_ref()
                .is_some_and(|name| labels.is_positive(name.as_bytes()).is_some());
        Ok((
            DataFile { input, layout, dialect, columns, labels, has_name_like_a_label, partitions },
            rows,
        ))
    }

    /// Encodes the first rows, so that a wrong flag fails at once. Returns whether there are any.
    pub(crate) fn check_first_rows(&self, mut rows: Rows) -> Result<bool, DataError> {
        let mut buffer = RowBuffer::default();
        let mut encoded = EncodedRows::default();
        let mut first_bad = None;
        let mut has_good_row = false;
        for _ in 0..CHECKED_ROWS {
            let Some(record) = rows.next().transpose() else { break };
            encoded.clear();
            let result = record.and_then(|record| {
                self.encode(record.line, self.cells(&record, &mut buffer), &mut encoded)
            });
            has_good_row |= result.is_ok();
            match result {
                Err(error) if self.may_skip(&error) => drop(first_bad.get_or_insert(error)),
                result => result?,
            }
        }
        match first_bad {
            Some(error) if !has_good_row => Err(DataError::all_bad(error.cause())),
            _ => Ok(has_good_row),
        }
    }

    pub(crate) fn may_skip(&self, error: &DataError) -> bool {
        self.columns.flags.skips_bad_rows && error.affects_one_row()
    }

    #[inline]
    pub(crate) fn cells<'b>(&self, record: &Record<'b>, buffer: &'b mut RowBuffer) -> Cells<'b> {
        let cells = record.split(&mut buffer.starts);
        if self.partitions.is_empty() {
            cells
        } else {
            buffer.extended.extended(cells, &self.partitions)
        }
    }

    /// Appends a row to `rows`, or nothing if it fails.
    #[inline]
    pub(crate) fn encode(
        &self,
        line: u64,
        cells: Cells,
        rows: &mut EncodedRows,
    ) -> Result<(), DataError> {
        let fail = |column, problem| self.error(line, column, problem);
        let found = cells.len() - self.partitions.len();
        let expected = self.layout.header.width;
        if found != expected
            && let Format::Delimited { separator, .. } = self.layout.header.format
        {
            let problem = Problem::Width { found, expected, separator: separator.into() };
            return Err(fail(found.min(expected), problem));
        }
        let mut is_positive = false;
        if let Some(column) = self.layout.label {
            let text = cells.get(column);
            let bad = || fail(column, Problem::BadLabel { text: to_string(text) });
            is_positive = self.labels.is_positive(text).ok_or_else(bad)?;
            if self.has_name_like_a_label && self.is_header(cells) {
                return Err(bad());
            }
        }
        let mut weight = 1.0;
        if let Some(column) = self.layout.weight {
            let text = cells.get(column);
            let bad = || fail(column, Problem::BadWeight { text: to_string(text) });
            weight = self.dialect.decimal_mark.weight(text).ok_or_else(bad)?;
        }
        let encoder = Encoder {
            fields: &self.columns.fields,
            runs: &self.layout.runs,
            dialect: self.dialect,
        };
        encoder
            .encode(cells, is_positive, weight, rows)
            .map_err(|(column, problem)| fail(column, problem))
    }

    fn is_header(&self, cells: Cells) -> bool {
        let names = &self.layout.header.names[..self.layout.header.width];
        names.iter().enumerate().all(|(column, name)| cells.get(column) == name.as_bytes())
    }

    #[cold]
    fn error(&self, line: u64, column: usize, problem: Problem) -> DataError {
        let name = self.layout.header.names.get(column).map_or("", String::as_str);
        problem.in_file(self.input.path()).at_line(line).at_column(column, name)
    }
}
