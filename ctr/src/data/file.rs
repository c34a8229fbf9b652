//! One file of a table: turns its rows into labels, weights and ids.

use std::path::PathBuf;

use super::Columns;
use super::batches::Examples;
use super::error::{DataError, Problem};
use super::formats::{Cells, Format, Record, Rows, to_string};
use super::layout::Layout;
use super::paths::Stamp;
use super::tokens::{FieldKind, LabelRule, Notation};

#[derive(Debug)]
pub(super) struct DataFile {
    pub(super) path: PathBuf,
    pub(super) stamp: Stamp,
    pub(super) layout: Layout,
    labels: LabelRule,
    notation: Notation,
}

impl DataFile {
    pub(super) fn new(path: PathBuf, stamp: Stamp, layout: Layout, columns: &Columns) -> DataFile {
        let has_comma =
            columns.decimal_comma && matches!(layout.header.format, Format::Delimited { .. });
        let notation = if has_comma { Notation::Comma } else { Notation::Point };
        DataFile { path, stamp, layout, labels: LabelRule::new(columns), notation }
    }

    pub(super) fn rows(&self) -> Result<Rows<'_>, DataError> {
        self.layout.header.format.open(&self.path, &self.layout.wanted())
    }

    /// Rows that are good only for [`DataFile::outcome`].
    pub(super) fn outcome_rows(&self) -> Result<Rows<'_>, DataError> {
        self.layout.header.format.open(&self.path, &self.layout.wanted_for_counting())
    }

    /// Whether the row is positive, and its weight. It checks the width, and does not split.
    #[inline]
    pub(super) fn outcome(&self, record: &Record) -> Result<(bool, f32), DataError> {
        let width = record.width();
        self.check_width(record, width)?;
        self.read_outcome(record, |column| record.cell(column, width))
    }

    #[inline]
    fn read_outcome<'a>(
        &self,
        record: &Record,
        cell: impl Fn(usize) -> &'a [u8],
    ) -> Result<(bool, f32), DataError> {
        let label = |column| {
            let bad =
                || self.error(record, column, Problem::BadLabel { text: to_string(cell(column)) });
            self.labels.is_positive(cell(column)).ok_or_else(bad)
        };
        let weight = |column| {
            let bad =
                || self.error(record, column, Problem::BadWeight { text: to_string(cell(column)) });
            self.notation.weight(cell(column)).ok_or_else(bad)
        };
        Ok((
            self.layout.label.map_or(Ok(false), label)?,
            self.layout.weight.map_or(Ok(1.0), weight)?,
        ))
    }

    /// Appends a row to `examples`, or nothing if it fails.
    #[inline]
    pub(super) fn encode(
        &self,
        columns: &Columns,
        record: &Record,
        cells: Cells,
        examples: &mut Examples,
    ) -> Result<(), DataError> {
        self.check_width(record, cells.len())?;
        let (is_positive, weight) = self.read_outcome(record, |column| cells.get(column))?;
        for run in &self.layout.runs {
            let texts =
                columns.fields[run.fields.clone()].iter().zip(cells.range(run.columns.clone()));
            match run.kind {
                FieldKind::Id => examples.push_singles(texts.map(|(field, text)| field.id(text))),
                FieldKind::Numeric => {
                    let mut bad = None;
                    examples.push_singles(texts.enumerate().map(|(index, (field, text))| {
                        field.numeric_id(text, self.notation).unwrap_or_else(|| {
                            bad.get_or_insert(run.columns.start + index);
                            0
                        })
                    }));
                    if let Some(column) = bad {
                        examples.drop_unfinished_row();
                        return Err(self.error(
                            record,
                            column,
                            Problem::BadNumber { text: to_string(cells.get(column)) },
                        ));
                    }
                }
                FieldKind::Multi => {
                    texts.for_each(|(field, text)| examples.push_bag(field.member_ids(text)))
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
            Format::Delimited { separator, .. } if found != expected => Err(self.error(
                record,
                found.min(expected),
                Problem::Width { found, expected, separator: separator.into() },
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn check_unchanged(&self) -> Result<(), DataError> {
        if Stamp::of(&self.path)? == self.stamp {
            Ok(())
        } else {
            Err(Problem::Changed.in_file(&self.path))
        }
    }

    #[cold]
    fn error(&self, record: &Record, column: usize, problem: Problem) -> DataError {
        let name = self.layout.header.names.get(column).map_or("", String::as_str);
        problem.in_file(&self.path).at_line(record.line).at_column(column, name)
    }
}
