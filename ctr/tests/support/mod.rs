//! Random batches, and one whole step of a model over them.

use rowferry_ctr::model::{Architecture, Input, Kind, Model};
use serde::{Deserialize, Serialize};

/// Distinct ids by field: some few enough to be grouped by the first layer, some too many.
pub const MIXED: &[u32] = &[3, 5000, 1, 40, 7, 900, 12, 2];

/// A description of a model and its batch.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub kind: Kind,
    pub examples: usize,
    pub cardinalities: &'static [u32],
    pub multi_fields: usize,
    pub dim: usize,
    pub hidden: &'static [usize],
}

/// Three tiles of examples, with every size off the vector widths.
pub const ODD: Shape = Shape {
    kind: Kind::DeepFm,
    examples: 613,
    cardinalities: MIXED,
    multi_fields: 2,
    dim: 21,
    hidden: &[83, 19],
};

/// Everything that a step reads.
#[derive(Clone, Serialize)]
pub struct Case {
    pub layers: Vec<Vec<f32>>,
    pub row_width: usize,
    pub rows: Vec<f32>,
    pub index: Vec<u32>,
    pub bag_offsets: Vec<usize>,
    pub labels: Vec<f32>,
}

/// Everything that a step computes.
#[derive(Deserialize)]
pub struct Outcome {
    pub logits: Vec<f32>,
    pub loss: f32,
    pub layer_gradients: Vec<Vec<f32>>,
    pub row_gradients: Vec<f32>,
}

struct Random(u64);

impl Random {
    fn below(&mut self, bound: u32) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (((self.0 >> 32) * u64::from(bound)) >> 32) as u32
    }
}

impl Shape {
    pub fn model(&self) -> Model {
        Model::new(Architecture {
            kind: self.kind,
            single_fields: self.cardinalities.len(),
            multi_fields: self.multi_fields,
            dim: self.dim,
            hidden: self.hidden.to_vec(),
        })
    }

    /// All fields draw from one table, so they share its first rows, and some rows go unused.
    pub fn case(&self, seed: u64) -> Case {
        const BAG_IDS: u32 = 60;
        let model = self.model();
        let mut random = Random(seed);
        let mut index = Vec::new();
        for _ in 0..self.examples {
            index.extend(self.cardinalities.iter().map(|&ids| random.below(ids)));
        }
        let mut bag_offsets = vec![0];
        for bag in 0..self.examples * self.multi_fields {
            let members = random.below(5);
            index.extend((0..members).map(|_| random.below(BAG_IDS)));
            bag_offsets.push(bag_offsets[bag] + members as usize);
        }
        let height = index.iter().max().map_or(0, |&last| last as usize + 1);
        let rows = (0..height * model.row_width()).map(|_| random.below(601) as f32 / 1e3 - 0.3);
        let rows = rows.collect();
        // Larger than at the start of training, so that the perceptron weighs as much as the rest.
        let enlarge = |values: Vec<f32>| values.iter().map(|value| 3.0 * value + 0.01).collect();
        Case {
            layers: model.layers(seed).into_iter().map(|layer| enlarge(layer.initial)).collect(),
            row_width: model.row_width(),
            rows,
            index,
            bag_offsets,
            labels: (0..self.examples).map(|_| f32::from(random.below(4) == 0)).collect(),
        }
    }
}

impl Case {
    /// Layer gradients start as NaN, so a value that the model fails to overwrite shows.
    pub fn step(&self, model: &mut Model) -> Outcome {
        let Case { layers, rows, index, bag_offsets, labels, .. } = self;
        let input = Input { examples: labels.len(), rows, index, bag_offsets };
        let weights: Vec<&[f32]> = layers.iter().map(Vec::as_slice).collect();
        let mut outcome = Outcome {
            logits: model.forward(&weights, &input).to_vec(),
            loss: model.loss(labels, &vec![1.0; labels.len()]),
            layer_gradients: layers.iter().map(|layer| vec![f32::NAN; layer.len()]).collect(),
            row_gradients: vec![0.0; rows.len()],
        };
        let Outcome { layer_gradients, row_gradients, .. } = &mut outcome;
        for (layer, gradient) in layer_gradients.iter_mut().enumerate().skip(1).rev() {
            model.backward_layer(layer, weights[layer], gradient);
        }
        model.backward_first(&input, weights[0], &mut layer_gradients[0], row_gradients);
        outcome
    }
}

impl Outcome {
    /// Every result, under a name for messages.
    pub fn parts(&self) -> Vec<(String, &[f32])> {
        let mut parts = vec![
            ("logits".to_owned(), &self.logits[..]),
            ("loss".to_owned(), std::slice::from_ref(&self.loss)),
            ("row gradients".to_owned(), &self.row_gradients[..]),
        ];
        let layers = self.layer_gradients.iter().enumerate();
        parts
            .extend(layers.map(|(layer, values)| (format!("layer {layer} gradient"), &values[..])));
        parts
    }
}
