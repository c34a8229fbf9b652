//! DeepFM, the factorization machine and logistic regression: forward and backward on the CPU.
//!
//! A logit is the sum of two parts that read the same embedding rows: the linear and pairwise
//! terms (`fm`), and either a multi-layer perceptron (`mlp`) or a plain bias.
//!
//! Results have the same bits for any number of threads and any order of the batch's rows: work
//! is cut into pieces of fixed size, and every sum runs in the order of examples and fields.

mod dense;
mod fields;
mod first_layer;
mod fm;
mod groups;
mod init;
mod loss;
mod matrix;
#[cfg(target_arch = "x86_64")]
mod microkernel;
mod mlp;
mod product;
mod simd;
mod sparse;

use fields::Fields;
use fm::Fm;
use mlp::Mlp;
use serde::{Deserialize, Serialize};

/// Examples that are handled together: few enough that their activations stay in the L2 cache.
const TILE: usize = 256;

/// Which terms make up the logit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Linear terms, pairwise terms and a multi-layer perceptron.
    DeepFm,
    /// Linear terms, pairwise terms and a bias.
    Fm,
    /// Linear terms and a bias.
    Lr,
}

/// The shape of a model.
#[derive(Clone, Debug)]
pub struct Architecture {
    /// Which terms make up the logit.
    pub kind: Kind,
    /// Fields that hold one id in every example.
    pub single_fields: usize,
    /// Fields that hold a bag of ids, whose rows are averaged.
    pub multi_fields: usize,
    /// Length of an embedding vector. [`Kind::Lr`] ignores it.
    pub dim: usize,
    /// Widths of the hidden layers. Only [`Kind::DeepFm`] has any.
    pub hidden: Vec<usize>,
}

impl Architecture {
    /// About the memory that training takes with batches of `examples`, without the table.
    pub fn training_bytes(&self, examples: u64) -> f64 {
        let mut widths = vec![((self.single_fields + self.multi_fields) * self.dim) as f64];
        widths.extend(self.hidden.iter().filter(|_| self.kind == Kind::DeepFm).map(|&w| w as f64));
        let weights: f64 = widths.windows(2).map(|pair| pair[0] * pair[1]).sum();
        // A weight and its gradient have a transposed copy each, and there are two moments. An
        // activation has a delta.
        (6.0 * weights + 2.0 * examples as f64 * widths.iter().sum::<f64>())
            * size_of::<f32>() as f64
    }
}

/// One batch, as references into the embedding rows that it uses.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    /// The number of examples, which may be 0.
    pub examples: usize,
    /// The batch's distinct rows in any order, each [`Model::row_width`] long.
    pub rows: &'a [f32],
    /// Positions in `rows`: every example's single fields, and then the members of all bags.
    pub index: &'a [u32],
    /// Where each bag starts among the members, example by example, and where the last one ends.
    /// Not read if the model has no multi fields.
    pub bag_offsets: &'a [usize],
}

/// One dense variable: a layer's weights, as `[inputs, outputs]`, followed by its bias.
#[derive(Clone, Debug)]
pub struct Layer {
    /// Unique within the model.
    pub name: String,
    /// The values before training.
    pub initial: Vec<f32>,
}

/// An architecture and the buffers that its steps reuse. It holds no weights.
///
/// A training step calls [`forward`](Self::forward), [`loss`](Self::loss),
/// [`backward_layer`](Self::backward_layer) for each layer from last to second, and
/// [`backward_first`](Self::backward_first), all with one input. They use the current rayon pool,
/// and panic if a slice does not fit the architecture.
pub struct Model {
    fields: Fields,
    fm: Fm,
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
            fm: Fm::default(),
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
            Some(mlp) => init::perceptron(mlp.widths(), seed),
            None => vec![Layer { name: "bias".to_owned(), initial: vec![0.0] }],
        }
    }

    /// Computes each example's logit. `weights` has one entry for each of [`Self::layers`].
    pub fn forward(&mut self, weights: &[&[f32]], input: &Input<'_>) -> &[f32] {
        let batch = self.fields.pool(input);
        self.logits.clear();
        self.logits.resize(input.examples, 0.0);
        let (fm, mlp, logits) = (&mut self.fm, &mut self.mlp, &mut self.logits);
        // The perceptron starts with work for one thread.
        let (outputs, ()) = rayon::join(
            || mlp.as_mut().map(|mlp| mlp.forward(weights, &batch)),
            || fm.forward(&batch, logits),
        );
        match outputs {
            Some(outputs) => {
                logits.iter_mut().zip(outputs).for_each(|(sum, output)| *sum += output)
            }
            None => logits.iter_mut().for_each(|sum| *sum += weights[0][0]),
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
            let mut fm = self.fm.backward(batch, &self.logit_gradients, gradients);
            match &mut self.mlp {
                Some(mlp) => {
                    mlp.backward_first(&self.logit_gradients, (weights, gradient), &mut fm)
                }
                None => {
                    gradient[0] = self.logit_gradients.iter().sum();
                    fm.by_example(0..batch.examples, &Vec::from_iter(0..batch.fields), &[]);
                }
            }
        });
    }
}
