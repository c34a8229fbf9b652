//! How many of each column's values a model knows, and the refusal of rows that it would misread.

use std::ops::ControlFlow;

use super::warnings::way_to_fewer_ids;
use crate::batching::Batch;
use crate::columns::{Columns, Field, FieldKind, Rates, normalize};
use crate::dataset::Dataset;
use crate::error::{DataError, Problem, quote};
use crate::formats::to_string;
use crate::scan::Scan;

/// Input is judged by so many of its first rows, or by fewer if they are very wide.
const SAMPLE_ROWS: usize = 10_000;
const SAMPLE_IDS: usize = 1 << 21;
/// Fewer rows may well be all new, as when one new user is scored.
const MIN_REFUSED_ROWS: usize = 1000;
const MIN_WARNED_ROWS: usize = 100;
const NEARLY_ALWAYS: f64 = 0.9;
const MOSTLY: f64 = 0.5;

/// Counts, for each field, the rows whose value a model has no row for, and those that have none.
pub struct Coverage<'a> {
    columns: &'a Columns,
    rows: usize,
    /// Each member of a list counts as its share of the row.
    sums: Vec<Rates>,
    /// For each field, the first row with an unseen value.
    first_unseen: Vec<Option<usize>>,
}

impl<'a> Coverage<'a> {
    pub fn new(columns: &'a Columns) -> Self {
        let fields = columns.fields.len();
        Coverage {
            columns,
            rows: 0,
            sums: vec![Rates::default(); fields],
            first_unseen: vec![None; fields],
        }
    }

    /// How many rows are enough to judge by.
    pub fn sample_rows(&self) -> usize {
        (SAMPLE_IDS / self.columns.fields.len()).clamp(MIN_REFUSED_ROWS, SAMPLE_ROWS)
    }

    /// `has_row` has an entry for each of the batch's ids.
    pub fn add(&mut self, batch: &Batch, has_row: &[bool]) {
        let singles = self.columns.single_fields();
        let lists = self.columns.list_fields();
        let examples = batch.labels.len();
        for (place, field) in self.columns.fields.iter().enumerate() {
            let missing = field.missing_id();
            for example in 0..examples {
                let ids = match place.checked_sub(singles) {
                    None => example * singles + place..example * singles + place + 1,
                    Some(list) => {
                        let start = |bag: usize| examples * singles + batch.bag_offsets[bag];
                        start(example * lists + list)..start(example * lists + list + 1)
                    }
                };
                let share = 1.0 / ids.len() as f64;
                for at in ids {
                    if batch.ids[at] == missing {
                        self.sums[place].empty += share;
                    } else if !has_row[at] {
                        self.sums[place].unseen += share;
                        self.first_unseen[place].get_or_insert(self.rows + example);
                    }
                }
            }
        }
        self.rows += examples;
    }

    /// For each field, the rates times the rows.
    pub fn sums(&self) -> &[Rates] {
        &self.sums
    }

    /// Each field with its rates, to four decimals. There are none if no row was added.
    pub fn rates(&self) -> Vec<(&'a Field, Rates)> {
        let rate = |sum: f64| (1e4 * sum / self.rows as f64).round() / 1e4;
        let rates = self
            .sums
            .iter()
            .map(|sums| Rates { unseen: rate(sums.unseen), empty: rate(sums.empty) });
        self.columns.fields.iter().zip(rates).filter(|_| self.rows > 0).collect()
    }
}

impl Dataset {
    /// About the columns whose values in the test rows are mostly new, so that they teach little.
    pub fn unseen_warnings(&self, test: &Coverage) -> Vec<String> {
        let Some(loaded) = self.loaded().filter(|_| test.rows >= MIN_WARNED_ROWS) else {
            return Vec::new();
        };
        let never_repeating = self.never_repeating().0;
        let mut warnings = Vec::new();
        for (field, rates) in test.rates() {
            let limit = if field.kind() == FieldKind::Whole { MOSTLY } else { NEARLY_ALWAYS };
            let is_known_already = never_repeating.iter().any(|other| other.name() == field.name());
            if rates.unseen < limit || field.kind() == FieldKind::Date || is_known_already {
                continue;
            }
            let check =
                if loaded.has_test_files { "check that --test writes them alike, " } else { "" };
            warnings.push(format!(
                "training never saw {} of the values that column {} has in the test rows; {check}--drop it, or {}",
                percent(rates.unseen),
                quote(field.name()),
                way_to_fewer_ids(field)
            ));
        }
        warnings
    }
}

/// What the first rows of a scan look like to a model.
pub struct Judgement<'a> {
    pub rates: Vec<(&'a Field, Rates)>,
    pub warnings: Vec<String>,
}

impl Scan {
    /// Refuses rows in which a column that the model nearly always knew is mostly unknown.
    /// `has_rows` says which ids the model has.
    pub fn judge<E: From<DataError>>(
        &self,
        mut has_rows: impl FnMut(&[u64]) -> Result<Vec<bool>, E>,
    ) -> Result<Judgement<'_>, E> {
        let mut coverage = Coverage::new(&self.columns);
        self.read(&self.columns, |chunk| {
            coverage.add(&chunk.batch, &has_rows(&chunk.batch.ids)?);
            let is_enough = coverage.rows >= coverage.sample_rows();
            Ok::<_, E>(if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let allowed: Vec<String> =
            self.columns.flags.allow_unseen.iter().map(|it| normalize(it)).collect();
        let rates = coverage.rates();
        let mut lost = Vec::new();
        for (&(field, now), first_unseen) in rates.iter().zip(&coverage.first_unseen) {
            let Some(then) = field.held_out() else { continue };
            let known = |rates: Rates| 1.0 - rates.unseen - rates.empty;
            let is_exempt = field.kind().is_time() || allowed.contains(&normalize(field.name()));
            if is_exempt || known(then) < NEARLY_ALWAYS || known(now) >= 1.0 - MOSTLY {
                continue;
            }
            let here = match first_unseen.filter(|_| now.unseen >= now.empty) {
                Some(row) => format!("these have values like {}", quote(&self.cell(row, field)?)),
                None => "here it is empty".to_owned(),
            };
            let there = match field.example() {
                Some(example) => format!("training had values like {}, and ", quote(example)),
                None => String::new(),
            };
            lost.push(format!(
                "the model knew column {name} in {} of its test rows, but knows it in {} of the first {} \
                 here: {there}{here}; write them as in training, or pass \
                 --allow-unseen {name} if they are really new",
                percent(known(then)),
                percent(known(now)),
                coverage.rows,
                name = quote(field.name()),
            ));
        }
        if !lost.is_empty() && coverage.rows >= MIN_REFUSED_ROWS {
            return Err(DataError::from(Problem::MostlyUnknown(lost.join("\n"))).into());
        }
        Ok(Judgement { rates, warnings: lost })
    }

    /// The text of a field in good row number `row`.
    fn cell(&self, mut row: usize, field: &Field) -> Result<String, DataError> {
        let mut columns = self.columns.clone();
        columns.flags.keep = vec![("the model", field.name().to_owned())];
        let mut text = String::new();
        self.read(&columns, |chunk| {
            if let Some(found) = chunk.rows.iter().filter(|it| it.is_good).nth(row) {
                text = to_string(&found.kept[0]);
                return Ok::<_, DataError>(ControlFlow::Break(()));
            }
            row -= chunk.batch.labels.len();
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(text)
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share.max(0.0))
}
