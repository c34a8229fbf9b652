//! Matches the flags to the first file's columns, which gives a model its fields.

use std::collections::HashMap;

use super::input::Input;
use crate::columns::{Columns, Field, FieldKind, LibSvm, Purpose, normalize};
use crate::error::{DataError, Problem};
use crate::header::{
    Format, Header, IMPLIED_LABEL, KEY_SAMPLE_ROWS, LIBSVM_SAMPLE_ROWS, criteo_counts,
    criteo_fields, implied_names, libsvm_fields, merge_keys,
};

/// `given`, with its label and its fields filled in, in the first file's order. A field is text
/// until its cells have been seen, unless a flag or the format gives its type.
pub(crate) fn resolve(
    data: &[Input],
    test: &[Input],
    given: &Columns,
) -> Result<Columns, DataError> {
    let label = given.label.clone().unwrap_or(IMPLIED_LABEL.to_owned());
    let named = [
        ("--label", std::slice::from_ref(&label)),
        ("--weight", given.weight.as_slice()),
        ("--drop", &given.drop),
        ("--numeric", &given.flags.numeric),
        ("--multi", &given.flags.multi),
        ("--ids", &given.flags.ids),
    ];
    let named = named.iter().flat_map(|(flag, names)| names.iter().map(move |name| (*flag, name)));
    let mut flag_of = HashMap::new();
    for (flag, name) in named.clone() {
        if let Some(other) = flag_of.insert(normalize(name), flag)
            && other != flag
        {
            let name = name.clone();
            return Err(Problem::ConflictingFlags { name, first: other, second: flag }.into());
        }
    }
    let first = data.first().ok_or(Problem::NoFiles)?;
    if !given.fields.is_empty() {
        return check_as_trained(given, flag_of).map(|()| given.clone());
    }
    let header = first_header(data, given)?;
    for (flag, name) in named.filter(|(_, name)| header.column(name).is_none()) {
        if flag != "--drop" || !may_have(data.iter().chain(test), given, name)? {
            return Err(header.unknown(first.path(), flag, name));
        }
    }
    let columns = Columns { label: Some(label), ..given.clone() };
    let is_version_1 = given.is_version_1();
    if let Format::LibSvm { has_weights, lengths } = header.format {
        let fields = libsvm_fields(lengths, is_version_1);
        let libsvm = (!is_version_1).then(|| LibSvm { has_weights, ..LibSvm::default() });
        return Ok(Columns { fields, libsvm, ..columns });
    }
    if criteo_fields().all(|name| header.column(&name).is_some()) {
        for name in criteo_counts() {
            flag_of.entry(normalize(&name)).or_insert("--numeric");
        }
    }
    let [ids, number, list] = match is_version_1 {
        true => [FieldKind::Id, FieldKind::Numeric, FieldKind::Multi],
        false => [FieldKind::Text, FieldKind::Quantity, FieldKind::List],
    };
    let mut fields = Vec::new();
    for (column, name) in header.names.iter().enumerate() {
        let kind = match flag_of.get(&normalize(name)).copied() {
            Some("--numeric") => number,
            Some("--multi") => list,
            Some("--ids") => ids,
            Some(_) => continue,
            None if name.is_empty() => continue,
            None if column >= header.width && (is_version_1 || !is_partitioned_by(data, name)) => {
                continue;
            }
            None if matches!(&header.format, Format::Parquet { lists } if lists.contains(&column)) => {
                list
            }
            None => ids,
        };
        fields.push(Field::new(name, kind));
    }
    if fields.is_empty() {
        return Err(header.error(first.path(), Problem::NoFields));
    }
    Ok(Columns { names: implied_names(given), fields, ..columns })
}

fn check_as_trained(
    trained: &Columns,
    flag_of: HashMap<String, &'static str>,
) -> Result<(), DataError> {
    let flag_for = |field: &Field| match field.kind() {
        kind if kind.is_bucketed() => "--numeric",
        kind if kind.is_list() => "--multi",
        _ => "--ids",
    };
    let as_trained: HashMap<_, _> =
        trained.fields.iter().map(|field| (normalize(field.name()), flag_for(field))).collect();
    let differs = |(name, flag): &(String, &str)| match as_trained.get(name) {
        Some(trained) => trained != flag,
        None => matches!(*flag, "--numeric" | "--multi" | "--ids"),
    };
    match flag_of.into_iter().filter(differs).min() {
        Some((name, flag)) => Err(Problem::NotAsTrained { flag, name }.into()),
        None => Ok(()),
    }
}

/// Where a format has no header, the first rows make one, even if they are in several files.
fn first_header(data: &[Input], given: &Columns) -> Result<Header, DataError> {
    let read = |input: &Input| input.open(given, Purpose::Train).map(|(header, _)| header);
    let mut header = read(&data[0])?;
    let mut later = data[1..].iter().filter(|_| !given.is_version_1()).map(read);
    match &mut header.format {
        Format::LibSvm { lengths, .. } => {
            while lengths.len() < LIBSVM_SAMPLE_ROWS
                && let Some(Ok(Header { format: Format::LibSvm { lengths: more, .. }, .. })) =
                    later.next()
            {
                lengths.extend(more);
            }
            lengths.truncate(LIBSVM_SAMPLE_ROWS);
        }
        &mut Format::JsonLines { mut rows, .. } => {
            let mut keys = header.names[..header.width].to_vec();
            while rows < KEY_SAMPLE_ROWS
                && let Some(Ok(next)) = later.next()
                && let Format::JsonLines { rows: more, .. } = next.format
            {
                merge_keys(&mut keys, &next.names[..next.width]);
                rows += more;
            }
            header = header.with_keys(keys);
        }
        _ => {}
    }
    Ok(header)
}

/// A key of JSON may turn up on any line.
fn may_have<'a>(
    inputs: impl Iterator<Item = &'a Input>,
    given: &Columns,
    name: &str,
) -> Result<bool, DataError> {
    for input in inputs {
        let (header, _) = input.open(given, Purpose::Train)?;
        let has_unread_rows =
            matches!(header.format, Format::JsonLines { rows, .. } if rows >= KEY_SAMPLE_ROWS);
        if header.column(name).is_some() || has_unread_rows {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A folder like `runs/seed=1` that is merely on the way to the data is no column.
fn is_partitioned_by(data: &[Input], name: &str) -> bool {
    let partitions: Option<Vec<_>> = data.iter().map(|input| input.partition(name)).collect();
    partitions.is_some_and(|all| all.iter().any(|it| it.is_below || it.value != all[0].value))
}
