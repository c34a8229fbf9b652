//! Several files as one table, whose columns and first rows have been checked.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::batches::Examples;
use super::doubts::{WholeFloats, doubts};
use super::error::{DataError, Problem};
use super::file::DataFile;
use super::flags::resolve;
use super::formats::to_string;
use super::header::Header;
use super::layout::Layout;
use super::paths::{Stamp, expand};
use super::{Columns, Purpose};

/// How many rows of each file are encoded on opening, so that a wrong flag fails at once.
const TRIAL_ROWS: usize = 100;

#[derive(Debug)]
pub(super) struct Files {
    /// With the label and the fields filled in.
    pub(super) columns: Columns,
    /// The last `test_files` of these are those of `--test`.
    pub(super) files: Vec<DataFile>,
    pub(super) test_files: usize,
    /// What may be misread, each thing once for all files.
    pub(super) warnings: BTreeMap<String, String>,
}

impl Files {
    /// Reads only the start of each file.
    pub(super) fn open(
        data: &[PathBuf],
        purpose: Purpose,
        test: Option<&PathBuf>,
        given: &Columns,
    ) -> Result<Files, DataError> {
        let (data, test) = (expand(data)?, expand(test.cloned().as_slice())?);
        let first = data.first().ok_or(Problem::NoFiles)?;
        let paths = || {
            data.iter()
                .map(|path| (path, purpose))
                .chain(test.iter().map(|path| (path, Purpose::Evaluate)))
        };
        let stamps: Vec<Stamp> =
            paths().map(|(path, _)| Stamp::of(path)).collect::<Result<_, _>>()?;
        let mut headers = Vec::new();
        for (path, purpose) in paths() {
            headers.push(Header::read(path, given, purpose, headers.first())?);
        }
        let mut table = Files {
            columns: resolve(first, &headers, given)?,
            files: Vec::new(),
            test_files: test.len(),
            warnings: BTreeMap::new(),
        };
        let mut has_rows = Vec::new();
        for (((path, purpose), stamp), header) in paths().zip(stamps).zip(headers) {
            let layout = Layout::new(path, header, &table.columns, purpose)?;
            let file = DataFile::new(path.clone(), stamp, layout, &table.columns);
            let mut floats = WholeFloats::new(&file);
            has_rows.push(table.try_first_rows(&file, &mut floats)?);
            for (thing, warning) in doubts(&file, &table.columns, floats) {
                table.warnings.entry(thing).or_insert(warning);
            }
            table.files.push(file);
        }
        // A job that writes many parts leaves some with no rows.
        let check = |paths: &[PathBuf], has_rows: &[bool]| match paths.first().map(Path::new) {
            Some(path) if !has_rows.contains(&true) => Err(Problem::NoRows.in_file(path)),
            _ => Ok(()),
        };
        check(&data, &has_rows[..data.len()])
            .and(check(&test, &has_rows[data.len()..]))
            .map(|()| table)
    }

    /// Returns whether there are any. If all are bad, a flag is more likely wrong than they are.
    fn try_first_rows(&self, file: &DataFile, floats: &mut WholeFloats) -> Result<bool, DataError> {
        let (mut rows, mut scratch, mut examples) =
            (file.rows()?, Vec::new(), Examples::new(&self.columns.fields));
        let (mut first_bad, mut has_good_row) = (None, false);
        for _ in 0..TRIAL_ROWS {
            let Some(record) = rows.next().transpose() else { break };
            let outcome = record.and_then(|record| {
                let cells = record.split(&mut scratch);
                floats.see(cells);
                examples.reset(1);
                file.encode(&self.columns, &record, cells, &mut examples)
            });
            has_good_row |= outcome.is_ok();
            match outcome {
                Err(error) if self.may_skip(&error) => drop(first_bad.get_or_insert(error)),
                outcome => outcome?,
            }
        }
        let all_bad = first_bad.filter(|_| !has_good_row);
        all_bad.map_or(Ok(has_good_row), |first| Err(first.into_all_bad()))
    }

    pub(super) fn may_skip(&self, error: &DataError) -> bool {
        self.columns.skips_bad_rows && error.is_of_one_row()
    }

    /// The error for a `--positive` that no training row has, with labels that do occur.
    pub(super) fn positive_never_matches(&self) -> Result<DataError, DataError> {
        let (file, mut seen) = (&self.files[0], Vec::new());
        let (mut rows, column) = (file.outcome_rows()?, file.layout.label.unwrap_or(0));
        for _ in 0..TRIAL_ROWS {
            let Some(record) = rows.next()? else { break };
            let label =
                (column < record.width()).then(|| to_string(record.cell(column, record.width())));
            seen.extend(label.filter(|label| !seen.contains(label)));
        }
        let problem =
            Problem::PositiveNeverMatches { positive: self.columns.positive.clone(), seen };
        Ok(problem.in_file(&file.path).at_column(column, &file.layout.header.names[column]))
    }
}
