//! Several files as one table, whose columns and first rows have been checked.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::data_file::DataFile;
use super::format_warnings::{WholeFloats, add_format_warnings};
use super::layout::FileLayout;
use super::paths::{FileVersion, expand};
use super::resolve::resolve;
use crate::batching::BatchBuilder;
use crate::columns::{Columns, Purpose};
use crate::error::{DataError, Problem};
use crate::formats::to_string;
use crate::header::Header;

/// How many rows of each file are encoded on opening, so that a wrong flag fails at once.
const CHECKED_ROWS: usize = 100;

#[derive(Debug)]
pub(crate) struct FileSet {
    /// With the label and the fields filled in.
    pub(crate) columns: Columns,
    /// The last `test_files` of these are those of `--test`.
    pub(crate) files: Vec<DataFile>,
    pub(crate) test_files: usize,
    /// Format warnings, by the column that each is about.
    pub(crate) warnings: BTreeMap<String, String>,
}

impl FileSet {
    /// Reads only the start of each file.
    pub(crate) fn open(
        data: &[PathBuf],
        purpose: Purpose,
        test: Option<&PathBuf>,
        given: &Columns,
    ) -> Result<FileSet, DataError> {
        let data = expand(data)?;
        let test = expand(test.cloned().as_slice())?;
        let first = data.first().ok_or(Problem::NoFiles)?;
        let data_paths = data.iter().map(|path| (path, purpose));
        let paths = data_paths.chain(test.iter().map(|path| (path, Purpose::Evaluate)));
        let versions: Vec<FileVersion> =
            paths.clone().map(|(path, _)| FileVersion::of(path)).collect::<Result<_, _>>()?;
        let mut headers = Vec::new();
        for (path, purpose) in paths.clone() {
            headers.push(Header::read(path, given, purpose, headers.first())?);
        }
        let mut table = FileSet {
            columns: resolve(first, &headers, given)?,
            files: Vec::new(),
            test_files: test.len(),
            warnings: BTreeMap::new(),
        };
        let mut has_rows = Vec::new();
        for (((path, purpose), version), header) in paths.zip(versions).zip(headers) {
            let layout = FileLayout::new(path, header, &table.columns, purpose)?;
            let file = DataFile::new(path.clone(), version, layout, &table.columns);
            let mut floats = WholeFloats::new(&file);
            has_rows.push(table.check_first_rows(&file, &mut floats)?);
            add_format_warnings(&file, &table.columns, floats, &mut table.warnings);
            table.files.push(file);
        }
        // A job that writes many parts leaves some with no rows.
        let (data_has_rows, test_has_rows) = has_rows.split_at(data.len());
        if !data_has_rows.contains(&true) {
            return Err(Problem::NoRows.in_file(first));
        }
        if !test.is_empty() && !test_has_rows.contains(&true) {
            return Err(Problem::NoRows.in_file(&test[0]));
        }
        Ok(table)
    }

    /// Returns whether there are any. If all are bad, a flag is more likely wrong than they are.
    fn check_first_rows(
        &self,
        file: &DataFile,
        floats: &mut WholeFloats,
    ) -> Result<bool, DataError> {
        let mut rows = file.rows()?;
        let mut scratch = Vec::new();
        let mut examples = BatchBuilder::new(&self.columns.fields);
        let mut first_bad = None;
        let mut has_good_row = false;
        for _ in 0..CHECKED_ROWS {
            let Some(record) = rows.next().transpose() else { break };
            let result = record.and_then(|record| {
                let cells = record.split(&mut scratch);
                floats.observe(cells);
                examples.reset(1);
                file.encode(&self.columns, &record, cells, &mut examples)
            });
            has_good_row |= result.is_ok();
            match result {
                Err(error) if self.may_skip(&error) => drop(first_bad.get_or_insert(error)),
                result => result?,
            }
        }
        match first_bad {
            Some(error) if !has_good_row => Err(error.into_all_bad()),
            _ => Ok(has_good_row),
        }
    }

    pub(crate) fn may_skip(&self, error: &DataError) -> bool {
        self.columns.skips_bad_rows && error.affects_one_row()
    }

    /// The error for a `--positive` that no training row has, with labels that do occur.
    pub(crate) fn positive_never_matches(&self) -> Result<DataError, DataError> {
        let file = &self.files[0];
        let column = file.layout.label.unwrap_or(0);
        let mut rows = file.target_rows()?;
        let mut seen = Vec::new();
        for _ in 0..CHECKED_ROWS {
            let Some(record) = rows.next()? else { break };
            if column < record.width() {
                let label = to_string(record.cell(column, record.width()));
                if !seen.contains(&label) {
                    seen.push(label);
                }
            }
        }
        let problem =
            Problem::PositiveNeverMatches { positive: self.columns.positive.clone(), seen };
        Ok(problem.in_file(&file.path).at_column(column, &file.layout.header.names[column]))
    }
}
