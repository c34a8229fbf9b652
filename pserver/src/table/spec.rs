//! A table's declaration, checked.

use rowferry_kernels::Distribution;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::limits;
use crate::proto::initializer::Distribution as Declared;
use crate::proto::{self, Rule};

/// What never changes about a table.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    pub declared: proto::Table,
    pub width: usize,
    /// A row's weights and optimizer state lie side by side, and take this many values.
    pub stride: usize,
    /// How many values after the weights start at the initial accumulator.
    pub accumulators: usize,
    pub distribution: Distribution,
    /// Stands for the seed and the name in a row's initial value.
    pub key: u64,
}

impl Spec {
    pub(crate) fn new(declared: proto::Table) -> Result<Self, String> {
        let (name, width) = (&declared.name, declared.width as usize);
        if !(1..=limits::NAME_BYTES).contains(&name.len()) {
            let (found, most) = (name.len(), limits::NAME_BYTES);
            return Err(format!("a table's name has {found} bytes, but must have 1 to {most}"));
        }
        let refuse = |why: String| format!("table {name:?}: {why}");
        if !(1..=limits::ROW_WIDTH).contains(&width) {
            let most = limits::ROW_WIDTH;
            return Err(refuse(format!("its width is {width}, but must be 1 to {most}")));
        }
        let rule = Rule::try_from(declared.rule).map_err(|error| refuse(error.to_string()))?;
        let accumulator = declared.initial_accumulator;
        if !(accumulator >= 0.0 && accumulator.is_finite()) {
            return Err(refuse(format!(
                "its initial accumulator, {accumulator}, must be 0 or more"
            )));
        }
        check_bounds(&declared).map_err(refuse)?;
        let (state, accumulators) = rule.state_widths(width);
        Ok(Self {
            width,
            stride: width + state,
            accumulators,
            distribution: distribution(&declared).map_err(refuse)?,
            key: xxh3_64_with_seed(declared.origin().as_bytes(), declared.seed),
            declared,
        })
    }

    /// The same table with no optimizer.
    pub(crate) fn frozen(&self) -> Self {
        let declared = proto::Table {
            rule: Rule::None.into(),
            initial_accumulator: 0.0,
            ..self.declared.clone()
        };
        Self { declared, stride: self.width, accumulators: 0, ..*self }
    }

    pub(crate) fn name(&self) -> &str {
        &self.declared.name
    }

    /// The first fact in which `other` differs, as it is here and as it is there.
    pub(crate) fn difference(&self, other: &Self) -> Option<(String, String)> {
        let facts = |spec: &Self| {
            let proto::Table { height, min_count, max_age, max_bytes, .. } = spec.declared;
            let limit = |name: &str, value: Option<u64>| {
                value.map_or(format!("no {name}"), |n| format!("{name} {n}"))
            };
            [
                format!("width {}", spec.width),
                spec.declared.rule().label().to_owned(),
                format!("the initial values of {:?}", spec.declared.origin()),
                format!("seed {}", spec.declared.seed),
                format!("initializer {:?}", spec.distribution),
                format!("initial accumulator {}", spec.declared.initial_accumulator),
                limit("height", height),
                format!("min_count {}", min_count.max(1)),
                limit("max_age", max_age.map(u64::from)),
                if max_bytes.is_some() { "a memory cap" } else { "no memory cap" }.to_owned(),
                format!("{:?} when full", spec.declared.when_full()),
            ]
        };
        facts(self).into_iter().zip(facts(other)).find(|(here, there)| here != there)
    }
}

impl proto::Table {
    /// The name that initial values and the digest go by.
    pub fn origin(&self) -> &str {
        if self.origin.is_empty() { &self.name } else { &self.origin }
    }
}

fn check_bounds(table: &proto::Table) -> Result<(), String> {
    proto::WhenFull::try_from(table.when_full).map_err(|error| error.to_string())?;
    // Counts are kept as f32, and ages are compared as i32.
    let bounds = [
        ("height", table.height, u64::MAX),
        ("min_count", Some(table.min_count.max(1).into()), 1 << 24),
        ("max_age", table.max_age.map(u64::from), 1 << 30),
        ("max_bytes", table.max_bytes, u64::MAX),
    ];
    for (name, value, most) in bounds {
        if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
            return Err(format!("its {name} is {value}, but must be 1 to {most}"));
        }
    }
    Ok(())
}

fn distribution(table: &proto::Table) -> Result<Distribution, String> {
    match table.initializer.and_then(|initializer| initializer.distribution) {
        None => Ok(Distribution::Constant(0.0)),
        Some(Declared::Constant(value)) if value.is_finite() => Ok(Distribution::Constant(value)),
        Some(Declared::Uniform(u)) if u.low <= u.high && (u.high - u.low).is_finite() => {
            Ok(Distribution::Uniform { low: u.low, high: u.high })
        }
        Some(Declared::Normal(n)) if n.std >= 0.0 && (n.mean.abs() + 8.0 * n.std).is_finite() => {
            Ok(Distribution::Normal { mean: n.mean, std: n.std })
        }
        Some(other) => {
            Err(format!("its initializer, {other:?}, must be finite with no negative spread"))
        }
    }
}
