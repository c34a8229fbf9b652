//! A table's declaration.

use std::path::PathBuf;

use rowferry_kernels::{Distribution, initial_rows, scatter};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128_with_seed};

use crate::budget::WhenFull;
use crate::optimizer::Rule;

/// The most bytes in the name of a table or an optimizer.
pub const NAME_BYTES: usize = 256;
/// The most values in one row.
pub const ROW_WIDTH: usize = 1 << 16;

/// What a table's initial values depend on, besides the id.
pub fn table_key(origin: &str, seed: u64) -> u64 {
    xxh3_64_with_seed(origin.as_bytes(), seed)
}

/// What never changes about a table. `Table` in `proto/rowferry.proto` explains the fields.
#[derive(Clone, Debug)]
pub struct Spec {
    pub name: String,
    /// The name that initial values and the digest go by.
    pub origin: String,
    pub width: usize,
    pub seed: u64,
    pub distribution: Distribution,
    pub rule: Rule,
    pub initial_accumulator: f32,
    pub height: Option<u64>,
    pub min_count: u32,
    pub max_age: Option<u32>,
    pub max_bytes: Option<u64>,
    pub when_full: WhenFull,
    pub spill_dir: Option<PathBuf>,
    pub cap_name: Option<String>,
}

impl Spec {
    /// A table with no bounds, and the seed 0.
    pub fn new(name: &str, width: usize, rule: Rule, distribution: Distribution) -> Self {
        Self {
            name: name.to_owned(),
            origin: name.to_owned(),
            width,
            seed: 0,
            distribution,
            rule,
            initial_accumulator: 0.0,
            height: None,
            min_count: 1,
            max_age: None,
            max_bytes: None,
            when_full: WhenFull::Refuse,
            spill_dir: None,
            cap_name: None,
        }
    }

    /// Refuses what no table can be made from.
    pub fn checked(self) -> Result<Self, String> {
        let found = self.name.len();
        if !(1..=NAME_BYTES).contains(&found) {
            let why = format!("a table's name has {found} bytes, but must have 1 to {NAME_BYTES}");
            return Err(why);
        }
        let refuse = |why: String| Err(format!("table {:?}: {why}", self.name));
        // Counts are kept as f32, and ages are compared as i32.
        let bounds = [
            ("width", Some(self.width as u64), ROW_WIDTH as u64),
            ("height", self.height, u64::MAX),
            ("min_count", Some(self.min_count.into()), 1 << 24),
            ("max_age", self.max_age.map(u64::from), 1 << 30),
            ("max_bytes", self.max_bytes, u64::MAX),
        ];
        for (name, value, most) in bounds {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return refuse(format!("its {name} is {value}, but must be 1 to {most}"));
            }
        }
        let Self { initial_accumulator: accumulator, distribution, .. } = self;
        if !(accumulator >= 0.0 && accumulator.is_finite()) {
            return refuse(format!("its initial accumulator, {accumulator}, must be 0 or more"));
        }
        let is_finite = match distribution {
            Distribution::Constant(value) => value.is_finite(),
            Distribution::Uniform { low, high } => low <= high && (high - low).is_finite(),
            Distribution::Normal { mean, std } => {
                std >= 0.0 && (mean.abs() + 8.0 * std).is_finite()
            }
        };
        if !is_finite {
            return refuse(format!(
                "its initializer, {distribution:?}, must be finite with no negative spread"
            ));
        }
        Ok(self)
    }

    /// Spilling changes no row, so checkpoints know nothing of it.
    pub fn without_spill(self) -> Self {
        if self.when_full != WhenFull::Spill {
            return self;
        }
        Self { max_bytes: None, when_full: WhenFull::Refuse, ..self }
    }

    /// The values of a record: a row's weights, its optimizer state, and its stamp if it has one.
    pub fn stride(&self) -> usize {
        self.width + self.state_width() + usize::from(self.rule.moves_idle_rows())
    }

    pub fn state_width(&self) -> usize {
        self.rule.state_widths(self.width).0
    }

    /// How many values after the weights start at the initial accumulator.
    pub fn accumulators(&self) -> usize {
        self.rule.state_widths(self.width).1
    }

    pub fn key(&self) -> u64 {
        table_key(&self.origin, self.seed)
    }

    /// The initial values of `ids`.
    pub(crate) fn drawn_weights(&self, ids: &[u64]) -> Vec<f32> {
        let mut weights = vec![0.0; ids.len() * self.width];
        initial_rows(self.distribution, self.key(), ids, self.width, &mut weights);
        weights
    }

    /// Records with these weights, fresh optimizer state and this stamp.
    pub(crate) fn fresh_records(&self, weights: &[f32], stamp: usize) -> Vec<f32> {
        let (width, stride) = (self.width, self.stride());
        let mut blank = vec![0.0; stride];
        blank[width..][..self.accumulators()].fill(self.initial_accumulator);
        if self.rule.moves_idle_rows() {
            blank[stride - 1] = stamp as f32;
        }
        let mut records = blank.repeat(weights.len() / width);
        let places: Vec<u32> = (0..(weights.len() / width) as u32).collect();
        scatter(weights, width, &places, stride, &mut records);
        records
    }

    /// The hash of some rows. The wrapping sum over all rows is the table's digest.
    pub fn digest(&self, ids: &[u64], weights: &[f32]) -> u128 {
        let name = xxh3_64(self.origin.as_bytes());
        let hash = |(id, row)| xxh3_128_with_seed(bytemuck::cast_slice(row), name ^ id);
        ids.iter().copied().zip(weights.chunks(self.width)).map(hash).fold(0, u128::wrapping_add)
    }

    /// The first fact in which `other` differs, as it is here and as it is there.
    pub fn difference(&self, other: &Self) -> Option<(String, String)> {
        let limit = |name: &str, value: Option<u64>| {
            value.map_or(format!("no {name}"), |n| format!("{name} {n}"))
        };
        let facts = |spec: &Self| {
            [
                format!("width {}", spec.width),
                spec.rule.label().to_owned(),
                format!("the initial values of {:?}", spec.origin),
                format!("seed {}", spec.seed),
                format!("initializer {:?}", spec.distribution),
                format!("initial accumulator {}", spec.initial_accumulator),
                limit("height", spec.height),
                format!("min_count {}", spec.min_count),
                limit("max_age", spec.max_age.map(u64::from)),
                if spec.max_bytes.is_some() { "a memory cap" } else { "no memory cap" }.to_owned(),
                format!("{:?} when full", spec.when_full),
            ]
        };
        facts(self).into_iter().zip(facts(other)).find(|(here, there)| here != there)
    }
}
