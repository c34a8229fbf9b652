//! DeepFM. The factorization machine and logistic regression are DeepFM with parts left out.
//!
//! A logit is the sum of two parts that read the same embedding rows: the linear and pairwise terms,
//! and either a perceptron or a plain bias.

use rayon::prelude::*;
use rowferry_kernels::nn::{Batch, FmBackward, fm_forward};

use super::architecture::Architecture;
use super::fields::Fields;
use super::interface::{Input, Model, Role, Tensor, Variable};
use super::matrix::{Matrix, TILE};
use super::mlp::Mlp;

const BIAS: &str = "bias";

pub struct DeepFm {
    fields: Fields,
    /// The sum of each example's vectors.
    vector_sums: Matrix,
    mlp: Option<Mlp>,
    logits: Vec<f32>,
}

impl DeepFm {
    pub fn new(architecture: &Architecture) -> DeepFm {
        DeepFm {
            fields: Fields::new(architecture),
            vector_sums: Matrix::default(),
            mlp: architecture.kind.has_perceptron().then(|| Mlp::new(architecture)),
            logits: Vec::new(),
        }
    }
}

impl Model for DeepFm {
    fn variables(&self, seed: u64, base_logit: f32) -> Vec<Variable> {
        match &self.mlp {
            Some(mlp) => mlp.variables(seed, base_logit),
            None => {
                vec![Variable {
                    name: BIAS.to_owned(),
                    role: Role::Weights,
                    initial: vec![base_logit],
                }]
            }
        }
    }

    fn forward(&mut self, variables: &[&[f32]], input: &Input<'_>) -> &[f32] {
        let batch = self.fields.pool(input);
        self.logits.clear();
        self.logits.resize(input.examples, 0.0);
        // The perceptron starts with work for one thread.
        let (outputs, ()) = rayon::join(
            || self.mlp.as_mut().map(|mlp| mlp.forward(variables, &batch, input)),
            || add_fm_terms(&batch, &mut self.vector_sums, &mut self.logits),
        );
        for (example, logit) in self.logits.iter_mut().enumerate() {
            *logit += match outputs {
                Some(outputs) => outputs[example],
                None => variables[0][0],
            };
        }
        &self.logits
    }

    fn backward(
        &mut self,
        variable: usize,
        input: &Input<'_>,
        logit_gradients: &[f32],
        values: &[f32],
        gradient: &mut [f32],
    ) {
        let mlp = self.mlp.as_mut().expect("only a perceptron has a second variable");
        mlp.backward(variable, input, logit_gradients, values, gradient);
    }

    fn backward_first(
        &mut self,
        input: &Input<'_>,
        logit_gradients: &[f32],
        values: &[f32],
        gradient: &mut [f32],
        row_gradients: &mut [f32],
    ) {
        assert_eq!(input.examples, logit_gradients.len(), "the loss is of another batch");
        self.fields.backward(input, row_gradients, |batch, gradients| {
            let sums = self.vector_sums.values();
            let mut fm = FmBackward { batch, has_pairs: true, sums, logit_gradients, gradients };
            match &mut self.mlp {
                Some(mlp) => mlp.backward_first(input, values, gradient, &mut fm),
                None => {
                    gradient[0] = logit_gradients.iter().sum();
                    fm.by_example(0..batch.examples, &Vec::from_iter(0..batch.fields), &[]);
                }
            }
        });
    }

    fn tensors(&self, variables: &[&[f32]]) -> Vec<Tensor> {
        match &self.mlp {
            Some(mlp) => mlp.tensors(variables),
            None => vec![Tensor::vector(BIAS.to_owned(), variables[0])],
        }
    }
}

/// Adds the linear and pairwise terms to `logits`.
fn add_fm_terms(batch: &Batch<'_>, sums: &mut Matrix, logits: &mut [f32]) {
    // Without a column there would be no tiles.
    sums.reshape(batch.examples, batch.dim.max(1));
    let tiles = sums.par_tiles_mut().zip(logits.par_chunks_mut(TILE));
    tiles.for_each(|((examples, sums), logits)| fm_forward(batch, examples, sums, logits));
}
