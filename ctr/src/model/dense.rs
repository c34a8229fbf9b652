//! A fully connected layer: `outputs = inputs · weights + bias`.

use std::ops::Range;

use ndarray::{ArrayView2, s};
use rayon::prelude::*;
use rowferry_kernels::matmul::{Mode, multiply_sparse, transpose};
use rowferry_kernels::nn;

use super::interface::Tensor;
use super::matrix::{self, Matrix, TILE};

/// Splits a layer's variable into its weights, `[inputs, outputs]`, and its bias.
pub fn split(variable: &[f32], outputs: usize) -> (ArrayView2<'_, f32>, &[f32]) {
    let (weights, bias) = variable.split_at(variable.len() - outputs);
    (matrix::view(weights, weights.len() / outputs, outputs), bias)
}

/// A layer's variable as `torch.nn.Linear` has it: weights as `[outputs, inputs]`, and a bias.
pub fn tensors(name: &str, variable: &[f32], outputs: usize) -> [Tensor; 2] {
    let (weights, bias) = split(variable, outputs);
    let values = weights.t().iter().copied().collect();
    [
        Tensor { name: format!("{name}.weight"), shape: vec![outputs, weights.nrows()], values },
        Tensor::vector(format!("{name}.bias"), bias),
    ]
}

/// Fills `outputs`, which already has its shape. The inputs come from a ReLU.
pub fn forward(inputs: &Matrix, variable: &[f32], has_relu: bool, outputs: &mut Matrix) {
    let width = outputs.view().ncols();
    let (weights, bias) = split(variable, width);
    outputs.par_tiles_mut().for_each(|(examples, tile)| {
        let inputs = inputs.view().slice_move(s![examples, ..]);
        if let [bias] = *bias {
            nn::dot_rows(matrix::values(inputs), matrix::values(weights), bias, tile);
        } else {
            nn::fill_rows(bias, tile);
            let target = matrix::view_mut(tile, inputs.nrows(), width);
            multiply_sparse(inputs, weights, target, Mode::Add);
        }
        if has_relu {
            nn::relu(tile);
        }
    });
}

/// The gradient of a layer's variable, while it is summed over tiles of examples.
#[derive(Default)]
pub struct GradientSum {
    /// `[outputs, inputs]`, which makes the deltas the left operand, whose zeros are skipped.
    transposed: Matrix,
    bias: Vec<f32>,
    /// Until the first tile, `transposed` has arbitrary values.
    has_terms: bool,
}

impl GradientSum {
    pub fn reset(&mut self, inputs: usize, outputs: usize) {
        self.transposed.reshape(outputs, inputs);
        self.has_terms = false;
        self.bias.clear();
        self.bias.resize(outputs, 0.0);
    }

    pub fn add(&mut self, inputs: ArrayView2<'_, f32>, deltas: ArrayView2<'_, f32>) {
        nn::sum_rows(matrix::values(deltas), &mut self.bias);
        let mode = if self.has_terms { Mode::Add } else { Mode::Overwrite };
        multiply_sparse(deltas.t(), inputs, self.transposed.view_mut(), mode);
        self.has_terms = true;
    }

    /// Overwrites the gradient of the weights of some `inputs`, as `[inputs, outputs]`.
    pub fn write_weights(&self, inputs: Range<usize>, gradient: &mut [f32]) {
        if self.has_terms {
            transpose(self.transposed.view().slice_move(s![.., inputs]), gradient);
        } else {
            gradient.fill(0.0);
        }
    }

    pub fn bias(&self) -> &[f32] {
        &self.bias
    }
}

/// Given the gradients of a layer's sums, overwrites the gradient of its variable, and takes them
/// back through its weights and the ReLU that made `inputs`.
pub fn backward(
    inputs: &Matrix,
    deltas: ArrayView2<'_, f32>,
    transposed_weights: &Matrix,
    sum: &mut GradientSum,
    gradient: &mut [f32],
    earlier_deltas: &mut Matrix,
) {
    let (examples, width) = inputs.view().dim();
    sum.reset(width, deltas.ncols());
    earlier_deltas.reshape(examples, width);
    // Both products read the same tile, which is thus fetched into the cache once.
    let targets = earlier_deltas.values_mut().chunks_mut(TILE * width);
    for (examples, target) in matrix::ranges(examples, TILE).zip(targets) {
        let tile = s![examples, ..];
        let inputs = inputs.view().slice_move(tile);
        let deltas = deltas.slice(tile);
        let propagate = || {
            let product = matrix::view_mut(target, inputs.nrows(), inputs.ncols());
            multiply_sparse(deltas, transposed_weights.view(), product, Mode::Overwrite);
            nn::relu_backward(matrix::values(inputs), target);
        };
        rayon::join(propagate, || sum.add(inputs, deltas));
    }
    let (weights, bias) = gradient.split_at_mut(gradient.len() - deltas.ncols());
    sum.write_weights(0..width, weights);
    bias.copy_from_slice(sum.bias());
}
