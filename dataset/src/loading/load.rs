//! From the user's paths to a table in scratch, with a type for each column.

use std::collections::HashSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::pass::{self, Pass};
use super::pipes::copy_pipes;
use super::readers::{Peers, Readers};
use super::share::{Totals, Written};
use super::survey::Survey;
use super::{checksum, cuts};
use crate::batching::RowShape;
use crate::columns::{Columns, Field, Purpose};
use crate::error::{DataError, Problem};
use crate::files::{CHECKED_ROWS, DataFile, Input, RowBuffer, SkippedRows, expand, resolve};
use crate::formats::to_string;
use crate::scratch::{Extent, RowFiles, ScratchFile, ScratchTable};
use crate::source::Files;

#[derive(Debug)]
pub(crate) struct Loaded {
    /// The training rows, the test rows, and those of `--valid`.
    pub(crate) table: ScratchTable,
    pub(crate) columns: Columns,
    /// Of the files of `DATA`, without those of `--test`.
    pub(crate) totals: Totals,
    pub(crate) valid: Totals,
    /// Of the negative and the positive rows of `DATA` that are test rows.
    pub(crate) held_out_weight: [f64; 2],
    pub(crate) train_rows: u64,
    pub(crate) test_rows: u64,
    pub(crate) has_test_files: bool,
    pub(crate) skipped: SkippedRows,
    pub(crate) warnings: Vec<String>,
    pub(crate) checksum_of_version_1: Option<u64>,
}

/// All workers call it together, and get the same rows or the same error.
pub(crate) fn load(peers: &dyn Peers, source: &Files) -> Result<Loaded, DataError> {
    let given = &source.columns;
    let create = || ScratchFile::create(given.flags.scratch.as_deref());
    let own = RowFiles { records: create()?, members: create()? };
    let (readers, files) = Readers::join(peers, &own)?;
    let Listing { mut data, mut test, mut valid, mut warnings } =
        readers.on_rank(0, || list(source))?;
    let inputs = data.iter_mut().chain(&mut test).chain(&mut valid);
    let _copies = copy_pipes(inputs, &readers, &given.flags)?;
    // Flags are not sent, since every worker has them.
    let received = |columns| Columns { flags: given.flags.clone(), ..columns };
    let read = |written, inputs: &[Input], columns: &Columns, purpose, survey| {
        pass::read(&readers, &own, written, inputs, columns, purpose, survey)
    };

    let (guess, survey) =
        readers.on_rank(0, || first_look(&readers, &data, [&test, &valid], given))?;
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
    let Pass { totals, mut extents, mut skipped, mut written, .. } = pass;
    if totals.rows == 0 {
        return Err(Problem::NoRows.in_file(data[0].path()));
    }
    let mut end = totals.rows;
    let mut append = |inputs: &[Input]| {
        let Some(first) = inputs.first() else { return Ok(Totals::default()) };
        let pass = read(written, inputs, &columns, Purpose::Evaluate, None)?;
        if pass.totals.rows == 0 {
            return Err(Problem::NoRows.in_file(first.path()));
        }
        let shift = |it: Extent| Extent { rows: end + it.rows.start..end + it.rows.end, ..it };
        extents.extend(pass.extents.into_iter().map(shift));
        skipped.append(pass.skipped);
        written = pass.written;
        end += pass.totals.rows;
        Ok::<_, DataError>(pass.totals)
    };
    let given_test_rows = append(&test)?.rows;
    let valid = append(&valid)?;
    let table = ScratchTable { files, extents, members_per_row: totals.members / totals.rows };

    let mut held_out = if test.is_empty() { source.held_out_rows(totals.rows) } else { 0 };
    let mut held_out_weight =
        readers.on_rank(0, || weigh(&table, &columns, totals.rows - held_out..totals.rows))?;
    let may_choose = source.holdout.is_none() && !given.flags.resumes_version_1;
    if may_choose && let Some(class) = mostly_held_out(held_out_weight, &totals) {
        warnings.push(format!(
            "the last {held_out} rows have most of the {class}, as in a file that is sorted by its \
             label, so no rows are held out and there are no test scores; shuffle it or pass --test"
        ));
        (held_out, held_out_weight) = (0, [0.0; 2]);
    }
    let train_rows = totals.rows - held_out;
    let test_rows = held_out + given_test_rows;
    if !columns.positive.is_empty() && totals.first_row[1].is_none_or(|row| row >= train_rows) {
        return Err(positive_never_matches(&data[0], &columns)?);
    }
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
        valid,
        held_out_weight,
        train_rows,
        test_rows,
        has_test_files: !test.is_empty(),
        skipped,
        warnings,
        checksum_of_version_1,
    })
}

/// A label that the other rows have too little of to learn it.
fn mostly_held_out(held_out: [f64; 2], all: &Totals) -> Option<&'static str> {
    // The last rows may have most of a very rare label by chance.
    let ten_rows = 10.0 * (all.weight[0] + all.weight[1]) / all.rows as f64;
    let is_most = |&class: &usize| held_out[class] > ten_rows.max(0.501 * all.weight[class]);
    (0..2).find(is_most).map(|class| ["negatives", "positives"][class])
}

/// The weight of the negative `rows`, and of the positive.
fn weigh(table: &ScratchTable, columns: &Columns, rows: Range<u64>) -> Result<[f64; 2], DataError> {
    const AT_ONCE: u64 = 1 << 16;
    let mut weight = [0.0; 2];
    for start in rows.clone().step_by(AT_ONCE as usize) {
        let rows = Vec::from_iter(start..rows.end.min(start + AT_ONCE));
        table.for_each(RowShape::of(columns), &rows, |row| {
            weight[usize::from(row.is_positive())] += f64::from(row.weight())
        })?;
    }
    Ok(weight)
}

#[derive(Serialize, Deserialize)]
struct Listing {
    data: Vec<Input>,
    test: Vec<Input>,
    valid: Vec<Input>,
    warnings: Vec<String>,
}

/// A file that is to be scored is not trained on, unless no other is left.
fn list(source: &Files) -> Result<Listing, DataError> {
    let mut data = expand(&source.train)?;
    let test = expand(&source.test)?;
    let valid = expand(&source.valid)?;
    let all = data.iter().chain(&test).chain(&valid);
    if let Some(again) = all.filter(|input| input.is_stdin()).nth(1) {
        return Err(Problem::PipeTwice.in_file(again.path()));
    }
    let mut warnings = Vec::new();
    let mut warn =
        |both: &Input, roles: &str| warnings.push(format!("{:?} is {roles}", both.path()));
    if let Some(both) = valid.iter().find(|input| is_among(&test)(input)) {
        warn(both, "validated on and tested on, so the scores will be too good");
    }
    for (scored, roles) in [
        (&test, "trained on and tested on, so the scores will be too good"),
        (&valid, "trained on and validated on, so nothing keeps the model from overfitting"),
    ] {
        let is_scored = is_among(scored);
        let Some(both) = data.iter().find(|input| is_scored(input)) else { continue };
        if source.columns.flags.resumes_version_1 || data.iter().all(&is_scored) {
            warn(both, roles);
        } else {
            data.retain(|input| !is_scored(input));
        }
    }
    Ok(Listing { data, test, valid, warnings })
}

fn is_among(inputs: &[Input]) -> impl Fn(&Input) -> bool + use<> {
    let known: HashSet<_> = inputs.iter().filter_map(Input::identity).collect();
    move |input| !known.is_empty() && input.identity().is_some_and(|it| known.contains(&it))
}

/// The columns, with the types that the first rows suggest, and the survey that will confirm them.
fn first_look(
    readers: &Readers,
    data: &[Input],
    scored: [&[Input]; 2],
    given: &Columns,
) -> Result<(Columns, Option<Survey>), DataError> {
    let mut columns = resolve(data, &scored.concat(), given)?;
    let mut survey = None;
    if given.fields.is_empty() && !given.is_version_1() {
        columns = survey.insert(Survey::of_first_rows(readers, data, &columns)?).decide(&columns);
    }
    columns.fields.sort_by_key(|field| field.kind().is_list());
    let (file, rows) = DataFile::open(&data[0], &columns, Purpose::Train)?;
    file.check_first_rows(rows)?;
    for first in scored.iter().filter_map(|inputs| inputs.first()) {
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
