//! Recognizes JSON Lines, and collects the keys of the first rows.

use std::collections::HashSet;

use crate::columns::{Columns, Purpose, normalize};
use crate::error::{DataError, Problem};
use crate::formats::Records;
use crate::formats::json_lines::Entries;
use crate::limits::MAX_COLUMNS;

/// Spark leaves out the keys of nulls, so a new model takes its columns from so many rows.
pub(crate) const KEY_SAMPLE_ROWS: usize = 10_000;
/// Once the fields are known, the search ends here if it has found the label.
const LATER_SAMPLE_ROWS: usize = 100;
const MAX_COMMENT_LINES: usize = 10;

/// The keys and the number of rows that were searched, if the first line is an object.
pub(super) fn keys(
    records: &mut Records,
    columns: &Columns,
    purpose: Purpose,
) -> Result<Option<(Vec<String>, usize)>, DataError> {
    let path = records.path;
    records.rewind(None);
    let mut first = Vec::new();
    // A comment or a code fence is then reported as a bad line.
    for _ in 0..MAX_COMMENT_LINES {
        let Ok(Some(record)) = records.next() else { return Ok(None) };
        first = record.text().to_vec();
        if !matches!(first[..], [b'#' | b'`', ..] | [b'/', b'/', ..]) {
            break;
        }
    }
    match first.trim_ascii() {
        [b'{', rest @ ..] if matches!(rest.trim_ascii(), [b'"' | b'}', ..]) => {
            // With names, it may be the first cell of a row.
            if !columns.names.is_empty() && Entries::parse(&first, &mut Vec::new()).is_err() {
                return Ok(None);
            }
        }
        [b'[' | b'{'] | [b'[', b'{', b'"', ..] => {
            let way_out = "write one object on each line, as pandas does with lines=True";
            return Err(Problem::Unsupported { format: "one JSON document", way_out }.in_file(path));
        }
        _ => return Ok(None),
    }
    records.rewind(None);
    let is_new_model = columns.fields.is_empty();
    let label = columns.label.as_deref().map(normalize);
    let mut limit = KEY_SAMPLE_ROWS;
    let mut keys = Vec::new();
    let mut seen = HashSet::new();
    let mut rows = 0;
    while rows < limit && keys.len() <= MAX_COLUMNS && records.may_look_further() {
        // A bad line is reported when it is read.
        let Ok(Some(record)) = records.next() else { break };
        rows += 1;
        let mut buffer = Vec::new();
        let Ok(Entries(entries)) = Entries::parse(record.text(), &mut buffer) else { continue };
        if entries.iter().any(|(key, _)| !seen.contains(&*key.0)) {
            let row: Vec<String> = entries.into_iter().map(|(key, _)| key.0.into_owned()).collect();
            merge_keys(&mut keys, &row[..row.len().min(MAX_COLUMNS + 1)]);
            if !is_new_model
                && (purpose == Purpose::Predict
                    || row.iter().any(|key| Some(normalize(key)) == label))
            {
                limit = LATER_SAMPLE_ROWS;
            }
            seen.extend(row);
        }
    }
    if is_new_model {
        merge_keys(&mut keys, &columns.names);
    }
    records.rewind(None);
    Ok(Some((keys, rows)))
}

/// Puts each new key after the one that it follows in `more`, which restores a table's order.
pub(crate) fn merge_keys(keys: &mut Vec<String>, more: &[String]) {
    let mut known: Vec<String> = keys.iter().map(|key| normalize(key)).collect();
    let mut next = 0;
    for key in more {
        let name = normalize(key);
        if let Some(at) = known.iter().position(|known| *known == name) {
            next = at;
        } else {
            known.insert(next, name);
            keys.insert(next, key.trim().to_owned());
        }
        next += 1;
    }
}

/// A key that the first rows lack may be null in all of them. With no field at all, it is another table.
pub(super) fn add_absent_fields(keys: &mut Vec<String>, columns: &Columns, partitions: &[&str]) {
    let present = keys.iter().map(String::as_str).chain(partitions.iter().copied());
    let present: HashSet<String> = present.map(normalize).collect();
    let names = columns.fields.iter().map(|field| field.name().to_owned());
    let absent: Vec<String> = names.filter(|name| !present.contains(&normalize(name))).collect();
    let has_label = columns.label.as_ref().is_some_and(|label| present.contains(&normalize(label)));
    if has_label || absent.len() < columns.fields.len() {
        keys.extend(absent);
    }
}
