//! Turns the cells of one row into ids, whether they come from a file or from a request.

use super::layout::Run;
use crate::batching::EncodedRows;
use crate::columns::{Dialect, Field, FieldKind, Misfit};
use crate::error::Problem;
use crate::formats::{Cells, to_string};

pub(crate) struct Encoder<'a> {
    pub(crate) fields: &'a [Field],
    pub(crate) runs: &'a [Run],
    pub(crate) dialect: Dialect,
}

impl Encoder<'_> {
    /// Appends a row to `rows`, or else returns the column of a cell that does not fit.
    #[inline]
    pub(crate) fn encode(
        &self,
        cells: Cells,
        is_positive: bool,
        weight: f32,
        rows: &mut EncodedRows,
    ) -> Result<(), (usize, Problem)> {
        let start = rows.start_row(is_positive, weight);
        for run in self.runs {
            if let Some((place, misfit)) = self.encode_run(run, cells, rows) {
                rows.drop_row(start);
                let column = run.columns.start + place;
                return Err((column, problem(misfit, to_string(cells.get(column)))));
            }
        }
        rows.finish_row(start);
        Ok(())
    }

    /// Returns the first cell that does not fit, and its place in the run.
    #[inline]
    fn encode_run(
        &self,
        run: &Run,
        cells: Cells,
        rows: &mut EncodedRows,
    ) -> Option<(usize, Misfit)> {
        let dialect = self.dialect;
        let texts = self.fields[run.fields.clone()].iter().zip(cells.range(run.columns.clone()));
        match run.kind {
            FieldKind::Text if !cells.is_simple => {
                push(rows, texts, |field, text| Ok(field.text_id(text)))
            }
            FieldKind::Text | FieldKind::Id => push(rows, texts, |field, text| Ok(field.id(text))),
            FieldKind::Boolean | FieldKind::Whole => {
                push(rows, texts, |field, text| field.whole_id(text, dialect))
            }
            FieldKind::Quantity => {
                push(rows, texts, |field, text| Ok(field.quantity(text, dialect)?.0))
            }
            FieldKind::Date | FieldKind::Timestamp => {
                push(rows, texts, |field, text| field.time_id(text, dialect))
            }
            FieldKind::Numeric => push(rows, texts, |field, text| field.numeric_id(text, dialect)),
            FieldKind::Feature => {
                rows.records.extend(texts.flat_map(|(field, text)| field.feature(text)));
                None
            }
            FieldKind::List | FieldKind::Features | FieldKind::Multi => {
                for (place, (field, text)) in texts.enumerate() {
                    if let Err(misfit) = rows.push_bag(|members| field.push_members(text, members))
                    {
                        return Some((place, misfit));
                    }
                }
                None
            }
        }
    }
}

/// It goes on after a misfit, because a loop with no exit is faster.
#[inline]
fn push<'a>(
    rows: &mut EncodedRows,
    texts: impl Iterator<Item = (&'a Field, &'a [u8])>,
    encode: impl Fn(&Field, &[u8]) -> Result<u64, Misfit>,
) -> Option<(usize, Misfit)> {
    let mut first_misfit = None;
    rows.records.extend(texts.enumerate().map(|(place, (field, text))| {
        encode(field, text).unwrap_or_else(|misfit| {
            first_misfit.get_or_insert((place, misfit));
            0
        })
    }));
    first_misfit
}

fn problem(misfit: Misfit, text: String) -> Problem {
    match misfit {
        Misfit::Number => Problem::BadNumber { text },
        Misfit::Date => Problem::BadDate { text },
        Misfit::AmbiguousDate => Problem::AmbiguousDate { text },
        Misfit::ShortenedList => Problem::ShortenedList { text },
    }
}
