//! A Parquet file's rows, one row group after the other.

use std::fs::File;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::errors::ParquetError;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::SchemaDescriptor;

use super::column::Column;
use crate::error::{DataError, Problem};
use crate::formats::cells::{CellWriter, Record};
use crate::formats::part::Part;
use crate::limits::MAX_ROW_BYTES;

/// Few enough for their values to stay in the cache until they are written.
const DECODED_ROWS: usize = 256;
/// Fewer rows are decoded at a time where they have more values than this.
const DECODED_VALUES: usize = 1 << 18;
const PANDAS_INDEX: &str = "__index_level_";

/// The library panics on some damaged pages.
fn catching_panics<T>(
    path: &Path,
    work: impl FnOnce() -> parquet::errors::Result<T>,
) -> Result<T, DataError> {
    let result = catch_unwind(AssertUnwindSafe(work))
        .unwrap_or(Err(ParquetError::General("a bad page".into())));
    result.map_err(|why| Problem::Damaged { format: "Parquet", why: why.to_string() }.in_file(path))
}

/// For each column, its leaf, if it has one value or one list of values a row.
fn leaves(schema: &SchemaDescriptor) -> Vec<Option<usize>> {
    let mut by_root = vec![Vec::new(); schema.root_schema().get_fields().len()];
    for leaf in 0..schema.num_columns() {
        by_root[schema.get_column_root_idx(leaf)].push(leaf);
    }
    let only = |leaves: &Vec<usize>| match leaves[..] {
        [leaf] if schema.column(leaf).max_rep_level() <= 1 => Some(leaf),
        _ => None,
    };
    by_root.iter().map(only).collect()
}

fn values_per_row(group: &RowGroupMetaData, leaves: &[Option<usize>]) -> usize {
    let values = leaves.iter().flatten().map(|&leaf| group.column(leaf).num_values());
    (values.fold(0, i64::saturating_add) / group.num_rows().max(1)) as usize
}

pub(crate) struct Groups<'a> {
    path: &'a Path,
    file: SerializedFileReader<File>,
    /// Of the columns that are wanted.
    leaves: Vec<Option<usize>>,
    columns: Vec<Option<Column>>,
    is_version_1: bool,
    /// Those that are still to be read.
    groups: Range<usize>,
    /// The rows of this group that are not yet decoded, and those that are but were not given out.
    undecoded: usize,
    decoded: usize,
    rows_at_a_time: usize,
    row: u64,
    cells: CellWriter,
}

impl<'a> Groups<'a> {
    pub(crate) fn open(path: &'a Path, file: File, is_version_1: bool) -> Result<Self, DataError> {
        let file = catching_panics(path, || SerializedFileReader::new(file))?;
        Ok(Groups {
            path,
            leaves: leaves(file.metadata().file_metadata().schema_descr()),
            groups: 0..file.num_row_groups(),
            file,
            columns: Vec::new(),
            is_version_1,
            undecoded: 0,
            decoded: 0,
            rows_at_a_time: 0,
            row: 0,
            cells: CellWriter::default(),
        })
    }

    /// The names of the columns, and the numbers of those that hold lists.
    pub(crate) fn schema(&self) -> (Vec<String>, Vec<usize>) {
        let schema = self.file.metadata().file_metadata().schema_descr();
        let names = schema.root_schema().get_fields().iter().map(|field| field.name().trim());
        let names =
            names.map(|name| if name.starts_with(PANDAS_INDEX) { "" } else { name }.to_owned());
        let is_list = |&column: &usize| {
            self.leaves[column].is_some_and(|leaf| schema.column(leaf).max_rep_level() == 1)
        };
        (names.collect(), (0..self.leaves.len()).filter(is_list).collect())
    }

    pub(crate) fn select(&mut self, wanted: &[bool]) -> Result<(), DataError> {
        let Groups { path, file, leaves, .. } = self;
        let schema = file.metadata().file_metadata().schema_descr();
        for (column, (leaf, &is_wanted)) in leaves.iter_mut().zip(wanted).enumerate() {
            if !is_wanted {
                *leaf = None;
            } else if leaf.is_none() {
                let name = schema.root_schema().get_fields()[column].name();
                return Err(Problem::Nested.in_file(path).at_column(column, name));
            }
        }
        let groups = file.metadata().row_groups();
        if groups.iter().any(|group| values_per_row(group, leaves) > MAX_ROW_BYTES) {
            return Err(Problem::RowTooLong.in_file(path));
        }
        Ok(())
    }

    /// Takes the groups to be spread evenly over the file.
    pub(crate) fn restrict(&mut self, part: &Part) {
        let groups = self.file.metadata().row_groups();
        let start = |group: usize| {
            (u128::from(part.file_bytes) * group as u128 / groups.len() as u128) as u64
        };
        let is_ours = |&group: &usize| part.has_middle_of(start(group)..start(group + 1));
        let first = (0..groups.len()).find(is_ours).unwrap_or(0);
        self.groups = first..first + (first..groups.len()).take_while(is_ours).count();
        let rows_before = groups[..first].iter().map(|group| group.num_rows() as u64);
        self.row = rows_before.fold(0, u64::wrapping_add);
    }

    fn decode_more(&mut self) -> parquet::errors::Result<()> {
        while self.undecoded == 0
            && let Some(number) = self.groups.next()
        {
            let group = self.file.get_row_group(number)?;
            let metadata = group.metadata();
            let column = |leaf| {
                let descriptor = metadata.column(leaf).column_descr();
                group
                    .get_column_reader(leaf)
                    .map(|reader| Column::new(reader, descriptor, self.is_version_1))
            };
            self.columns.clear();
            for leaf in &self.leaves {
                self.columns.push(leaf.map(column).transpose()?);
            }
            self.undecoded = metadata.num_rows().try_into()?;
            let values = values_per_row(metadata, &self.leaves).max(1);
            self.rows_at_a_time = (DECODED_VALUES / values).clamp(1, DECODED_ROWS);
        }
        self.decoded = self.undecoded.min(self.rows_at_a_time);
        self.undecoded -= self.decoded;
        self.columns.iter_mut().flatten().try_for_each(|column| column.decode(self.decoded))
    }

    fn has_row(&mut self) -> Result<bool, DataError> {
        if self.decoded == 0 {
            catching_panics(self.path, || self.decode_more())?;
        }
        let has_row = self.decoded > 0;
        self.decoded -= usize::from(has_row);
        self.row += 1;
        Ok(has_row)
    }

    pub(crate) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        if !self.has_row()? {
            return Ok(None);
        }
        self.cells.start_row();
        for column in &mut self.columns {
            if let Some(column) = column {
                column.take_row(&mut self.cells);
            }
            self.cells.end_cell();
        }
        if self.cells.text.len() > MAX_ROW_BYTES {
            return Err(Problem::RowTooLong.in_file(self.path).at_line(self.row));
        }
        Ok(Some(self.cells.record(self.row)))
    }
}
