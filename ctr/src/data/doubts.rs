//! Signs that a file which can be read is not read as its owner means it.

use super::Columns;
use super::error::quote;
use super::file::DataFile;
use super::formats::{Cells, Format};
use super::tokens::FieldKind;

/// Warnings, each after the name of the thing that it is about.
pub(super) fn doubts(
    file: &DataFile,
    columns: &Columns,
    floats: WholeFloats,
) -> Vec<(String, String)> {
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
    for column in floats.columns() {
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

/// Watches a file's first rows for id columns in which every value ends in `.0`.
pub(super) struct WholeFloats {
    /// The columns that have had nothing else, and whether they have had a value at all.
    suspects: Vec<(usize, bool)>,
}

impl WholeFloats {
    pub(super) fn new(file: &DataFile) -> WholeFloats {
        let ids = file.layout.runs.iter().filter(|run| run.kind == FieldKind::Id);
        let columns = ids.flat_map(|run| run.columns.clone());
        WholeFloats { suspects: columns.map(|column| (column, false)).collect() }
    }

    pub(super) fn see(&mut self, cells: Cells) {
        self.suspects.retain_mut(|(column, has_value)| {
            let cell = if *column < cells.len() { cells.get(*column) } else { b"" };
            *has_value |= !cell.is_empty();
            cell.is_empty() || is_whole_float(cell)
        });
    }

    fn columns(self) -> impl Iterator<Item = usize> {
        self.suspects.into_iter().filter_map(|(column, has_value)| has_value.then_some(column))
    }
}

fn is_whole_float(cell: &[u8]) -> bool {
    cell.strip_suffix(b".0").is_some_and(|whole| whole.iter().all(u8::is_ascii_digit))
}
