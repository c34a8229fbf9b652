//! Random batches, and one whole step of a model over them.

use rowferry_ctr::model::{self, Architecture, Input, Kind, Model, Norm, Training, cross_entropy};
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
    pub norm: Norm,
    pub dropout: f32,
}

/// Three tiles of examples, with every size off the vector widths.
pub const ODD: Shape = Shape {
    kind: Kind::DeepFm,
    examples: 613,
    cardinalities: MIXED,
    multi_fields: 2,
    dim: 21,
    hidden: &[83, 19],
    norm: Norm::None,
    dropout: 0.0,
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
    pub weights: Vec<f32>,
    pub first_place: u64,
}

/// Everything that a step computes.
#[derive(Deserialize)]
pub struct Outcome {
    pub logits: Vec<f32>,
    /// Those of the same examples where they are only scored.
    pub scored: Vec<f32>,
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
    pub fn model(&self) -> Box<dyn Model> {
        model::build(&self.architecture())
    }

    fn architecture(&self) -> Architecture {
        Architecture {
            kind: self.kind,
            single_fields: self.cardinalities.len(),
            multi_fields: self.multi_fields,
            dim: self.dim,
            hidden: self.hidden.to_vec(),
            norm: self.norm,
            dropout: self.dropout,
            starts_silent: false,
            cross_layers: 2,
        }
    }

    /// All fields draw from one table, so they share its first rows, and some rows go unused.
    pub fn case(&self, seed: u64) -> Case {
        const BAG_IDS: u32 = 60;
        let row_width = self.architecture().row_width();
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
        let rows = (0..height * row_width).map(|_| random.below(601) as f32 / 1e3 - 0.3);
        let rows = rows.collect();
        // Larger than at the start of training, so that the perceptron weighs as much as the rest.
        let enlarge = |(at, value): (usize, &f32)| 3.0 * value + 0.01 * (1 + at % 7) as f32;
        let variables = self.model().variables(seed, -0.2);
        Case {
            layers: variables
                .iter()
                .map(|it| it.initial.iter().enumerate().map(enlarge).collect())
                .collect(),
            row_width,
            rows,
            index,
            bag_offsets,
            labels: (0..self.examples).map(|_| f32::from(random.below(4) == 0)).collect(),
            weights: (0..self.examples).map(|at| [1.0, 2.0, 0.0, 1.0][at % 4]).collect(),
            first_place: 0,
        }
    }
}

impl Case {
    /// Layer gradients start as NaN, so a value that the model fails to overwrite shows.
    pub fn step(&self, model: &mut Box<dyn Model>) -> Outcome {
        self.step_among(model, &|_| {})
    }

    pub fn step_among(
        &self,
        model: &mut Box<dyn Model>,
        allreduce: &(dyn Fn(&mut [f64]) + Sync),
    ) -> Outcome {
        let Case { layers, rows, index, bag_offsets, labels, weights, first_place, .. } = self;
        let mut input = Input { examples: labels.len(), rows, index, bag_offsets, training: None };
        let values: Vec<&[f32]> = layers.iter().map(Vec::as_slice).collect();
        let scored = model.forward(&values, &input).to_vec();
        input.training = Some(Training { weights, seed: 7, first_place: *first_place, allreduce });
        let logits = model.forward(&values, &input).to_vec();
        let mut errors = vec![0.0; logits.len()];
        let mut outcome = Outcome {
            loss: cross_entropy(&logits, labels, weights, &mut errors),
            logits,
            scored,
            layer_gradients: layers.iter().map(|layer| vec![f32::NAN; layer.len()]).collect(),
            row_gradients: vec![0.0; rows.len()],
        };
        let Outcome { layer_gradients, row_gradients, .. } = &mut outcome;
        for (layer, gradient) in layer_gradients.iter_mut().enumerate().skip(1).rev() {
            model.backward(layer, &input, &errors, values[layer], gradient);
        }
        model.backward_first(&input, &errors, values[0], &mut layer_gradients[0], row_gradients);
        outcome
    }
}

impl Outcome {
    /// Every result, under a name for messages.
    pub fn parts(&self) -> Vec<(String, &[f32])> {
        let mut parts = vec![
            ("logits".to_owned(), &self.logits[..]),
            ("scored logits".to_owned(), &self.scored[..]),
            ("loss".to_owned(), std::slice::from_ref(&self.loss)),
            ("row gradients".to_owned(), &self.row_gradients[..]),
        ];
        let layers = self.layer_gradients.iter().enumerate();
        parts
            .extend(layers.map(|(layer, values)| (format!("layer {layer} gradient"), &values[..])));
        parts
    }
}
