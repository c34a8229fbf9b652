//! From the user's paths to a table in scratch, with a type for each column.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::pass::{self, Pass};
use super::pipes::copy_pipes;
use super::readers::{Peers, Readers};
use super::share::{Totals, Written};
use super::survey::Survey;
use super::{checksum, cuts};
use crate::columns::{Columns, Field, Purpose};
use crate::error::{DataError, Problem};
use crate::files::{CHECKED_ROWS, DataFile, Input, RowBuffer, SkippedRows, expand, resolve};
use crate::formats::to_string;
use crate::scratch::{Extent, RowFiles, ScratchFile, ScratchTable};

#[derive(Debug)]
pub(crate) struct Loaded {
    /// The training rows, and then the test rows.
    pub(crate) table: ScratchTable,
    pub(crate) columns: Columns,
    /// Of the files of `DATA`, without those of `--test`.
    pub(crate) totals: Totals,
    pub(crate) train_rows: u64,
    pub(crate) test_rows: u64,
    pub(crate) has_test_files: bool,
    pub(crate) skipped: SkippedRows,
    pub(crate) warnings: Vec<String>,
    pub(crate) checksum_of_version_1: Option<u64>,
}

/// All workers call it together, and get the same rows or the same error.
pub(crate) fn load(
    peers: &dyn Peers,
    train: &[PathBuf],
    test: &[PathBuf],
    given: &Columns,
) -> Result<Loaded, DataError> {
    let create = || ScratchFile::create(given.flags.scratch.as_deref());
    let own = RowFiles { records: create()?, members: create()? };
    let (readers, files) = Readers::join(peers, &own)?;
    let Listing { mut data, mut test, mut warnings } =
        readers.on_rank(0, || list(train, test, given))?;
    let _copies = copy_pipes(data.iter_mut().chain(&mut test), &readers, &given.flags)?;
    // Flags are not sent, since every worker has them.
    let received = |columns| Columns { flags: given.flags.clone(), ..columns };
    let read = |written, inputs: &[Input], columns: &Columns, purpose, survey| {
        pass::read(&readers, &own, written, inputs, columns, purpose, survey)
    };

    let (guess, survey) = readers.on_rank(0, || first_look(&readers, &data, &test, given))?;
    let mut columns = received(guess);
    let mut pass = read(Written::default(), &data, &columns, Purpose::Train, survey.as_ref())?;
    if let Some(survey) = &pass.survey {
        let (decided, more) =
            readers.on_rank(0, || Ok((survey.decide(&columns), survey.warnings())))?;
        warnings.extend(more);
        let guess = std::mem::replace(&mut columns, received(decided));
        let fits = |(a, b): (&Field, &Field)| {
            (a.name(), a.kind(), a.words()) == (b.name(), b.kind(), b.words())
        };
        if pass.has_misfit || !guess.fields.iter().zip(&columns.fields).all(fits) {
            pass = read(Written::default(), &data, &columns, Purpose::Train, None)?;
        }
    }
    let Pass { totals, mut extents, mut skipped, written, .. } = pass;
    if totals.rows == 0 {
        return Err(Problem::NoRows.in_file(data[0].path()));
    }
    let mut test_rows = totals.rows / 10;
    let mut train_rows = totals.rows - test_rows;
    if !test.is_empty() {
        let pass = read(written, &test, &columns, Purpose::Evaluate, None)?;
        if pass.totals.rows == 0 {
            return Err(Problem::NoRows.in_file(test[0].path()));
        }
        train_rows = totals.rows;
        test_rows = pass.totals.rows;
        let shift = |it: Extent| Extent {
            rows: train_rows + it.rows.start..train_rows + it.rows.end,
            ..it
        };
        extents.extend(pass.extents.into_iter().map(shift));
        skipped.append(pass.skipped);
    }
    if !columns.positive.is_empty() && totals.first_row[1].is_none_or(|row| row >= train_rows) {
        return Err(positive_never_matches(&data[0], &columns)?);
    }

    let table = ScratchTable { files, extents, members_per_row: totals.members / totals.rows };
    if survey.is_some() {
        columns = received(readers.on_rank(0, || cuts::with_cuts(&table, &columns, train_rows))?);
    } else {
        let widen = || cuts::with_wider_cuts(&table, &columns, train_rows);
        columns = received(readers.on_rank(0, widen)?);
    }
    let mut checksum_of_version_1 = None;
    if given.flags.resumes_version_1 {
        checksum_of_version_1 =
            Some(readers.on_rank(0, || checksum::of_version_1(&readers, &data, &columns))?);
    }
    Ok(Loaded {
        table,
        columns,
        totals,
        train_rows,
        test_rows,
        has_test_files: !test.is_empty(),
        skipped,
        warnings,
        checksum_of_version_1,
    })
}

#[derive(Serialize, Deserialize)]
struct Listing {
    data: Vec<Input>,
    test: Vec<Input>,
    warnings: Vec<String>,
}

/// A file that is among both is only tested on.
fn list(train: &[PathBuf], test: &[PathBuf], given: &Columns) -> Result<Listing, DataError> {
    let mut data = expand(train)?;
    let test = expand(test)?;
    if let Some(again) = data.iter().chain(&test).filter(|input| input.is_stdin()).nth(1) {
        return Err(Problem::PipeTwice.in_file(again.path()));
    }
    let tested: HashSet<_> = test.iter().filter_map(Input::identity).collect();
    let is_tested = |input: &Input| {
        !tested.is_empty() && input.identity().is_some_and(|it| tested.contains(&it))
    };
    let mut warnings = Vec::new();
    if let Some(both) = data.iter().find(|input| is_tested(input)) {
        if given.flags.resumes_version_1 || data.iter().all(is_tested) {
            warnings.push(format!(
                "{:?} is trained on and tested on, so the scores will be too good",
                both.path()
            ));
        } else {
            data.retain(|input| !is_tested(input));
        }
    }
    Ok(Listing { data, test, warnings })
}

/// The columns, with the types that the first rows suggest, and the survey that will confirm them.
fn first_look(
    readers: &Readers,
    data: &[Input],
    test: &[Input],
    given: &Columns,
) -> Result<(Columns, Option<Survey>), DataError> {
    let mut columns = resolve(data, test, given)?;
    let mut survey = None;
    if given.fields.is_empty() && !given.is_version_1() {
        columns = survey.insert(Survey::of_first_rows(readers, data, &columns)?).decide(&columns);
    }
    columns.fields.sort_by_key(|field| field.kind().is_list());
    let (file, rows) = DataFile::open(&data[0], &columns, Purpose::Train)?;
    file.check_first_rows(rows)?;
    if let Some(first) = test.first() {
        DataFile::open(first, &columns, Purpose::Evaluate)?;
    }
    Ok((columns, survey))
}

/// The error for a `--positive` that no training row has, with labels that do occur.
fn positive_never_matches(input: &Input, columns: &Columns) -> Result<DataError, DataError> {
    let (file, mut rows) = DataFile::open(input, columns, Purpose::Train)?;
    let column = file.layout.label.unwrap_or(0);
    let mut buffer = RowBuffer::default();
    let mut seen = Vec::new();
    for _ in 0..CHECKED_ROWS {
        let Ok(Some(record)) = rows.next() else { break };
        let cells = file.cells(&record, &mut buffer);
        if column < cells.len() && !seen.contains(&to_string(cells.get(column))) {
            seen.push(to_string(cells.get(column)));
        }
    }
    let problem = Problem::PositiveNeverMatches { positive: columns.positive.clone(), seen };
    Ok(problem.in_file(input.path()).at_column(column, &file.layout.header.names[column]))
}
