//! One file of a table: turns its rows into labels, weights and ids.

use std::path::PathBuf;

use super::layout::FileLayout;
use super::paths::FileVersion;
use crate::batching::BatchBuilder;
use crate::columns::{Columns, DecimalMark, FieldKind, LabelRule};
use crate::error::{DataError, Problem};
use crate::formats::{Cells, Format, Record, Rows, to_string};

#[derive(Debug)]
pub(crate) struct DataFile {
    pub(crate) path: PathBuf,
    pub(crate) version: FileVersion,
    pub(crate) layout: FileLayout,
    labels: LabelRule,
    decimal_mark: DecimalMark,
}

impl DataFile {
    pub(crate) fn new(
        path: PathBuf,
        version: FileVersion,
        layout: FileLayout,
        columns: &Columns,
    ) -> DataFile {
        let has_comma =
            columns.decimal_comma && matches!(layout.header.format, Format::Delimited { .. });
        let decimal_mark = if has_comma { DecimalMark::Comma } else { DecimalMark::Point };
        DataFile { path, version, layout, labels: LabelRule::new(columns), decimal_mark }
    }

    pub(crate) fn rows(&self) -> Result<Rows<'_>, DataError> {
        self.layout.header.format.open(&self.path, &self.layout.wanted())
    }

    /// Rows that are good only for [`DataFile::target`].
    pub(crate) fn target_rows(&self) -> Result<Rows<'_>, DataError> {
        self.layout.header.format.open(&self.path, &self.layout.wanted_for_counting())
    }

    /// Whether the row is positive, and its weight. It checks the width, and does not split.
    #[inline]
    pub(crate) fn target(&self, record: &Record) -> Result<(bool, f32), DataError> {
        let width = record.width();
        self.check_width(record, width)?;
        self.read_target(record, |column| record.cell(column, width))
    }

    #[inline]
    fn read_target<'a>(
        &self,
        record: &Record,
        cell: impl Fn(usize) -> &'a [u8],
    ) -> Result<(bool, f32), DataError> {
        let mut is_positive = false;
        if let Some(column) = self.layout.label {
            let text = cell(column);
            let bad = || self.error(record, column, Problem::BadLabel { text: to_string(text) });
            is_positive = self.labels.is_positive(text).ok_or_else(bad)?;
        }
        let Some(column) = self.layout.weight else { return Ok((is_positive, 1.0)) };
        let text = cell(column);
        let bad = || self.error(record, column, Problem::BadWeight { text: to_string(text) });
        Ok((is_positive, self.decimal_mark.weight(text).ok_or_else(bad)?))
    }

    /// Appends a row to `examples`, or nothing if it fails.
    #[inline]
    pub(crate) fn encode(
        &self,
        columns: &Columns,
        record: &Record,
        cells: Cells,
        examples: &mut BatchBuilder,
    ) -> Result<(), DataError> {
        self.check_width(record, cells.len())?;
        let (is_positive, weight) = self.read_target(record, |column| cells.get(column))?;
        for run in &self.layout.runs {
            let texts =
                columns.fields[run.fields.clone()].iter().zip(cells.range(run.columns.clone()));
            match run.kind {
                FieldKind::Id => examples.push_singles(texts.map(|(field, text)| field.id(text))),
                FieldKind::Numeric => {
                    let mut bad = None;
                    examples.push_singles(texts.enumerate().map(|(index, (field, text))| {
                        field.numeric_id(text, self.decimal_mark).unwrap_or_else(|| {
                            bad.get_or_insert(run.columns.start + index);
                            0
                        })
                    }));
                    if let Some(column) = bad {
                        examples.drop_unfinished_row();
                        let text = to_string(cells.get(column));
                        return Err(self.error(record, column, Problem::BadNumber { text }));
                    }
                }
                FieldKind::Multi => {
                    for (field, text) in texts {
                        examples.push_bag(field.member_ids(text));
                    }
                }
            }
        }
        examples.finish_row(is_positive, weight);
        Ok(())
    }

    #[inline]
    fn check_width(&self, record: &Record, found: usize) -> Result<(), DataError> {
        let expected = self.layout.header.names.len();
        match self.layout.header.format {
            Format::Delimited { separator, .. } if found != expected => {
                let problem = Problem::Width { found, expected, separator: separator.into() };
                Err(self.error(record, found.min(expected), problem))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_unchanged(&self) -> Result<(), DataError> {
        if FileVersion::of(&self.path)? != self.version {
            return Err(Problem::Changed.in_file(&self.path));
        }
        Ok(())
    }

    #[cold]
    fn error(&self, record: &Record, column: usize, problem: Problem) -> DataError {
        let name = self.layout.header.names.get(column).map_or("", String::as_str);
        problem.in_file(&self.path).at_line(record.line).at_column(column, name)
    }
}
