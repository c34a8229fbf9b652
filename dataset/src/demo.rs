//! A generated click log whose true click probabilities are known.
//!
//! Each id has a small weight and a hidden vector. Most of the signal is in the dot products between
//! the vectors of a row. A field's vectors come in opposite pairs and are drawn equally
//! often, so no single id says anything about those products: a linear model cannot learn them.

use std::f64::consts::TAU;
use std::ops::Range;

use crate::batching::{BatchBuilder, Random, RowSource};
use crate::columns::{Columns, Field, FieldKind};
use crate::error::DataError;

pub(crate) const TRAIN_ROWS: u64 = 180_000;
pub(crate) const TEST_ROWS: u64 = 20_000;

/// Names and numbers of ids. The numbers are even, for the opposite pairs.
const FIELDS: [(&str, usize); 6] =
    [("user", 200), ("ad", 100), ("site", 50), ("region", 30), ("hour", 24), ("device", 8)];
const BIAS: f64 = -1.0;
const MAX_WEIGHT: f64 = 0.4;
const PAIR_STRENGTH: f64 = 0.7;

/// Keys that keep the generator's streams apart.
const ID_STREAM: u64 = 1;
const ROW_STREAM: u64 = 2;

#[derive(Debug)]
struct Feature {
    id: u64,
    weight: f64,
    vector: [f64; 2],
}

#[derive(Debug)]
pub(crate) struct Demo {
    pub(crate) columns: Columns,
    /// By field, then by id.
    features: Vec<Vec<Feature>>,
}

struct Row {
    ids: [u64; FIELDS.len()],
    logit: f64,
    clicked: bool,
}

impl Demo {
    pub(crate) fn new() -> Demo {
        let fields = FIELDS.map(|(name, _)| Field::new(name, FieldKind::Text));
        let feature = |field: usize, value: usize| {
            let mut random = Random::new([ID_STREAM, field as u64, (value / 2) as u64]);
            let (sin, cos) = (TAU * random.unit()).sin_cos();
            let weights = [random.unit(), random.unit()].map(|u| MAX_WEIGHT * (2.0 * u - 1.0));
            Feature {
                id: fields[field].id(value.to_string().as_bytes()),
                weight: weights[value % 2],
                vector: if value.is_multiple_of(2) { [cos, sin] } else { [-cos, -sin] },
            }
        };
        let features = (0..FIELDS.len())
            .map(|field| (0..FIELDS[field].1).map(|value| feature(field, value)).collect())
            .collect();
        let label = Some("click".to_owned());
        let columns = Columns { label, fields: fields.into(), ..Columns::default() };
        Demo { columns, features }
    }

    pub(crate) fn logits_and_labels(&self, rows: Range<u64>) -> (Vec<f32>, Vec<f32>) {
        rows.map(|row| self.row(row)).map(|row| (row.logit as f32, f32::from(row.clicked))).unzip()
    }

    /// The number of negative `rows` and of positive ones, judged by the first of them.
    pub(crate) fn weight(&self, rows: Range<u64>) -> [f64; 2] {
        let first = rows.start..rows.start + TEST_ROWS;
        let rate = first.filter(|&row| self.row(row).clicked).count() as f64 / TEST_ROWS as f64;
        [1.0 - rate, rate].map(|share| share * (rows.end - rows.start) as f64)
    }

    fn row(&self, row: u64) -> Row {
        let mut random = Random::new([ROW_STREAM, row, 0]);
        let drawn: [&Feature; FIELDS.len()] =
            std::array::from_fn(|field| &self.features[field][random.below(FIELDS[field].1)]);
        let dot = |a: [f64; 2], b: [f64; 2]| a[0] * b[0] + a[1] * b[1];
        let pairs = (0..drawn.len()).flat_map(|a| (0..a).map(move |b| (a, b)));
        let pairwise: f64 = pairs.map(|(a, b)| dot(drawn[a].vector, drawn[b].vector)).sum();
        let linear: f64 = drawn.iter().map(|feature| feature.weight).sum();
        let logit = BIAS + linear + PAIR_STRENGTH * pairwise;
        let clicked = random.unit() < 1.0 / (1.0 + (-logit).exp());
        Row { ids: drawn.map(|feature| feature.id), logit, clicked }
    }
}

impl RowSource for &Demo {
    fn read(&mut self, rows: &[u64], examples: &mut BatchBuilder) -> Result<(), DataError> {
        for &row in rows {
            let row = self.row(row);
            examples.push_singles(&row.ids);
            examples.finish_row(row.clicked, 1.0);
        }
        Ok(())
    }
}
