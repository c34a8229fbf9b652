//! Signs that a file which can be read is not read as its owner means it.

use super::Columns;
use super::error::quote;
use super::file::DataFile;
use super::formats::Format;
use super::tokens::FieldKind;

const SAMPLE_ROWS: usize = 100;

/// Warnings, each after the name of the thing that it is about.
pub(super) fn doubts(file: &DataFile, columns: &Columns) -> Vec<(String, String)> {
    let (header, mut found) = (&file.layout.header, Vec::new());
    let mut doubt = |thing: &str, warning: String| {
        found.push((thing.to_owned(), format!("{:?}: {warning}", file.path)))
    };
    let label = columns.label.as_deref().unwrap_or_default();
    if matches!(header.format, Format::Delimited { has_header: false, .. })
        && header.column(label).is_none()
    {
        doubt(
            label,
            format!(
                "it has no header and one column fewer than in training, so {} is taken to be absent; if another is, pass --columns",
                quote(label)
            ),
        );
    }
    let folders =
        file.path.parent().into_iter().flatten().filter_map(|name| name.to_str()?.split_once('='));
    for (name, _) in folders.filter(|(name, _)| header.column(name).is_none()) {
        doubt(
            name,
            format!(
                "{} is only in the folders' names, which are not read, and the rows are in the folders' order; write the table with no partitions, or pass --test",
                quote(name)
            ),
        );
    }
    for column in whole_floats(file) {
        doubt(
            &header.names[column],
            format!(
                "column {} has ids like 7.0, as pandas writes integers once one is missing; 7 is another id, so write them alike in all files",
                quote(&header.names[column])
            ),
        );
    }
    found
}

/// The id columns in whose first rows every value ends in `.0`.
fn whole_floats(file: &DataFile) -> Vec<usize> {
    let ids = file.layout.runs.iter().filter(|run| run.kind == FieldKind::Id);
    let mut suspects: Vec<(usize, bool)> =
        ids.flat_map(|run| run.columns.clone()).map(|column| (column, false)).collect();
    let (Ok(mut rows), mut scratch) = (file.rows(), Vec::new()) else { return Vec::new() };
    for _ in 0..SAMPLE_ROWS {
        let Ok(Some(record)) = rows.next() else { break };
        let cells = record.split(&mut scratch);
        suspects.retain_mut(|(column, has_value)| {
            let cell = if *column < cells.len() { cells.get(*column) } else { b"" };
            *has_value |= !cell.is_empty();
            cell.is_empty()
                || cell
                    .strip_suffix(b".0")
                    .is_some_and(|whole| whole.iter().all(u8::is_ascii_digit))
        });
    }
    suspects.into_iter().filter_map(|(column, has_value)| has_value.then_some(column)).collect()
}
