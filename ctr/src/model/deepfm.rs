//! The forward and backward pass of a whole model. The other kinds are DeepFM with parts left out.

use rayon::prelude::*;
use rowferry_kernels::nn::{Batch, FmBackward, fm_forward};

use super::architecture::{Architecture, Kind};
use super::fields::{Fields, Input};
use super::init::{self, Layer};
use super::loss;
use super::matrix::{Matrix, TILE};
use super::mlp::Mlp;

/// An architecture and the buffers that its steps reuse. It holds no weights.
///
/// A training step calls [`forward`](Self::forward), [`loss`](Self::loss),
/// [`backward_layer`](Self::backward_layer) for each layer from last to second, and
/// [`backward_first`](Self::backward_first), all with one input. Inside `Executor::install` they
/// use the executor's threads. They panic if a slice does not fit the architecture.
pub struct Model {
    fields: Fields,
    /// The sum of each example's vectors.
    vector_sums: Matrix,
    mlp: Option<Mlp>,
    logits: Vec<f32>,
    logit_gradients: Vec<f32>,
}

impl Model {
    /// Makes a model. Its buffers grow to fit the largest batch that it sees.
    ///
    /// # Panics
    /// If a DeepFM has no fields, a `dim` of 0 or a hidden layer of width 0.
    pub fn new(architecture: Architecture) -> Model {
        let Architecture { kind, single_fields, multi_fields, dim, hidden } = architecture;
        let dim = if kind == Kind::Lr { 0 } else { dim };
        Model {
            fields: Fields::new(single_fields, multi_fields, dim),
            vector_sums: Matrix::default(),
            mlp: (kind == Kind::DeepFm)
                .then(|| Mlp::new((single_fields + multi_fields) * dim, &hidden)),
            logits: Vec::new(),
            logit_gradients: Vec::new(),
        }
    }

    /// The length of an embedding row: the linear term, and then the vector.
    pub fn row_width(&self) -> usize {
        self.fields.row_width()
    }

    /// The dense variables, input layer first. Without a perceptron there is one: the bias.
    pub fn layers(&self, seed: u64) -> Vec<Layer> {
        match &self.mlp {
            Some(mlp) => init::perceptron(&mlp.widths, seed),
            None => vec![Layer { name: "bias".to_owned(), initial: vec![0.0] }],
        }
    }

    /// Computes each example's logit. `weights` has one entry for each of [`Self::layers`].
    pub fn forward(&mut self, weights: &[&[f32]], input: &Input<'_>) -> &[f32] {
        let batch = self.fields.pool(input);
        self.logits.clear();
        self.logits.resize(input.examples, 0.0);
        // The perceptron starts with work for one thread.
        let (outputs, ()) = rayon::join(
            || self.mlp.as_mut().map(|mlp| mlp.forward(weights, &batch)),
            || add_fm_terms(&batch, &mut self.vector_sums, &mut self.logits),
        );
        for (example, logit) in self.logits.iter_mut().enumerate() {
            *logit += match outputs {
                Some(outputs) => outputs[example],
                None => weights[0][0],
            };
        }
        &self.logits
    }

    /// The weighted mean binary cross-entropy of the latest logits, or 0 if none counts. The backward
    /// pass differentiates this value. A NaN logit makes it NaN.
    pub fn loss(&mut self, labels: &[f32], weights: &[f32]) -> f32 {
        self.logit_gradients.resize(self.logits.len(), 0.0);
        loss::cross_entropy(&self.logits, labels, weights, &mut self.logit_gradients)
    }

    /// Overwrites `gradient` with that of a layer after the first, whose values are `weights`.
    pub fn backward_layer(&mut self, layer: usize, weights: &[f32], gradient: &mut [f32]) {
        assert_eq!(weights.len(), gradient.len(), "a gradient has the size of its layer");
        let mlp = self.mlp.as_mut().expect("only a perceptron has a second layer");
        mlp.backward_layer(layer, &self.logit_gradients, weights, gradient);
    }

    /// Does the same for the first layer, and adds to `row_gradients` the gradient of `input.rows`,
    /// summed over all uses of a row.
    pub fn backward_first(
        &mut self,
        input: &Input<'_>,
        weights: &[f32],
        gradient: &mut [f32],
        row_gradients: &mut [f32],
    ) {
        assert_eq!(input.examples, self.logit_gradients.len(), "the loss is of another batch");
        assert_eq!(weights.len(), gradient.len(), "a gradient has the size of its layer");
        self.fields.backward(input, row_gradients, |batch, gradients| {
            let sums = self.vector_sums.values();
            let mut fm =
                FmBackward { batch, sums, logit_gradients: &self.logit_gradients, gradients };
            match &mut self.mlp {
                Some(mlp) => mlp.backward_first(weights, gradient, &mut fm),
                None => {
                    gradient[0] = self.logit_gradients.iter().sum();
                    fm.by_example(0..batch.examples, &Vec::from_iter(0..batch.fields), &[]);
                }
            }
        });
    }
}

/// Adds the linear and pairwise terms to `logits`.
fn add_fm_terms(batch: &Batch<'_>, sums: &mut Matrix, logits: &mut [f32]) {
    // Without a column there would be no tiles.
    sums.reshape(batch.examples, batch.dim.max(1));
    let tiles = sums.par_tiles_mut().zip(logits.par_chunks_mut(TILE));
    tiles.for_each(|((examples, sums), logits)| fm_forward(batch, examples, sums, logits));
}
