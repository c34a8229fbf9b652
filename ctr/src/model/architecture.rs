//! The kind and the sizes of a model.

use serde::{Deserialize, Serialize};

/// Which terms make up the logit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Linear terms, pairwise terms and a multi-layer perceptron.
    DeepFm,
    /// Linear terms, a cross network and a multi-layer perceptron.
    DcnV2,
    /// Linear terms, pairwise terms and a bias.
    Fm,
    /// Linear terms and a bias.
    Lr,
}

impl Kind {
    pub fn has_perceptron(self) -> bool {
        matches!(self, Kind::DeepFm | Kind::DcnV2)
    }
}

/// What comes between a hidden layer's sum and its ReLU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Norm {
    /// Over the global batch.
    Batch,
    Layer,
    #[default]
    None,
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
    /// These three are of the perceptron's hidden layers.
    pub hidden: Vec<usize>,
    pub norm: Norm,
    pub dropout: f32,
    /// Whether its last layer starts at zero, so that it adds no noise to the first steps.
    pub starts_silent: bool,
    /// Only [`Kind::DcnV2`] has any.
    pub cross_layers: usize,
}

impl Architecture {
    /// The length of an embedding row: the linear term, and then the vector.
    pub fn row_width(&self) -> usize {
        if self.kind == Kind::Lr { 1 } else { 1 + self.dim }
    }

    /// The length of all fields' vectors side by side.
    pub fn inputs(&self) -> usize {
        (self.single_fields + self.multi_fields) * (self.row_width() - 1)
    }

    /// About the memory that training takes with batches of `examples`, without the table.
    pub fn training_bytes(&self, examples: u64) -> f64 {
        let inputs = self.inputs() as f64;
        let mut widths = vec![inputs];
        if self.kind.has_perceptron() {
            widths.extend(self.hidden.iter().map(|&width| width as f64));
        }
        let mut weights: f64 = widths.windows(2).map(|pair| pair[0] * pair[1]).sum();
        // An activation has a delta, and perhaps a normalized value.
        let copies = if self.norm == Norm::None { 2.0 } else { 3.0 };
        let mut activations = 2.0 * inputs + copies * widths[1..].iter().sum::<f64>();
        if self.kind == Kind::DcnV2 {
            weights += self.cross_layers as f64 * inputs * inputs;
            activations += (2 * self.cross_layers + 3) as f64 * inputs;
        }
        // A weight and its gradient have a transposed copy each, and there are two moments.
        (6.0 * weights + examples as f64 * activations) * size_of::<f32>() as f64
    }
}
