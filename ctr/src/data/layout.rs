//! Matches the flags to the first file's columns, and the result to each file.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use super::error::{DataError, Problem};
use super::formats::{Format, sparse};
use super::header::{Header, IMPLIED_LABEL, criteo_counts, criteo_fields, implied_names};
use super::tokens::{Field, FieldKind, fold};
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

/// `given`, with its label and its fields filled in: the single ones in the first file's order, then
/// the multi fields. `headers` are those of all files, and `path` is the first file's.
pub(super) fn resolve(
    path: &Path,
    headers: &[Header],
    given: &Columns,
) -> Result<Columns, DataError> {
    let (first, is_trained) = (&headers[0], !given.fields.is_empty());
    let label = given.label.clone().unwrap_or(IMPLIED_LABEL.to_owned());
    let mut flag_of = HashMap::new();
    for (flag, names, searched) in [
        ("--label", std::slice::from_ref(&label), &headers[..1]),
        ("--weight", given.weight.as_slice(), &headers[..1]),
        ("--drop", &given.drop, headers),
        ("--numeric", &given.numeric, &headers[..1]),
        ("--multi", &given.multi, &headers[..1]),
    ] {
        for name in names {
            if !is_trained && searched.iter().all(|header| header.column(name).is_none()) {
                return Err(first.unknown(path, flag, name));
            }
            if let Some(other) = flag_of.insert(fold(name), flag).filter(|&other| other != flag) {
                return Err(Problem::ConflictingFlags {
                    name: name.clone(),
                    first: other,
                    second: flag,
                }
                .into());
            }
        }
    }
    if is_trained {
        return check_agrees_with_fields(&flag_of, &given.fields).map(|()| given.clone());
    }
    let is_sparse = matches!(first.format, Format::Sparse { .. });
    if criteo_fields().all(|name| first.column(&name).is_some()) {
        for name in criteo_counts() {
            flag_of.entry(fold(&name)).or_insert("--numeric");
        }
    }
    let field = |(column, name): (usize, &String)| {
        let kind = match flag_of.get(&fold(name)).copied() {
            None if name.is_empty() => return None,
            None if first.format.is_list(column) => FieldKind::Multi,
            None => FieldKind::Id,
            Some(flag) => kind_of(flag)?,
        };
        Some(Field::hashed_as(name, kind, if is_sparse { sparse::HASHED_AS } else { name }))
    };
    let mut fields: Vec<Field> = first.names.iter().enumerate().filter_map(field).collect();
    if fields.is_empty() {
        return Err(first.error(path, Problem::NoFields));
    }
    fields.sort_by_key(|field| field.kind() == FieldKind::Multi);
    let names = if is_sparse { Vec::new() } else { implied_names(given) };
    Ok(Columns { label: Some(label), names, fields, ..given.clone() })
}

fn kind_of(flag: &str) -> Option<FieldKind> {
    match flag {
        "--numeric" => Some(FieldKind::Numeric),
        "--multi" => Some(FieldKind::Multi),
        _ => None,
    }
}

fn check_agrees_with_fields(
    flag_of: &HashMap<String, &'static str>,
    fields: &[Field],
) -> Result<(), DataError> {
    let kinds: HashMap<_, _> =
        fields.iter().map(|field| (fold(field.name()), field.kind())).collect();
    let differing =
        flag_of.iter().filter(|&(name, flag)| kinds.get(name).copied() != kind_of(flag));
    differing.min().map_or(Ok(()), |(name, &flag)| {
        Err(Problem::NotAsTrained { flag, name: name.clone() }.into())
    })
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
        match layout
            .header
            .names
            .iter()
            .enumerate()
            .find(is_extra)
            .filter(|_| purpose == Purpose::Train)
        {
            Some((column, name)) => {
                Err(layout.header.error(path, Problem::ExtraColumn).at_column(column, name))
            }
            None => Ok(layout),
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
