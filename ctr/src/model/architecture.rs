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

#[derive(Clone, Debug, PartialEq)]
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

    /// The width of the perceptron's input, and then of each hidden layer.
    fn widths(&self) -> Vec<f64> {
        let hidden = if self.kind.has_perceptron() { &self.hidden[..] } else { &[] };
        [self.inputs()].iter().chain(hidden).map(|&width| width as f64).collect()
    }

    fn crossings(&self) -> Option<f64> {
        (self.kind == Kind::DcnV2).then_some(self.cross_layers as f64)
    }

    /// The values in the weight matrices of the hidden and the cross layers.
    pub fn dense_weights(&self) -> f64 {
        let widths = self.widths();
        let hidden: f64 = widths.windows(2).map(|pair| pair[0] * pair[1]).sum();
        hidden + self.crossings().unwrap_or(0.0) * widths[0] * widths[0]
    }

    /// The values that a training step keeps for each example.
    fn activations(&self) -> f64 {
        let widths = self.widths();
        // An activation has a delta, and perhaps a normalized value.
        let copies = if self.norm == Norm::None { 2.0 } else { 3.0 };
        let crossed = self.crossings().map_or(0.0, |layers| 2.0 * layers + 3.0);
        (2.0 + crossed) * widths[0] + copies * widths[1..].iter().sum::<f64>()
    }

    /// About the memory that training takes with batches of `examples`, without the table.
    pub fn training_bytes(&self, examples: u64) -> f64 {
        // A weight and its gradient have a transposed copy each, and there are two moments.
        (6.0 * self.dense_weights() + examples as f64 * self.activations())
            * size_of::<f32>() as f64
    }

    /// So many that the buffers stay within some tens of megabytes.
    pub fn examples_to_score_at_once(&self) -> usize {
        ((f64::from(1 << 24) / self.activations().max(1.0)) as usize).clamp(1, 2048)
    }
}
