//! A fully connected layer: `outputs = inputs · weights + bias`.

use ndarray::{ArrayView2, s};
use rayon::prelude::*;

use super::TILE;
use super::matrix::{self, Matrix};
use super::product::{Mode, multiply_sparse};
use super::simd::{self, vectorized};

/// What follows a layer's sum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activation {
    Relu,
    Identity,
}

impl Activation {
    pub fn apply(self, values: &mut [f32]) {
        if self == Activation::Relu {
            // Not `max`, which would turn NaN into 0 and hide it from the loss.
            vectorized!({ simd::update(values, [], |sum, []| if sum < 0.0 { 0.0 } else { sum }) });
        }
    }
}

/// Splits a layer's variable into its weights, `[inputs, outputs]`, and its bias.
pub fn split(variable: &[f32], outputs: usize) -> (ArrayView2<'_, f32>, &[f32]) {
    let (weights, bias) = variable.split_at(variable.len() - outputs);
    (matrix::view(weights, weights.len() / outputs, outputs), bias)
}

/// Fills `outputs`, which already has its shape. The inputs come from a ReLU.
pub fn forward(inputs: &Matrix, variable: &[f32], activation: Activation, outputs: &mut Matrix) {
    let width = outputs.view().ncols();
    let (weights, bias) = split(variable, width);
    outputs.par_tiles_mut().for_each(|(examples, tile)| {
        if let [bias] = bias {
            // A matrix product would use one lane of each vector.
            let weights = &variable[..weights.len()];
            vectorized!(len = weights.len(), {
                for (example, output) in examples.zip(&mut *tile) {
                    *output = bias + simd::dot(&inputs.row(example)[..len], &weights[..len]);
                }
            });
        } else {
            vectorized!(width = width, {
                for output in tile.chunks_exact_mut(width) {
                    simd::copy(output, bias);
                }
            });
            let target = matrix::view_mut(tile, examples.len(), width);
            multiply_sparse(inputs.view().slice(s![examples, ..]), weights, target, Mode::Add);
        }
        activation.apply(tile);
    });
}

/// The gradient of a layer's variable, while it is summed over tiles of examples.
#[derive(Default)]
pub struct GradientSum {
    /// `[outputs, inputs]`, which makes the deltas the left operand, whose zeros are skipped.
    transposed: Matrix,
    bias: Vec<f32>,
}

impl GradientSum {
    pub fn reset(&mut self, inputs: usize, outputs: usize) {
        self.transposed.reshape(outputs, inputs);
        self.transposed.values_mut().fill(0.0);
        self.bias.clear();
        self.bias.resize(outputs, 0.0);
    }

    pub fn add(&mut self, inputs: ArrayView2<'_, f32>, deltas: ArrayView2<'_, f32>) {
        let values = deltas.to_slice().expect("the deltas are row-major");
        vectorized!(width = self.bias.len(), {
            for delta in values.chunks_exact(width) {
                simd::add(&mut self.bias[..width], delta);
            }
        });
        multiply_sparse(deltas.t(), inputs, self.transposed.view_mut(), Mode::Add);
    }

    /// Overwrites the gradients of the weights, as `[inputs, outputs]`, and of the bias.
    pub fn write(&self, weights: &mut [f32], bias: &mut [f32]) {
        matrix::transpose(self.transposed.view(), weights);
        bias.copy_from_slice(&self.bias);
    }
}

/// Given the gradients of a layer's sums, overwrites the gradient of its variable, and takes them
/// back through its weights and the ReLU that made `inputs`.
pub fn backward(
    (inputs, deltas): (&Matrix, ArrayView2<'_, f32>),
    transposed_weights: &Matrix,
    (sum, gradient): (&mut GradientSum, &mut [f32]),
    earlier_deltas: &mut Matrix,
) {
    let (examples, width) = inputs.view().dim();
    sum.reset(width, deltas.ncols());
    earlier_deltas.reshape(examples, width);
    // Both products read the same tile, which is thus fetched into the cache once.
    let targets = earlier_deltas.values_mut().chunks_mut(TILE * width);
    for (examples, target) in matrix::tiles(examples).zip(targets) {
        let tile = s![examples, ..];
        let (inputs, deltas) = (inputs.view().slice_move(tile), deltas.slice(tile));
        rayon::join(
            || propagate(deltas, transposed_weights, inputs, target),
            || sum.add(inputs, deltas),
        );
    }
    let (weights, bias) = gradient.split_at_mut(gradient.len() - deltas.ncols());
    sum.write(weights, bias);
}

fn propagate(
    deltas: ArrayView2<'_, f32>,
    transposed_weights: &Matrix,
    inputs: ArrayView2<'_, f32>,
    earlier_deltas: &mut [f32],
) {
    let target = matrix::view_mut(earlier_deltas, inputs.nrows(), inputs.ncols());
    multiply_sparse(deltas, transposed_weights.view(), target, Mode::Overwrite);
    let inputs = inputs.to_slice().expect("the inputs are row-major");
    let through_relu = |delta, [input]: [f32; 1]| if input <= 0.0 { 0.0 } else { delta };
    vectorized!({ simd::update(earlier_deltas, [inputs], through_relu) });
}
