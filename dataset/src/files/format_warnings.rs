//! Warns of files that can be read, but probably not as their author meant them.

use std::collections::BTreeMap;
use std::path::Path;

use super::data_file::DataFile;
use crate::columns::{Columns, FieldKind};
use crate::error::quote;
use crate::formats::{Cells, Format};

/// Keeps the first warning about each column.
pub(super) fn add_format_warnings(
    file: &DataFile,
    columns: &Columns,
    floats: WholeFloats,
    warnings: &mut BTreeMap<String, String>,
) {
    let header = &file.layout.header;
    let mut warn = |name: &str, before: &str, after: &str| {
        let warning = format!("{:?}: {before}{} {after}", file.path, quote(name));
        warnings.entry(name.to_owned()).or_insert(warning);
    };
    let label = columns.label.as_deref().unwrap_or_default();
    let has_no_header = matches!(header.format, Format::Delimited { has_header: false, .. });
    if has_no_header && header.column(label).is_none() {
        let cause = "it has no header and one column fewer than in training, so ";
        warn(label, cause, "is taken to be absent; if another is, pass --columns");
    }
    for folder in file.path.parent().unwrap_or(Path::new("")) {
        if let Some((name, _)) = folder.to_str().and_then(|folder| folder.split_once('='))
            && header.column(name).is_none()
        {
            let problem = "is only in the folders' names, which are not read, and the rows are in \
                the folders' order; write the table with no partitions, or pass --test";
            warn(name, "", problem);
        }
    }
    for column in floats.columns() {
        let problem = "has ids like 7.0, as pandas writes integers once one is missing; 7 is \
            another id, so write them alike in all files";
        warn(&header.names[column], "column ", problem);
    }
}

/// Watches a file's first rows for id columns in which every value ends in `.0`.
pub(crate) struct WholeFloats {
    /// The columns that have had nothing else, and whether they have had a value at all.
    candidates: Vec<(usize, bool)>,
}

impl WholeFloats {
    pub(crate) fn new(file: &DataFile) -> WholeFloats {
        let ids = file.layout.runs.iter().filter(|run| run.kind == FieldKind::Id);
        let columns = ids.flat_map(|run| run.columns.clone());
        WholeFloats { candidates: columns.map(|column| (column, false)).collect() }
    }

    pub(crate) fn observe(&mut self, cells: Cells) {
        self.candidates.retain_mut(|(column, has_value)| {
            let cell = if *column < cells.len() { cells.get(*column) } else { b"" };
            *has_value |= !cell.is_empty();
            cell.is_empty() || is_whole_float(cell)
        });
    }

    fn columns(self) -> impl Iterator<Item = usize> {
        self.candidates.into_iter().filter_map(|(column, has_value)| has_value.then_some(column))
    }
}

fn is_whole_float(cell: &[u8]) -> bool {
    cell.strip_suffix(b".0").is_some_and(|whole| whole.iter().all(u8::is_ascii_digit))
}
