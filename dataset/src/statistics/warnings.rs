//! Signs that a dataset will train badly: a wrong flag, a useless column, or a sorted file.

use std::collections::HashSet;

use crate::columns::{Field, FieldKind};
use crate::dataset::Dataset;
use crate::error::quote;

/// The most ids that are read to look for suspicious columns.
const SAMPLE_IDS: usize = 1 << 18;
/// Fewer rows differ by chance.
const MIN_SAMPLE_ROWS: usize = 50;
/// Training's and the test part's rates are far apart if their odds differ by this factor.
const DRIFT_FACTOR: f64 = 1.5;

impl Dataset {
    /// What is known before training: from the counting pass, and from the first rows.
    pub fn warnings(&self) -> Vec<String> {
        let Some(index) = self.index() else { return Vec::new() };
        let mut warnings = Vec::from_iter(index.skipped.report());
        warnings.extend(index.table.warnings.values().cloned());
        for (first_row, class) in index.totals.first_row.into_iter().zip(["negative", "positive"]) {
            if first_row.is_none_or(|row| row >= self.train_rows()) {
                warnings.push(format!(
                    "no training row is {class}, so there is nothing to learn; check --label and --positive, \
                     and shuffle a file that is sorted by its label"
                ));
            }
        }
        warnings.extend(self.suspicious_columns());
        warnings
    }

    fn suspicious_columns(&self) -> Vec<String> {
        let fields = self.fields();
        let singles = self.single_fields();
        let sample = self.train_rows().min((SAMPLE_IDS / fields.len()) as u64);
        let mut candidates: Vec<_> =
            (0..singles).map(|field| (field, HashSet::<u64>::new())).collect();
        let mut rows = 0;
        // A bad row is reported when training meets it.
        for batch in self.in_order(0..sample).map_while(Result::ok) {
            rows += batch.labels.len();
            candidates.retain_mut(|(field, seen)| {
                let ids = batch.ids.iter().skip(*field).step_by(singles);
                seen.extend(ids.take(batch.labels.len()));
                match &fields[*field] {
                    field if field.kind() == FieldKind::Id => seen.len() == rows,
                    field => seen.len() == 1 && seen.contains(&field.bucket_id(0.0)),
                }
            });
            if candidates.is_empty() {
                break;
            }
        }
        if rows < MIN_SAMPLE_ROWS {
            return Vec::new();
        }
        let describe = |field: &Field| {
            let name = quote(field.name());
            match field.kind() {
                FieldKind::Id => format!(
                    "column {name} is different in each of the first {rows} rows, so it takes memory and teaches \
                     nothing; --drop it, or name it in --numeric if it is a quantity"
                ),
                _ => format!(
                    "column {name} falls into one bucket in all of the first {rows} rows; all numbers between \
                     -1.7 and 1.7 share one, so multiply small ones by 1000"
                ),
            }
        };
        candidates.into_iter().map(|(field, _)| describe(&fields[field])).collect()
    }

    /// Compares the training rows with test rows whose negatives and positives have these weights.
    pub fn drift_warning(&self, test: [f64; 2]) -> Option<String> {
        let index = self.index()?;
        let held_out = |class: usize| if index.table.test_files == 0 { test[class] } else { 0.0 };
        let train = [0, 1].map(|class| (index.totals.weight[class] - held_out(class)).max(0.0));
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
