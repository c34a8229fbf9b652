//! The multi-layer perceptron over all fields' vectors, which ends in one value for each example.
//!
//! A *delta* is the gradient of the loss by a layer's sum, before its activation.

use ndarray::ArrayView2;
use rowferry_kernels::nn::{Batch, FmBackward};

use super::dense::{self, Activation, GradientSum};
use super::first_layer::FirstLayer;
use super::matrix::{self, Matrix};

#[derive(Default)]
pub struct Mlp {
    /// The width of the input, and then of each layer.
    pub widths: Vec<usize>,
    first: FirstLayer,
    /// Each layer's outputs.
    outputs: Vec<Matrix>,
    /// Each hidden layer's deltas. Those of the last layer are the gradients of the logits.
    deltas: Vec<Matrix>,
    transposed_weights: Matrix,
    gradient_sum: GradientSum,
}

impl Mlp {
    pub fn new(inputs: usize, hidden: &[usize]) -> Mlp {
        let widths = [&[inputs], hidden, &[1]].concat();
        assert!(!widths.contains(&0), "a layer is empty: the widths are {widths:?}");
        let outputs = widths[1..].iter().map(|_| Matrix::default()).collect();
        let deltas = hidden.iter().map(|_| Matrix::default()).collect();
        Mlp { widths, outputs, deltas, ..Mlp::default() }
    }

    pub fn forward(&mut self, variables: &[&[f32]], batch: &Batch<'_>) -> &[f32] {
        assert_eq!(variables.len(), self.outputs.len(), "every layer has one variable");
        let last = variables.len() - 1;
        for (layer, variable) in variables.iter().enumerate() {
            let inputs = self.widths[layer];
            let width = self.widths[layer + 1];
            assert_eq!(variable.len(), (inputs + 1) * width, "the size of layer {layer}");
            let activation = if layer == last { Activation::Identity } else { Activation::Relu };
            let (earlier, later) = self.outputs.split_at_mut(layer);
            let outputs = &mut later[0];
            outputs.reshape(batch.examples, width);
            match earlier.last() {
                None => self.first.forward(batch, variable, activation, outputs),
                Some(inputs) => dense::forward(inputs, variable, activation, outputs),
            }
        }
        self.outputs[last].values()
    }

    /// For any layer but the first.
    pub fn backward_layer(
        &mut self,
        layer: usize,
        logit_gradients: &[f32],
        variable: &[f32],
        gradient: &mut [f32],
    ) {
        let (earlier, later) = self.deltas.split_at_mut(layer);
        let deltas = first_deltas(later, logit_gradients);
        let inputs = &self.outputs[layer - 1];
        let weights = &mut self.transposed_weights;
        weights.transpose_from(dense::split(variable, deltas.ncols()).0);
        let sum = &mut self.gradient_sum;
        dense::backward(inputs, deltas, weights, sum, gradient, &mut earlier[layer - 1]);
    }

    pub fn backward_first(
        &mut self,
        variable: &[f32],
        gradient: &mut [f32],
        fm: &mut FmBackward<'_>,
    ) {
        let deltas = first_deltas(&self.deltas, fm.logit_gradients);
        self.first.backward(deltas, variable, gradient, &mut self.gradient_sum, fm);
    }
}

/// The deltas of the first of these hidden layers, or of the last layer if there are none.
fn first_deltas<'a>(hidden: &'a [Matrix], logit_gradients: &'a [f32]) -> ArrayView2<'a, f32> {
    match hidden.first() {
        Some(deltas) => deltas.view(),
        None => matrix::view(logit_gradients, logit_gradients.len(), 1),
    }
}
