//! What training and scoring know of a model.

/// The buffers that a model's steps reuse. It holds no weights.
///
/// A training step calls [`forward`](Self::forward), then [`backward`](Self::backward) for each
/// variable from the last to the second, and then [`backward_first`](Self::backward_first), all with
/// one input. Inside `Executor::install` they use the executor's threads. They panic if a slice does
/// not fit the architecture.
pub trait Model: Send {
    /// The dense variables, of which there is at least one. The logits start near `base_logit`.
    fn variables(&self, seed: u64, base_logit: f32) -> Vec<Variable>;

    /// Computes each example's logit from the values of all variables.
    fn forward(&mut self, variables: &[&[f32]], input: &Input<'_>) -> &[f32];

    /// Overwrites the `gradient` of a variable that has these `values`.
    fn backward(
        &mut self,
        variable: usize,
        input: &Input<'_>,
        logit_gradients: &[f32],
        values: &[f32],
        gradient: &mut [f32],
    );

    /// Does the same for the first variable, and adds to `row_gradients` the gradient of
    /// `input.rows`, summed over all uses of a row.
    fn backward_first(
        &mut self,
        input: &Input<'_>,
        logit_gradients: &[f32],
        values: &[f32],
        gradient: &mut [f32],
        row_gradients: &mut [f32],
    );

    /// The variables as other tools need them to score. docs/models.md has the names.
    fn tensors(&self, variables: &[&[f32]]) -> Vec<Tensor>;
}

/// One worker's part of a batch, as references into the embedding rows that it uses.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    /// The number of examples, which may be 0.
    pub examples: usize,
    /// The batch's distinct rows in any order, each of the architecture's `row_width`.
    pub rows: &'a [f32],
    /// Positions in `rows`: every example's single fields, and then the members of all bags.
    pub index: &'a [u32],
    /// Where each bag starts among the members, example by example, and where the last one ends.
    /// Not read if the model has no multi fields.
    pub bag_offsets: &'a [usize],
    /// Absent where the examples are only scored. Then no logit depends on the other examples.
    pub training: Option<Training<'a>>,
}

/// What makes a step the same however its batch is divided among the workers.
#[derive(Clone, Copy)]
pub struct Training<'a> {
    /// How much each example counts.
    pub weights: &'a [f32],
    /// Differs from step to step, and is the same on all workers.
    pub seed: u64,
    /// How many examples of the global batch come before this worker's.
    pub first_place: u64,
    /// Replaces values with their sums over all workers.
    pub allreduce: &'a (dyn Fn(&mut [f64]) + Sync),
}

#[derive(Clone, Debug)]
pub struct Variable {
    /// Unique within the model.
    pub name: String,
    pub role: Role,
    pub initial: Vec<f32>,
}

/// How a variable follows its gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// By the optimizer.
    Weights,
    /// Its "gradient" is the change to subtract.
    Statistics,
}

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

impl Tensor {
    pub(super) fn vector(name: String, values: &[f32]) -> Tensor {
        Tensor { name, shape: vec![values.len()], values: values.to_vec() }
    }
}
