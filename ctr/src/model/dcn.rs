//! DCN-V2 in its parallel form (Wang et al., 2021), with linear terms: the logit is the sum of those,
//! of a perceptron and of a cross network. The perceptron's variables come first.

use rowferry_kernels::nn::FmBackward;

use super::architecture::Architecture;
use super::cross::CrossNetwork;
use super::fields::Fields;
use super::interface::{Input, Model, Tensor, Variable};
use super::mlp::Mlp;

pub struct DcnV2 {
    fields: Fields,
    mlp: Mlp,
    cross: CrossNetwork,
    logits: Vec<f32>,
}

impl DcnV2 {
    pub fn new(architecture: &Architecture) -> DcnV2 {
        DcnV2 {
            fields: Fields::new(architecture),
            mlp: Mlp::new(architecture),
            cross: CrossNetwork::new(architecture.inputs(), architecture.cross_layers),
            logits: Vec::new(),
        }
    }
}

impl Model for DcnV2 {
    fn variables(&self, seed: u64, base_logit: f32) -> Vec<Variable> {
        [self.mlp.variables(seed, base_logit), self.cross.variables(seed)].concat()
    }

    fn forward(&mut self, variables: &[&[f32]], input: &Input<'_>) -> &[f32] {
        let (of_mlp, of_cross) = variables.split_at(self.mlp.variable_count());
        let batch = self.fields.pool(input);
        let deep = self.mlp.forward(of_mlp, &batch, input);
        let crossed = self.cross.forward(of_cross, &batch);
        let logit = |example| batch.linear_terms(example) + deep[example] + crossed[example];
        self.logits = (0..input.examples).map(logit).collect();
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
        match variable.checked_sub(self.mlp.variable_count()) {
            Some(layer) => self.cross.backward(layer, logit_gradients, values, gradient),
            None => self.mlp.backward(variable, input, logit_gradients, values, gradient),
        }
    }

    fn backward_first(
        &mut self,
        input: &Input<'_>,
        logit_gradients: &[f32],
        values: &[f32],
        gradient: &mut [f32],
        row_gradients: &mut [f32],
    ) {
        self.fields.backward(input, row_gradients, |batch, mut gradients| {
            self.cross.backward_rows(batch, &mut gradients);
            let sums = &vec![0.0; batch.examples * batch.dim];
            let mut terms =
                FmBackward { batch, has_pairs: false, sums, logit_gradients, gradients };
            self.mlp.backward_first(input, values, gradient, &mut terms);
        });
    }

    fn tensors(&self, variables: &[&[f32]]) -> Vec<Tensor> {
        let (of_mlp, of_cross) = variables.split_at(self.mlp.variable_count());
        [self.mlp.tensors(of_mlp), self.cross.tensors(of_cross)].concat()
    }
}
