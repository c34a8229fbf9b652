//! Matches the flags to the first file's columns, which gives a model its fields.

use std::collections::HashMap;
use std::path::Path;

use crate::columns::{Columns, Field, FieldKind, normalize};
use crate::error::{DataError, Problem};
use crate::formats::Format;
use crate::header::{
    Header, IMPLIED_LABEL, LIBSVM_HASHED_AS, criteo_counts, criteo_fields, implied_names,
};

/// `given`, with its label and its fields filled in: the single ones in the first file's order, then
/// the multi fields. `headers` are those of all files, and `path` is the first file's.
pub(crate) fn resolve(
    path: &Path,
    headers: &[Header],
    given: &Columns,
) -> Result<Columns, DataError> {
    let first = &headers[0];
    let is_trained = !given.fields.is_empty();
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
            if let Some(other) = flag_of.insert(normalize(name), flag)
                && other != flag
            {
                let name = name.clone();
                return Err(Problem::ConflictingFlags { name, first: other, second: flag }.into());
            }
        }
    }
    if is_trained {
        let kinds: HashMap<_, _> =
            given.fields.iter().map(|field| (normalize(field.name()), field.kind())).collect();
        let differing =
            flag_of.into_iter().filter(|(name, flag)| kinds.get(name).copied() != kind_of(flag));
        return match differing.min() {
            Some((name, flag)) => Err(Problem::NotAsTrained { flag, name }.into()),
            None => Ok(given.clone()),
        };
    }
    let is_libsvm = matches!(first.format, Format::LibSvm { .. });
    if criteo_fields().all(|name| first.column(&name).is_some()) {
        for name in criteo_counts() {
            flag_of.entry(normalize(&name)).or_insert("--numeric");
        }
    }
    let field = |(column, name): (usize, &String)| {
        let kind = match flag_of.get(&normalize(name)).copied() {
            None if name.is_empty() => return None,
            None if first.format.is_list(column) => FieldKind::Multi,
            None => FieldKind::Id,
            Some(flag) => kind_of(flag)?,
        };
        Some(Field::hashed_as(name, kind, if is_libsvm { LIBSVM_HASHED_AS } else { name }))
    };
    let mut fields: Vec<Field> = first.names.iter().enumerate().filter_map(field).collect();
    if fields.is_empty() {
        return Err(first.error(path, Problem::NoFields));
    }
    fields.sort_by_key(|field| field.kind() == FieldKind::Multi);
    let names = if is_libsvm { Vec::new() } else { implied_names(given) };
    Ok(Columns { label: Some(label), names, fields, ..given.clone() })
}

fn kind_of(flag: &str) -> Option<FieldKind> {
    match flag {
        "--numeric" => Some(FieldKind::Numeric),
        "--multi" => Some(FieldKind::Multi),
        _ => None,
    }
}
