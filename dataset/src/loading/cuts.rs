//! Finds the quantiles of the quantities, in a sample of the training rows.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::batching::{BLOCK_ROWS, RowShape};
use crate::columns::{Columns, FieldKind, Quantity, cuts, fewest};
use crate::error::DataError;
use crate::scratch::ScratchTable;

const SAMPLE_ROWS: usize = 1 << 15;
const SAMPLE_VALUES: usize = 1 << 22;
/// For a feature that most rows lack, such as a word, its presence says more than its value.
const SPARSE_BUCKET_ROWS: u64 = 2000;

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

/// The `columns` of a new model, with their cuts.
pub(super) fn with_cuts(
    table: &ScratchTable,
    columns: &Columns,
    train_rows: u64,
) -> Result<Columns, DataError> {
    let mut columns = with_wider_cuts(table, columns, train_rows)?;
    let shape = RowShape::of(&columns);
    let Some(libsvm) = &mut columns.libsvm else { return Ok(columns) };
    let words = shape.words() + table.members_per_row as usize;
    let rows = spread(0..train_rows, SAMPLE_ROWS.min(2 * SAMPLE_VALUES / words));
    let mut values: BTreeMap<u64, Vec<f64>> = BTreeMap::new();
    table.for_each(shape, &rows, |row| {
        for &[index, bits] in row.singles().as_chunks().0.iter().chain(row.members.as_chunks().0) {
            values.entry(index).or_default().push(f64::from_bits(bits));
        }
    })?;
    let dense = fewest(rows.len());
    let sparse = dense.max((SPARSE_BUCKET_ROWS * rows.len() as u64 / train_rows) as usize);
    for (index, mut values) in values {
        let fewest = if 2 * values.len() >= rows.len() { dense } else { sparse };
        let cuts = cuts(&mut values, fewest, false);
        if !cuts.is_empty() {
            libsvm.cuts.insert(index, cuts);
        }
    }
    Ok(columns)
}

/// `columns`, with cuts for the values that lie outside those that a quantity has so far.
pub(super) fn with_wider_cuts(
    table: &ScratchTable,
    columns: &Columns,
    train_rows: u64,
) -> Result<Columns, DataError> {
    let shape = RowShape::of(columns);
    let mut columns = columns.clone();
    let fields = columns.fields.iter_mut().enumerate();
    let quantities = fields.filter(|(_, field)| field.kind() == FieldKind::Quantity);
    let mut samples: Vec<_> = quantities.map(|(place, field)| (place, field, Vec::new())).collect();
    if samples.is_empty() {
        return Ok(columns);
    }
    let rows = spread(0..train_rows, SAMPLE_ROWS.min(SAMPLE_VALUES / samples.len()));
    table.for_each(shape, &rows, |row| {
        for (place, _, values) in &mut samples {
            if let Some(value) = Quantity(row.singles()[*place]).value() {
                values.push(value);
            }
        }
    })?;
    let fewest = fewest(rows.len());
    for (_, field, mut values) in samples {
        let &[lowest, .., highest] = field.cuts() else {
            if field.cuts().is_empty() {
                field.add_cuts(&[], &cuts(&mut values, fewest, true));
            }
            continue;
        };
        // A few outliers share the bucket at their end.
        let fewest = fewest.max(values.len() / 64);
        let beyond = |is_beyond: &dyn Fn(&f64) -> bool| {
            let mut values: Vec<f64> = values.iter().copied().filter(is_beyond).collect();
            let found =
                if values.len() >= fewest { cuts(&mut values, fewest, true) } else { Vec::new() };
            found.into_iter().filter(|cut| is_beyond(cut) && *cut != highest).collect::<Vec<_>>()
        };
        field.add_cuts(&beyond(&|&value| value < lowest), &beyond(&|&value| value >= highest));
    }
    Ok(columns)
}
