//! Matches a model's fields to the columns of one file.

use std::ops::Range;
use std::path::Path;

use crate::columns::{Columns, Field, FieldKind, Purpose};
use crate::error::{DataError, Problem};
use crate::header::{Format, Header};

/// Where one file keeps the columns that are read.
#[derive(Debug)]
pub(crate) struct FileLayout {
    pub(crate) header: Header,
    pub(crate) label: Option<usize>,
    pub(crate) weight: Option<usize>,
    pub(crate) kept: Vec<usize>,
    /// All fields, in order.
    pub(crate) runs: Vec<Run>,
}

/// Fields of one kind that are neighbours in both the model and the file, and so can be encoded
/// in one tight loop. Criteo's layout is two runs.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) kind: FieldKind,
    pub(crate) fields: Range<usize>,
    pub(crate) columns: Range<usize>,
}

impl FileLayout {
    /// Matches a file's columns by name, so their order may differ from file to file.
    pub(crate) fn new(
        path: &Path,
        header: Header,
        columns: &Columns,
        purpose: Purpose,
    ) -> Result<FileLayout, DataError> {
        let find =
            |flag, name: &str| header.column(name).ok_or_else(|| header.unknown(path, flag, name));
        let label = match &columns.label {
            Some(name) if purpose != Purpose::Predict => Some(find("--label", name)?),
            _ => None,
        };
        let weight = match (columns.weight.as_deref(), purpose) {
            _ if matches!(header.format, Format::LibSvm { .. }) => {
                Some(header.width - 1).filter(|_| label.is_some())
            }
            (Some(name), _) if purpose == Purpose::Train || columns.flags.needs_weight => {
                Some(find("--weight", name)?)
            }
            (Some(name), Purpose::Evaluate) => header.column(name),
            _ => None,
        };
        let kept = columns
            .flags
            .keep
            .iter()
            .map(|(flag, name)| find(flag, name))
            .collect::<Result<_, _>>()?;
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
            FileLayout { header, label, weight, kept, runs: runs(&columns.fields, &field_columns) };

        let mut is_known = layout.wanted();
        for column in columns.drop.iter().filter_map(|name| layout.header.column(name)) {
            is_known[column] = true;
        }
        let is_extra = |&(column, name): &(usize, &String)| !is_known[column] && !name.is_empty();
        match layout.header.names[..layout.header.width].iter().enumerate().find(is_extra) {
            Some((column, name)) if purpose == Purpose::Train => {
                Err(layout.header.error(path, Problem::ExtraColumn).at_column(column, name))
            }
            _ => Ok(layout),
        }
    }

    /// The column of each field.
    pub(crate) fn field_columns(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().flat_map(|run| run.columns.clone())
    }

    /// For each column, whether it is the label or the weight.
    pub(crate) fn targets(&self) -> Vec<bool> {
        (0..self.header.names.len())
            .map(|column| [self.label, self.weight].contains(&Some(column)))
            .collect()
    }

    /// For each column, whether it is read.
    pub(crate) fn wanted(&self) -> Vec<bool> {
        let mut wanted = self.targets();
        for column in self.field_columns().chain(self.kept.iter().copied()) {
            wanted[column] = true;
        }
        wanted
    }
}

pub(crate) fn runs(fields: &[Field], field_columns: &[usize]) -> Vec<Run> {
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
