//! The cross network of DCN-V2: `x[l + 1] = x[0] * (x[l] · weights + bias) + x[l]`, where `x[0]` is
//! all fields' vectors. It has a variable for each layer, and one that sums the last `x` to a value.

use rayon::prelude::*;
use rowferry_kernels::matmul::{Mode, multiply};
use rowferry_kernels::nn::{self, Batch, RowGradients};

use super::dense;
use super::init::SplitMix64;
use super::interface::{Role, Tensor, Variable};
use super::matrix::{self, Matrix, TILE};

const HEAD: &str = "cross.head";

#[derive(Default)]
pub struct CrossNetwork {
    width: usize,
    x: Vec<Matrix>,
    /// Each layer's `x · weights + bias`, and later the deltas of that.
    mixed: Vec<Matrix>,
    /// Of the `x` that the backward pass has reached.
    deltas: Matrix,
    /// What `x[0]` gets as the factor of each layer.
    first_deltas: Matrix,
    transposed_weights: Matrix,
    outputs: Vec<f32>,
}

impl CrossNetwork {
    pub fn new(width: usize, layers: usize) -> CrossNetwork {
        let matrices = |count| (0..count).map(|_| Matrix::default()).collect();
        CrossNetwork { width, x: matrices(layers + 1), mixed: matrices(layers), ..Self::default() }
    }

    pub fn variables(&self, seed: u64) -> Vec<Variable> {
        let mut stream = SplitMix64(!seed);
        let variable = |name, initial| Variable { name, role: Role::Weights, initial };
        let mut variables = Vec::new();
        for layer in 0..self.mixed.len() {
            variables
                .push(variable(format!("cross.{layer}"), stream.linear(self.width, self.width)));
        }
        // The perceptron has the logit's bias.
        variables
            .push(variable(HEAD.to_owned(), stream.linear(self.width, 1)[..self.width].to_vec()));
        variables
    }

    pub fn forward(&mut self, variables: &[&[f32]], batch: &Batch<'_>) -> &[f32] {
        let width = self.width;
        for matrix in self.x.iter_mut().chain(&mut self.mixed) {
            matrix.reshape(batch.examples, width);
        }
        let fields = Vec::from_iter(0..batch.fields);
        self.x[0]
            .par_tiles_mut()
            .for_each(|(examples, tile)| batch.gather(examples, &fields, tile));
        for (layer, (mixed, variable)) in self.mixed.iter_mut().zip(variables).enumerate() {
            let (weights, bias) = dense::split(variable, width);
            let (earlier, later) = self.x.split_at_mut(layer + 1);
            let tiles =
                mixed.par_tiles_mut().zip(later[0].values_mut().par_chunks_mut(TILE * width));
            tiles.for_each(|((examples, mixed), output)| {
                let tile = examples.start * width..examples.end * width;
                let input = &earlier[layer].values()[tile.clone()];
                nn::fill_rows(bias, mixed);
                let target = matrix::view_mut(mixed, examples.len(), width);
                multiply(matrix::view(input, examples.len(), width), weights, target, Mode::Add);
                nn::cross_forward(&earlier[0].values()[tile], mixed, input, output);
            });
        }
        let last = self.mixed.len();
        self.outputs.resize(batch.examples, 0.0);
        nn::dot_rows(self.x[last].values(), variables[last], 0.0, &mut self.outputs);
        &self.outputs
    }

    pub fn backward(
        &mut self,
        layer: usize,
        logit_gradients: &[f32],
        variable: &[f32],
        gradient: &mut [f32],
    ) {
        let (examples, width) = (logit_gradients.len(), self.width);
        let input = self.x[layer].view();
        let Some(mixed) = self.mixed.get_mut(layer) else {
            let errors = matrix::view(logit_gradients, examples, 1);
            gradient.fill(0.0);
            multiply(errors.t(), input, matrix::view_mut(gradient, 1, width), Mode::Add);
            self.deltas.reshape(examples, width);
            multiply(
                errors,
                matrix::view(variable, 1, width),
                self.deltas.view_mut(),
                Mode::Overwrite,
            );
            self.first_deltas.reshape(examples, width);
            return self.first_deltas.values_mut().fill(0.0);
        };
        let (first, first_deltas) = (self.x[0].values(), self.first_deltas.values_mut());
        nn::cross_backward(first, self.deltas.values(), mixed.values_mut(), first_deltas);
        gradient.fill(0.0);
        let (of_weights, of_bias) = gradient.split_at_mut(width * width);
        nn::sum_rows(mixed.values(), of_bias);
        for tile in matrix::ranges(examples, TILE).map(|tile| ndarray::s![tile, ..]) {
            let target = matrix::view_mut(of_weights, width, width);
            multiply(input.slice(tile).t(), mixed.view().slice(tile), target, Mode::Add);
        }
        self.transposed_weights.transpose_from(dense::split(variable, width).0);
        multiply(mixed.view(), self.transposed_weights.view(), self.deltas.view_mut(), Mode::Add);
    }

    /// Adds to the rows' gradients, once all layers have had their backward pass.
    pub fn backward_rows(&self, batch: &Batch<'_>, gradients: &mut RowGradients<'_>) {
        batch.scatter(self.deltas.values(), gradients);
        batch.scatter(self.first_deltas.values(), gradients);
    }

    pub fn tensors(&self, variables: &[&[f32]]) -> Vec<Tensor> {
        let (head, layers) = variables.split_last().expect("there is a head");
        let mut tensors = vec![Tensor::vector(HEAD.to_owned(), head)];
        for (layer, variable) in layers.iter().enumerate() {
            tensors.extend(dense::tensors(&format!("cross.{layer}"), variable, self.width));
        }
        tensors
    }
}
