//! The multi-layer perceptron over all fields' vectors, which ends in one value for each example.
//!
//! It has a variable for each layer: the weights as `[inputs, outputs]`, the bias, and any gains and
//! shifts. Batch normalization adds one with the running moments.
//!
//! A *delta* is the gradient of the loss by a layer's sum, before its activation.

use ndarray::ArrayView2;
use rowferry_kernels::nn::{Batch, FmBackward};

use super::activation::{Activation, Moments, means_and_factors};
use super::architecture::{Architecture, Norm};
use super::dense::{self, GradientSum};
use super::first_layer::FirstLayer;
use super::init::SplitMix64;
use super::interface::{Input, Role, Tensor, Variable};
use super::matrix::{self, Matrix};

/// The share of the running moments that each batch replaces.
const MOMENTUM: f32 = 0.1;

#[derive(Default)]
pub struct Mlp {
    /// The width of the input, and then of each layer.
    widths: Vec<usize>,
    norm: Norm,
    starts_silent: bool,
    first: FirstLayer,
    /// One for each hidden layer.
    activations: Vec<Activation>,
    /// Each layer's outputs.
    outputs: Vec<Matrix>,
    /// Each hidden layer's deltas. Those of the last layer are the gradients of the logits.
    deltas: Vec<Matrix>,
    transposed_weights: Matrix,
    gradient_sum: GradientSum,
}

impl Mlp {
    pub fn new(architecture: &Architecture) -> Mlp {
        let Architecture { ref hidden, norm, dropout, .. } = *architecture;
        let widths = [&[architecture.inputs()], &hidden[..], &[1]].concat();
        assert!(!widths.contains(&0), "a layer is empty: the widths are {widths:?}");
        let activation = |(layer, &width)| Activation::new(norm, dropout, layer, width);
        Mlp {
            norm: if hidden.is_empty() { Norm::None } else { norm },
            starts_silent: architecture.starts_silent,
            activations: hidden.iter().enumerate().map(activation).collect(),
            outputs: widths[1..].iter().map(|_| Matrix::default()).collect(),
            deltas: hidden.iter().map(|_| Matrix::default()).collect(),
            widths,
            ..Mlp::default()
        }
    }

    fn layers(&self) -> usize {
        self.outputs.len()
    }

    pub fn variable_count(&self) -> usize {
        self.layers() + usize::from(self.norm == Norm::Batch)
    }

    /// The length of a layer's weights and bias.
    fn linear_length(&self, layer: usize) -> usize {
        (self.widths[layer] + 1) * self.widths[layer + 1]
    }

    pub fn variables(&self, seed: u64, base_logit: f32) -> Vec<Variable> {
        let mut stream = SplitMix64(seed);
        let mut variables = Vec::new();
        for (layer, &[inputs, outputs]) in self.widths.array_windows().enumerate() {
            let mut initial = stream.linear(inputs, outputs);
            let bias = &mut initial[inputs * outputs..];
            if layer == self.activations.len() {
                bias[0] = base_logit;
                let weights = &mut initial[..inputs];
                // Units start with about equal means, so weights that sum to 0 keep the base rate.
                let mean = weights.iter().sum::<f32>() / inputs as f32;
                for weight in weights {
                    *weight = if self.starts_silent { 0.0 } else { *weight - mean };
                }
            } else if self.norm != Norm::None {
                bias.fill(0.0);
                initial.extend([vec![1.0; outputs], vec![0.0; outputs]].concat());
            }
            variables.push(Variable { name: format!("mlp.{layer}"), role: Role::Weights, initial });
        }
        if self.norm == Norm::Batch {
            let units: usize = self.widths[1..self.layers()].iter().sum();
            let initial = vec![0.0; 1 + 2 * units];
            variables.push(Variable {
                name: "moments".to_owned(),
                role: Role::Statistics,
                initial,
            });
        }
        variables
    }

    /// The variable has running means of the batches' sizes, and of their moments times that size. So
    /// its start from zero does not show, and a batch of a few rows counts little.
    fn running_moments(&self, variables: &[&[f32]]) -> Vec<Moments> {
        let Some([size, rest @ ..]) = variables.get(self.layers()) else {
            return vec![Moments::new(); self.activations.len()];
        };
        let mut values = rest.iter().map(|&it| f64::from(it) / f64::from(size.max(1e-30)));
        let hidden = self.widths[1..self.layers()].iter();
        hidden.map(|width| values.by_ref().take(2 * width).collect()).collect()
    }

    pub fn forward(
        &mut self,
        variables: &[&[f32]],
        batch: &Batch<'_>,
        input: &Input<'_>,
    ) -> &[f32] {
        assert_eq!(variables.len(), self.variable_count(), "the number of variables");
        let running = self.running_moments(variables);
        for (layer, variable) in variables[..self.layers()].iter().enumerate() {
            let (linear, affine) = variable.split_at(self.linear_length(layer));
            let activation = self.activations.get_mut(layer);
            // With no norm between them, the ReLU follows while a tile is still in the cache.
            let has_relu = activation.is_some() && self.norm == Norm::None;
            let (earlier, later) = self.outputs.split_at_mut(layer);
            let outputs = &mut later[0];
            outputs.reshape(batch.examples, self.widths[layer + 1]);
            match earlier.last() {
                None if input.training.is_none() => {
                    self.first.score(batch, linear, has_relu, outputs)
                }
                None => self.first.forward(batch, linear, has_relu, outputs),
                Some(inputs) => dense::forward(inputs, linear, has_relu, outputs),
            }
            if let Some(activation) = activation {
                activation.forward(outputs, affine, &running[layer], input.training.as_ref());
            }
        }
        self.outputs[self.layers() - 1].values()
    }

    /// For any variable but the first.
    pub fn backward(
        &mut self,
        layer: usize,
        input: &Input<'_>,
        logit_gradients: &[f32],
        variable: &[f32],
        gradient: &mut [f32],
    ) {
        if layer == self.layers() {
            return self.change_of_moments(variable, gradient);
        }
        let (linear, gradient) = self.backward_activation(layer, input, variable, gradient);
        let (earlier, later) = self.deltas.split_at_mut(layer);
        let deltas = first_deltas(later, logit_gradients);
        let inputs = &self.outputs[layer - 1];
        let weights = &mut self.transposed_weights;
        weights.transpose_from(dense::split(linear, deltas.ncols()).0);
        let sum = &mut self.gradient_sum;
        dense::backward(inputs, deltas, weights, sum, gradient, &mut earlier[layer - 1]);
        self.hold_idle_bias(layer, gradient);
    }

    pub fn backward_first(
        &mut self,
        input: &Input<'_>,
        variable: &[f32],
        gradient: &mut [f32],
        fm: &mut FmBackward<'_>,
    ) {
        let (linear, gradient) = self.backward_activation(0, input, variable, gradient);
        let deltas = first_deltas(&self.deltas, fm.logit_gradients);
        self.first.backward(deltas, linear, gradient, &mut self.gradient_sum, fm);
        self.hold_idle_bias(0, gradient);
    }

    /// Returns the parts of `variable` and `gradient` that are left: the weights and the bias.
    fn backward_activation<'a>(
        &mut self,
        layer: usize,
        input: &Input<'_>,
        variable: &'a [f32],
        gradient: &'a mut [f32],
    ) -> (&'a [f32], &'a mut [f32]) {
        assert_eq!(variable.len(), gradient.len(), "a gradient has the size of its layer");
        let (linear, affine) = variable.split_at(self.linear_length(layer));
        let (gradient, affine_gradient) = gradient.split_at_mut(linear.len());
        if let Some(activation) = self.activations.get(layer) {
            let training = input.training.as_ref().expect("only training has a backward pass");
            activation.backward(&mut self.deltas[layer], affine, affine_gradient, training);
        }
        (linear, gradient)
    }

    /// Batch normalization undoes a bias. Its gradient is mere rounding, which Adam would follow.
    fn hold_idle_bias(&self, layer: usize, gradient: &mut [f32]) {
        if self.norm == Norm::Batch && layer < self.activations.len() {
            gradient[self.widths[layer] * self.widths[layer + 1]..].fill(0.0);
        }
    }

    fn change_of_moments(&self, running: &[f32], change: &mut [f32]) {
        let size = self.activations[0].examples;
        let moments = self.activations.iter().flat_map(|activation| &activation.moments);
        let newest = [1.0].iter().chain(moments).map(|value| (size * value) as f32);
        for ((change, running), newest) in change.iter_mut().zip(running).zip(newest) {
            *change = MOMENTUM * (running - newest);
        }
    }

    /// Batch normalization becomes part of its layer's weights and bias.
    pub fn tensors(&self, variables: &[&[f32]]) -> Vec<Tensor> {
        let running = self.running_moments(variables);
        let mut tensors = Vec::new();
        for (layer, variable) in variables[..self.layers()].iter().enumerate() {
            let name = format!("mlp.{layer}");
            let width = self.widths[layer + 1];
            let (linear, affine) = variable.split_at(self.linear_length(layer));
            let (gains, shifts) = affine.split_at(affine.len() / 2);
            let mut linear = linear.to_vec();
            match self.norm {
                _ if affine.is_empty() => {}
                Norm::Batch => fold(&mut linear, &running[layer], gains, shifts),
                _ => tensors.extend([
                    Tensor::vector(format!("{name}.norm.weight"), gains),
                    Tensor::vector(format!("{name}.norm.bias"), shifts),
                ]),
            }
            tensors.extend(dense::tensors(&name, &linear, width));
        }
        tensors
    }
}

fn fold(linear: &mut [f32], moments: &[f64], gains: &[f32], shifts: &[f32]) {
    let (means, factors) = means_and_factors(moments);
    let (weights, bias) = linear.split_at_mut(linear.len() - gains.len());
    for (unit, bias) in bias.iter_mut().enumerate() {
        let scale = gains[unit] * factors[unit];
        *bias = (*bias - means[unit]) * scale + shifts[unit];
        for weight in weights.iter_mut().skip(unit).step_by(gains.len()) {
            *weight *= scale;
        }
    }
}

/// The deltas of the first of these hidden layers, or of the last layer if there are none.
fn first_deltas<'a>(hidden: &'a [Matrix], logit_gradients: &'a [f32]) -> ArrayView2<'a, f32> {
    match hidden.first() {
        Some(deltas) => deltas.view(),
        None => matrix::view(logit_gradients, logit_gradients.len(), 1),
    }
}
