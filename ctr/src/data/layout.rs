//! Matches a model's fields to the columns of one file.

use std::ops::Range;
use std::path::Path;

use super::error::{DataError, Problem};
use super::header::Header;
use super::tokens::{Field, FieldKind};
use super::{Columns, Purpose};

/// Where one file keeps the columns that are read.
#[derive(Debug)]
pub(super) struct Layout {
    pub(super) header: Header,
    pub(super) label: Option<usize>,
    pub(super) weight: Option<usize>,
    pub(super) kept: Vec<usize>,
    /// All fields, in order.
    pub(super) runs: Vec<Run>,
}

/// Fields of one kind that are neighbours in both the model and the file, and so can be encoded
/// in one tight loop. Criteo's layout is two runs.
#[derive(Debug)]
pub(super) struct Run {
    pub(super) kind: FieldKind,
    pub(super) fields: Range<usize>,
    pub(super) columns: Range<usize>,
}

impl Layout {
    /// Matches a file's columns by name, so their order may differ from file to file.
    pub(super) fn new(
        path: &Path,
        header: Header,
        columns: &Columns,
        purpose: Purpose,
    ) -> Result<Layout, DataError> {
        let find =
            |flag, name: &str| header.column(name).ok_or_else(|| header.unknown(path, flag, name));
        let label = columns.label.as_deref().filter(|_| purpose != Purpose::Predict);
        let label = label.map(|name| find("--label", name)).transpose()?;
        let weight = match (columns.weight.as_deref(), purpose) {
            (Some(name), _) if purpose == Purpose::Train || columns.needs_weight => {
                Some(find("--weight", name)?)
            }
            (Some(name), Purpose::Evaluate) => header.column(name),
            _ => None,
        };
        let kept =
            columns.keep.iter().map(|name| find("--keep", name)).collect::<Result<_, _>>()?;
        let of_field = |field: &Field| {
            let missing = || Problem::MissingColumn {
                name: field.name().to_owned(),
                columns: header.names.clone(),
            };
            header.column(field.name()).ok_or_else(|| header.error(path, missing()))
        };
        let field_columns: Vec<usize> =
            columns.fields.iter().map(of_field).collect::<Result<_, _>>()?;
        let layout =
            Layout { header, label, weight, kept, runs: runs(&columns.fields, &field_columns) };

        let mut is_known = layout.wanted();
        columns
            .drop
            .iter()
            .filter_map(|name| layout.header.column(name))
            .for_each(|column| is_known[column] = true);
        let is_extra = |&(column, name): &(usize, &String)| !is_known[column] && !name.is_empty();
        match layout.header.names.iter().enumerate().find(is_extra) {
            Some((column, name)) if purpose == Purpose::Train => {
                Err(layout.header.error(path, Problem::ExtraColumn).at_column(column, name))
            }
            _ => Ok(layout),
        }
    }

    /// For each column, whether it is the label or the weight.
    pub(super) fn wanted_for_counting(&self) -> Vec<bool> {
        (0..self.header.names.len())
            .map(|column| [self.label, self.weight].contains(&Some(column)))
            .collect()
    }

    /// For each column, whether it is read.
    pub(super) fn wanted(&self) -> Vec<bool> {
        let mut wanted = self.wanted_for_counting();
        let fields = self.runs.iter().flat_map(|run| run.columns.clone());
        fields.chain(self.kept.iter().copied()).for_each(|column| wanted[column] = true);
        wanted
    }
}

fn runs(fields: &[Field], field_columns: &[usize]) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (field, &column) in field_columns.iter().enumerate() {
        let kind = fields[field].kind();
        match runs.last_mut() {
            Some(run) if run.kind == kind && run.columns.end == column => {
                run.fields.end += 1;
                run.columns.end += 1;
            }
            _ => runs.push(Run { kind, fields: field..field + 1, columns: column..column + 1 }),
        }
    }
    runs
}
