//! A Parquet file's rows, one row group after the other.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::basic::CompressionCodec;
use parquet::errors::ParquetError;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::SchemaDescriptor;

use super::cells::{CellWriter, Record};
use super::parquet_column::Column;
use super::records::open_with_magic;
use super::{Format, MAX_ROW_BYTES};
use crate::data::error::{DataError, Problem};

const DECODED_ROWS: usize = 1024;
/// Fewer rows are decoded at a time where they have more values than this.
const DECODED_VALUES: usize = 1 << 18;
const PANDAS_INDEX: &str = "__index_level_";

pub(in crate::data) fn is_parquet(path: &Path) -> Result<bool, DataError> {
    open_with_magic(path)
        .map(|(_, magic)| magic == b"PAR1")
        .map_err(|why| Problem::Io(why).in_file(path))
}

/// The library panics on some damaged pages.
fn guarded<T>(
    path: &Path,
    work: impl FnOnce() -> parquet::errors::Result<T>,
) -> Result<T, DataError> {
    let outcome = catch_unwind(AssertUnwindSafe(work))
        .unwrap_or(Err(ParquetError::General("a bad page".into())));
    outcome
        .map_err(|why| Problem::Damaged { format: "Parquet", why: why.to_string() }.in_file(path))
}

fn open_file(path: &Path) -> Result<SerializedFileReader<File>, DataError> {
    guarded(path, || SerializedFileReader::new(File::open(path)?))
}

/// For each column, its leaf, if it has one value or one list of values a row.
fn leaves(schema: &SchemaDescriptor) -> Vec<Option<usize>> {
    let mut by_root = vec![Vec::new(); schema.root_schema().get_fields().len()];
    (0..schema.num_columns()).for_each(|leaf| by_root[schema.get_column_root_idx(leaf)].push(leaf));
    let only = |leaves: &Vec<usize>| {
        leaves
            .first()
            .copied()
            .filter(|&leaf| leaves.len() == 1 && schema.column(leaf).max_rep_level() <= 1)
    };
    by_root.iter().map(only).collect()
}

pub(in crate::data) fn header(path: &Path) -> Result<(Format, Vec<String>), DataError> {
    let file = open_file(path)?;
    let schema = file.metadata().file_metadata().schema_descr();
    let names = schema.root_schema().get_fields().iter().map(|field| field.name().trim());
    let names = names.map(|name| if name.starts_with(PANDAS_INDEX) { "" } else { name }.to_owned());
    let is_list =
        |leaf: Option<usize>| leaf.is_some_and(|leaf| schema.column(leaf).max_rep_level() == 1);
    let lists = leaves(schema).into_iter().enumerate().filter(|&(_, leaf)| is_list(leaf));
    Ok((Format::Parquet { lists: lists.map(|(column, _)| column).collect() }, names.collect()))
}

fn values_per_row(group: &RowGroupMetaData, leaves: &[Option<usize>]) -> usize {
    let values = leaves
        .iter()
        .flatten()
        .fold(0i64, |sum, &leaf| sum.saturating_add(group.column(leaf).num_values()));
    (values / group.num_rows().max(1)) as usize
}

pub(in crate::data) struct Groups<'a> {
    path: &'a Path,
    file: SerializedFileReader<File>,
    /// Of the columns that are wanted.
    leaves: Vec<Option<usize>>,
    columns: Vec<Option<Column>>,
    next_group: usize,
    /// The rows of this group that are not yet decoded, and those that are but were not given out.
    undecoded: usize,
    decoded: usize,
    rows_at_a_time: usize,
    row: u64,
    cells: CellWriter,
}

impl<'a> Groups<'a> {
    pub(super) fn open(path: &'a Path, wanted: &[bool]) -> Result<Self, DataError> {
        let file = open_file(path)?;
        let schema = file.metadata().file_metadata().schema_descr();
        let pick = |(column, (leaf, &is_wanted)): (usize, (Option<usize>, &bool))| match leaf {
            None if is_wanted => Err(Problem::Nested
                .in_file(path)
                .at_column(column, schema.root_schema().get_fields()[column].name())),
            leaf => Ok(leaf.filter(|_| is_wanted)),
        };
        let leaves: Vec<_> = leaves(schema)
            .into_iter()
            .zip(wanted)
            .enumerate()
            .map(pick)
            .collect::<Result<_, _>>()?;
        for group in file.metadata().row_groups() {
            if group
                .columns()
                .iter()
                .any(|column| column.compression_codec() == CompressionCodec::BROTLI)
            {
                return Err(Problem::Brotli.in_file(path));
            }
            if values_per_row(group, &leaves) > MAX_ROW_BYTES {
                return Err(Problem::RowTooLong.in_file(path));
            }
        }
        let (columns, cells) = Default::default();
        Ok(Groups {
            path,
            file,
            leaves,
            columns,
            next_group: 0,
            undecoded: 0,
            decoded: 0,
            rows_at_a_time: 0,
            row: 0,
            cells,
        })
    }

    fn decode_more(&mut self) -> parquet::errors::Result<()> {
        while self.undecoded == 0 && self.next_group < self.file.num_row_groups() {
            let group = self.file.get_row_group(self.next_group)?;
            let open = |leaf| {
                Ok(Column::new(
                    group.get_column_reader(leaf)?,
                    group.metadata().column(leaf).column_descr(),
                ))
            };
            self.columns = self
                .leaves
                .iter()
                .map(|leaf| leaf.map(open).transpose())
                .collect::<parquet::errors::Result<_>>()?;
            self.undecoded = group.metadata().num_rows().try_into()?;
            self.rows_at_a_time = (DECODED_VALUES
                / values_per_row(group.metadata(), &self.leaves).max(1))
            .clamp(1, DECODED_ROWS);
            self.next_group += 1;
        }
        self.decoded = self.undecoded.min(self.rows_at_a_time);
        self.undecoded -= self.decoded;
        self.columns.iter_mut().flatten().try_for_each(|column| column.decode(self.decoded))
    }

    fn has_row(&mut self) -> Result<bool, DataError> {
        if self.decoded == 0 {
            guarded(self.path, || self.decode_more())?;
        }
        let has_row = self.decoded > 0;
        self.decoded -= usize::from(has_row);
        self.row += 1;
        Ok(has_row)
    }

    pub(super) fn skip(&mut self) -> Result<bool, DataError> {
        let has_row = self.has_row()?;
        self.columns
            .iter_mut()
            .flatten()
            .filter(|_| has_row)
            .for_each(|column| column.take_row(None));
        Ok(has_row)
    }

    pub(super) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        if !self.has_row()? {
            return Ok(None);
        }
        self.cells.start_row();
        for column in &mut self.columns {
            column.iter_mut().for_each(|column| column.take_row(Some(&mut self.cells.text)));
            self.cells.end_cell();
        }
        if self.cells.text.len() > MAX_ROW_BYTES {
            return Err(Problem::RowTooLong.in_file(self.path).at_line(self.row));
        }
        Ok(Some(self.cells.record(self.row)))
    }
}
