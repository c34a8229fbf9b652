//! Signs that a dataset will train badly: a wrong flag, a useless column, or a sorted file.

use std::collections::HashSet;

use crate::columns::{Field, FieldKind};
use crate::dataset::Dataset;
use crate::error::quote;
use crate::loading::Totals;

/// The most ids that are read to look for suspicious columns.
const SAMPLE_IDS: usize = 1 << 18;
/// Fewer rows differ by chance.
const MIN_SAMPLE_ROWS: usize = 50;
/// Training's and the test part's rates are far apart if their odds differ by this factor.
const DRIFT_FACTOR: f64 = 1.5;

pub(super) fn way_to_fewer_ids(field: &Field) -> &'static str {
    match field.kind() {
        FieldKind::Whole | FieldKind::Id => "name it in --numeric if it is a quantity",
        FieldKind::Timestamp => "replace it by its hour or its weekday",
        FieldKind::Quantity => "replace it by something that does not drift",
        _ => "replace it by something coarser",
    }
}

impl Dataset {
    /// What is known before training: from parsing the rows, and from the first rows.
    pub fn warnings(&self) -> Vec<String> {
        let Some(loaded) = self.loaded() else { return Vec::new() };
        let mut warnings = Vec::from_iter(loaded.skipped.report());
        warnings.extend(loaded.warnings.iter().cloned());
        for (first_row, class) in loaded.totals.first_row.into_iter().zip(["negative", "positive"])
        {
            if first_row.is_none_or(|row| row >= self.train_rows()) {
                warnings.push(format!(
                    "no training row is {class}, so there is nothing to learn; check --label and --positive, \
                     and pass --test with a file that is sorted by its label"
                ));
            }
        }
        let Totals { rows, weight, .. } = loaded.valid;
        let flaw = match weight {
            _ if rows == 0 => None,
            [0.0, 0.0] => Some("no weight".to_owned()),
            [0.0, _] | [_, 0.0] => Some("only one label".to_owned()),
            _ => (rows < MIN_SAMPLE_ROWS as u64).then(|| format!("only {rows} rows")),
        };
        warnings.extend(flaw.map(|flaw| {
            format!("--valid has {flaw}, so it cannot tell which weights are best; give it more rows, or leave it out")
        }));
        let (fields, rows) = self.never_repeating();
        for field in fields {
            warnings.push(format!(
                "column {} is different in each of {rows} sampled rows, so it takes memory and teaches \
                 nothing; --drop it, or {}",
                quote(field.name()),
                way_to_fewer_ids(field)
            ));
        }
        warnings
    }

    /// The fields that have no value twice in a sample, and its number of rows.
    pub(super) fn never_repeating(&self) -> (Vec<&Field>, usize) {
        let fields = self.fields();
        let singles = self.columns().single_fields();
        // A scratch file that cannot be read is reported when training meets it.
        let Ok(sample) = self.train_sample(SAMPLE_IDS / fields.len()) else {
            return (Vec::new(), 0);
        };
        let rows = sample.labels.len();
        let never_repeats = |&(place, field): &(usize, &Field)| {
            let mut seen = HashSet::new();
            let mut ids = sample.ids.iter().skip(place).step_by(singles).take(rows);
            rows >= MIN_SAMPLE_ROWS && !field.kind().is_bucketed() && ids.all(|id| seen.insert(id))
        };
        let found = fields[..singles].iter().enumerate().filter(never_repeats);
        (found.map(|(_, field)| field).collect(), rows)
    }

    /// Compares the training rows with test rows whose negatives and positives have these weights.
    pub fn drift_warning(&self, test: [f64; 2]) -> Option<String> {
        self.loaded()?;
        let train = self.train_weight();
        let expected = train[1] / (train[0] + train[1]);
        let found = test[1] / (test[0] + test[1]);
        let factor = (test[1] * train[0]) / (test[0] * train[1]);
        let standard_error = (expected * (1.0 - expected) / self.test_rows() as f64).sqrt();
        let is_far = !(1.0 / DRIFT_FACTOR..DRIFT_FACTOR).contains(&factor)
            && (found - expected).abs() > 4.0 * standard_error;
        is_far.then(|| {
            format!(
                "{:.2}% of the test rows are positive, but {:.2}% of the training rows, so expect poor scores; \
                 if the data is sorted or drifts, shuffle it or pass --test",
                100.0 * found,
                100.0 * expected
            )
        })
    }
}
