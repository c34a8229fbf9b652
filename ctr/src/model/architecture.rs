//! The kind and the sizes of a model.

use serde::{Deserialize, Serialize};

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

#[derive(Clone, Debug)]
pub struct Architecture {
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
        if self.kind == Kind::DeepFm {
            widths.extend(self.hidden.iter().map(|&width| width as f64));
        }
        let weights: f64 = widths.windows(2).map(|pair| pair[0] * pair[1]).sum();
        // A weight and its gradient have a transposed copy each, and there are two moments. An
        // activation has a delta.
        (6.0 * weights + 2.0 * examples as f64 * widths.iter().sum::<f64>())
            * size_of::<f32>() as f64
    }
}
