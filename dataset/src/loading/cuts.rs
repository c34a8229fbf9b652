//! Finds the quantiles of a new model's quantities, in a sample of the training rows.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::batching::{BLOCK_ROWS, RowShape};
use crate::columns::{Columns, FieldKind, Quantity, cuts};
use crate::error::DataError;
use crate::scratch::ScratchTable;

const SAMPLE_ROWS: usize = 1 << 15;
const SAMPLE_VALUES: usize = 1 << 22;

/// All `rows`, or else about `most` of them, in blocks that are evenly spread.
pub(crate) fn spread(rows: Range<u64>, most: usize) -> Vec<u64> {
    let count = rows.end - rows.start;
    let blocks = (most as u64).div_ceil(BLOCK_ROWS);
    if count <= blocks * BLOCK_ROWS {
        return rows.collect();
    }
    let start = |block: u64| {
        rows.start + (u128::from(count) * u128::from(block) / u128::from(blocks)) as u64
    };
    (0..blocks).flat_map(|block| start(block)..start(block) + BLOCK_ROWS).collect()
}

/// `columns`, with their cuts.
pub(super) fn with_cuts(
    table: &ScratchTable,
    columns: &Columns,
    train_rows: u64,
) -> Result<Columns, DataError> {
    let shape = RowShape::of(columns);
    let mut columns = columns.clone();
    if let Some(libsvm) = &mut columns.libsvm {
        let rows = spread(0..train_rows, SAMPLE_ROWS.min(SAMPLE_VALUES / shape.words()));
        let most_members = 2 * SAMPLE_VALUES / rows.len().max(1);
        let mut values: BTreeMap<u64, Vec<f64>> = BTreeMap::new();
        table.for_each(shape, &rows, |row| {
            let members = &row.members[..row.members.len().min(most_members)];
            for &[index, bits] in row.singles().as_chunks().0.iter().chain(members.as_chunks().0) {
                values.entry(index).or_default().push(f64::from_bits(bits));
            }
        })?;
        let all =
            values.into_iter().map(|(index, mut values)| (index, cuts(&mut values, rows.len())));
        libsvm.cuts = all.filter(|(_, cuts)| !cuts.is_empty()).collect();
        return Ok(columns);
    }
    let fields = columns.fields.iter_mut().enumerate();
    let quantities = fields.filter(|(_, field)| field.kind() == FieldKind::Quantity);
    let mut samples: Vec<_> = quantities.map(|(place, field)| (place, field, Vec::new())).collect();
    if !samples.is_empty() {
        let rows = spread(0..train_rows, SAMPLE_ROWS.min(SAMPLE_VALUES / samples.len()));
        table.for_each(shape, &rows, |row| {
            for (place, _, values) in &mut samples {
                if let Some(value) = Quantity(row.singles()[*place]).value() {
                    values.push(value);
                }
            }
        })?;
        for (_, field, mut values) in samples {
            field.set_cuts(cuts(&mut values, rows.len()));
        }
    }
    Ok(columns)
}
