//! What follows a hidden layer's sum: normalization, ReLU and dropout.
//!
//! With a norm, the layer's variable ends in a gain and a shift for each unit. Batch normalization
//! takes its moments over the global batch, so the workers add up their sums in both directions.

use rayon::prelude::*;
use rowferry_kernels::nn::{self, NORM_EPS};
use rowferry_kernels::{mix64, scale};

use super::architecture::Norm;
use super::interface::Training;
use super::matrix::{self, Matrix, TILE};

/// Each unit's mean, and then each one's variance.
pub type Moments = Vec<f64>;

#[derive(Default)]
pub struct Activation {
    norm: Norm,
    dropout: f32,
    /// Sets the layers' dropout apart.
    layer: u64,
    width: usize,
    normalized: Matrix,
    /// The inverse standard deviations: of each unit, or under layer normalization of each example.
    factors: Vec<f32>,
    /// Those of the last global batch, with its number of examples and its weight.
    pub moments: Moments,
    pub examples: f64,
    weight: f64,
}

/// Each unit's mean and inverse standard deviation.
pub fn means_and_factors(moments: &[f64]) -> (Vec<f32>, Vec<f32>) {
    let (means, variances) = moments.split_at(moments.len() / 2);
    let factor = |variance: &f64| (1.0 / (variance + NORM_EPS).sqrt()) as f32;
    (means.iter().map(|&mean| mean as f32).collect(), variances.iter().map(factor).collect())
}

impl Activation {
    pub fn new(norm: Norm, dropout: f32, layer: usize, width: usize) -> Activation {
        Activation { norm, dropout, layer: layer as u64, width, ..Activation::default() }
    }

    /// Turns `sums` into the layer's outputs. Without a norm they have been through the ReLU already.
    /// `running` has the moments for examples that are only scored.
    pub fn forward(
        &mut self,
        sums: &mut Matrix,
        affine: &[f32],
        running: &[f64],
        training: Option<&Training<'_>>,
    ) {
        let (examples, width) = sums.view().dim();
        let (gains, shifts) = affine.split_at(affine.len() / 2);
        let (rate, layer) = (self.dropout, self.layer);
        let drop_out = |tile: usize, values: &mut [f32]| {
            let Some(training) = training.filter(|_| rate > 0.0) else { return };
            let seed = mix64(training.seed ^ layer << 32);
            let places = (training.first_place + (tile * TILE) as u64..).take(values.len() / width);
            let keys: Vec<u32> =
                places.map(|place| mix64(seed.wrapping_add(place)) as u32).collect();
            nn::dropout(rate, &keys, width, values);
        };
        let finish = |tile: usize, normalized: &[f32], values: &mut [f32]| {
            nn::scale_and_relu(normalized, gains, shifts, values);
            drop_out(tile, values);
        };
        if self.norm == Norm::None {
            if training.is_some() && rate > 0.0 {
                let tiles = sums.values_mut().par_chunks_mut(TILE * width).enumerate();
                tiles.for_each(|(tile, values)| drop_out(tile, values));
            }
            return;
        }
        let mut means = Vec::new();
        if self.norm == Norm::Batch {
            if let Some(training) = training {
                self.measure(sums, training);
            }
            let moments = if training.is_some() { &self.moments } else { running };
            (means, self.factors) = means_and_factors(moments);
        }
        self.normalized.reshape(examples, width);
        let normalized = self.normalized.values_mut().par_chunks_mut(TILE * width);
        let tiles = sums.values_mut().par_chunks_mut(TILE * width).zip(normalized).enumerate();
        if self.norm == Norm::Batch {
            tiles.for_each(|(tile, (values, normalized))| {
                nn::normalize_columns(values, &means, &self.factors, normalized);
                finish(tile, normalized, values);
            });
        } else {
            self.factors.resize(examples, 0.0);
            let tiles = tiles.zip(self.factors.par_chunks_mut(TILE));
            tiles.for_each(|((tile, (values, normalized)), factors)| {
                nn::normalize_rows(values, width, factors, normalized);
                finish(tile, normalized, values);
            });
        }
    }

    /// Finds the weighted moments of the global batch.
    fn measure(&mut self, sums: &Matrix, training: &Training<'_>) {
        let width = self.width;
        let tiles = sums.values().par_chunks(TILE * width).zip(training.weights.par_chunks(TILE));
        let of_tile = |(values, weights)| {
            let mut moments = vec![0.0; 2 * width];
            let (sums, squares) = moments.split_at_mut(width);
            nn::add_column_moments(values, weights, sums, squares);
            moments
        };
        let mut totals = add_in_order(tiles.map(of_tile).collect(), 2 * width);
        let counted = training.weights.iter().filter(|&&weight| weight > 0.0).count();
        totals.extend([counted as f64, own_weight(training)]);
        (training.allreduce)(&mut totals);
        self.examples = totals[2 * width];
        self.weight = totals[2 * width + 1].max(f64::MIN_POSITIVE);
        totals.truncate(2 * width);
        let (means, variances) = totals.split_at_mut(width);
        for (mean, variance) in means.iter_mut().zip(variances) {
            *mean /= self.weight;
            *variance = (*variance / self.weight - *mean * *mean).max(0.0);
        }
        self.moments = totals;
    }

    /// Takes `deltas`, which are zero where the output was, back to the layer's sums. It overwrites
    /// the `gradient` of the gains and shifts.
    pub fn backward(
        &self,
        deltas: &mut Matrix,
        affine: &[f32],
        gradient: &mut [f32],
        training: &Training<'_>,
    ) {
        let width = self.width;
        let undo_dropout = |deltas: &mut [f32]| {
            if self.dropout > 0.0 {
                scale(deltas, 1.0 / (1.0 - self.dropout));
            }
        };
        if self.norm == Norm::None {
            return undo_dropout(deltas.values_mut());
        }
        let gains = &affine[..width];
        let normalized = || self.normalized.values().par_chunks(TILE * width);
        let tiles = deltas.values_mut().par_chunks_mut(TILE * width).zip(normalized());
        let examples = Vec::from_iter(matrix::ranges(training.weights.len(), TILE));
        let of_tile = |((deltas, normalized), examples): ((&mut [f32], _), &std::ops::Range<_>)| {
            undo_dropout(deltas);
            let mut sums = vec![0.0; 2 * width];
            let (of_gains, of_shifts) = sums.split_at_mut(width);
            nn::add_scale_gradients(normalized, deltas, of_gains, of_shifts);
            if self.norm == Norm::Layer {
                let factors = &self.factors[examples.clone()];
                nn::normalize_rows_backward(normalized, factors, gains, deltas);
            }
            sums
        };
        let mut totals = add_in_order(tiles.zip(&examples).map(of_tile).collect(), 2 * width);
        for (gradient, &total) in gradient.iter_mut().zip(&totals) {
            *gradient = total as f32;
        }
        if self.norm == Norm::Layer {
            return;
        }
        // Deltas are those of this worker's mean loss, which counts by its share of the weight.
        let own_weight = own_weight(training);
        totals.iter_mut().for_each(|total| *total *= own_weight / self.weight);
        (training.allreduce)(&mut totals);
        let totals: Vec<f32> = totals.iter().map(|&total| total as f32).collect();
        let factors: Vec<f32> = gains.iter().zip(&self.factors).map(|(a, b)| a * b).collect();
        let share = |&weight: &f32| (f64::from(weight) / own_weight.max(f64::MIN_POSITIVE)) as f32;
        let shares: Vec<f32> = training.weights.iter().map(share).collect();
        let tiles = deltas.values_mut().par_chunks_mut(TILE * width).zip(normalized());
        tiles.zip(shares.par_chunks(TILE)).for_each(|((deltas, normalized), shares)| {
            let of_units = [&factors[..], &totals[..width], &totals[width..]];
            nn::normalize_columns_backward(normalized, shares, of_units, deltas);
        });
    }
}

fn own_weight(training: &Training<'_>) -> f64 {
    training.weights.iter().copied().map(f64::from).sum()
}

fn add_in_order<T: Into<f64>>(tiles: Vec<Vec<T>>, length: usize) -> Vec<f64> {
    let mut totals = vec![0.0; length];
    for tile in tiles {
        for (total, value) in totals.iter_mut().zip(tile) {
            *total += value.into();
        }
    }
    totals
}
