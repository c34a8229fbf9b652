//! A fully connected layer: `outputs = inputs · weights + bias`.

use ndarray::{ArrayView2, s};
use rayon::prelude::*;

use super::matrix::{self, Matrix};
use super::product::{Mode, multiply};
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

/// Fills `outputs`, which already has its shape.
pub fn forward(inputs: &Matrix, variable: &[f32], activation: Activation, outputs: &mut Matrix) {
    let width = outputs.view().ncols();
    let (weights, bias) = split(variable, width);
    outputs.par_tiles_mut().for_each(|(examples, tile)| {
        for output in tile.chunks_exact_mut(width) {
            output.copy_from_slice(bias);
        }
        let target = matrix::view_mut(tile, examples.len(), width);
        multiply(inputs.view().slice(s![examples, ..]), weights, target, Mode::Add);
        activation.apply(tile);
    });
}

/// Overwrites the gradient of a layer's variable, given the gradients of its sums.
pub fn variable_gradient(inputs: &Matrix, deltas: ArrayView2<'_, f32>, gradient: &mut [f32]) {
    gradient.fill(0.0);
    let (weights, bias) = gradient.split_at_mut(gradient.len() - deltas.ncols());
    for examples in matrix::tiles(deltas.nrows()) {
        let tile = s![examples, ..];
        add_gradients(inputs.view().slice(tile), deltas.slice(tile), weights, bias);
    }
}

/// Adds some examples' share to the gradients of the weights and of the bias.
pub fn add_gradients(
    inputs: ArrayView2<'_, f32>,
    deltas: ArrayView2<'_, f32>,
    weights: &mut [f32],
    bias: &mut [f32],
) {
    let values = deltas.to_slice().expect("the deltas are row-major");
    vectorized!({
        for delta in values.chunks_exact(bias.len()) {
            simd::add(bias, delta);
        }
    });
    multiply(inputs.t(), deltas, matrix::view_mut(weights, inputs.ncols(), bias.len()), Mode::Add);
}

/// Takes the gradients of a layer's sums back through its weights and the ReLU that made `inputs`.
pub fn propagate(
    deltas: ArrayView2<'_, f32>,
    transposed_weights: &Matrix,
    inputs: &Matrix,
    earlier_deltas: &mut Matrix,
) {
    let (examples, width) = inputs.view().dim();
    earlier_deltas.reshape(examples, width);
    earlier_deltas.par_tiles_mut().for_each(|(examples, tile)| {
        let inputs = &inputs.values()[examples.start * width..examples.end * width];
        let target = matrix::view_mut(tile, examples.len(), width);
        let deltas = deltas.slice(s![examples, ..]);
        multiply(deltas, transposed_weights.view(), target, Mode::Overwrite);
        vectorized!({
            simd::update(tile, [inputs], |delta, [input]| if input <= 0.0 { 0.0 } else { delta })
        });
    });
}
