//! Between the protocol's messages and the plain types of `rowferry_table`.

use rowferry_kernels::Distribution;
use rowferry_table::{self as table, Spec};

use crate::proto::{self, Layer, Optimizer, Position, RowFile, Rule, WhenFull, initializer};

impl From<Rule> for table::Rule {
    fn from(rule: Rule) -> Self {
        match rule {
            Rule::None => Self::None,
            Rule::Sgd => Self::Sgd,
            Rule::Adagrad => Self::Adagrad,
            Rule::RowwiseAdagrad => Self::RowwiseAdagrad,
            Rule::SparseAdam => Self::SparseAdam,
            Rule::Ftrl => Self::Ftrl,
            Rule::DecayingSgd => Self::DecayingSgd,
            Rule::Momentum => Self::Momentum,
            Rule::Adam => Self::Adam,
        }
    }
}

impl Rule {
    pub fn label(self) -> &'static str {
        table::Rule::from(self).label()
    }

    /// The largest gradient that this rule takes. A sum of squares must not overflow.
    pub fn largest_gradient(self) -> f32 {
        if matches!(self, Self::Sgd | Self::DecayingSgd) { f32::MAX } else { 1e15 }
    }
}

impl From<Optimizer> for table::Optimizer {
    fn from(optimizer: Optimizer) -> Self {
        let Optimizer { lr, eps, lr_decay, beta1, beta2, l1, l2, beta, .. } = optimizer;
        let Optimizer { weight_decay, is_decoupled, momentum, dampening, is_nesterov, .. } =
            optimizer;
        Self {
            rule: optimizer.rule().into(),
            lr,
            eps,
            lr_decay,
            beta1,
            beta2,
            l1,
            l2,
            beta,
            weight_decay,
            is_decoupled,
            momentum,
            dampening,
            is_nesterov,
        }
    }
}

pub fn check_optimizer(optimizer: &Optimizer) -> Result<(), String> {
    table::Optimizer::from(*optimizer).check()
}

impl proto::Norms {
    pub(crate) fn of(table: &str, partitions: &[table::Norms]) -> Self {
        let used = || partitions.iter().filter(|norms| norms.magnitudes != 0.0);
        Self {
            table: table.to_owned(),
            magnitudes: used().map(|norms| norms.magnitudes).collect(),
            squares: used().map(|norms| norms.squares).collect(),
            largest: used().fold(0.0, |largest, norms| norms.largest.max(largest)),
        }
    }

    /// Adds these to the sums of the shards before.
    pub(crate) fn add_to(&self, sums: &mut table::Norms) {
        for (&magnitudes, &squares) in self.magnitudes.iter().zip(&self.squares) {
            sums.add(table::Norms { magnitudes, squares, largest: self.largest });
        }
    }
}

impl From<WhenFull> for table::WhenFull {
    fn from(when_full: WhenFull) -> Self {
        match when_full {
            WhenFull::Refuse => Self::Refuse,
            WhenFull::Evict => Self::Evict,
            WhenFull::Spill => Self::Spill,
        }
    }
}

/// A limit on the memory of a shard's rows, their optimizer state, counts and indexes.
#[derive(Clone, Copy, Debug)]
pub struct MemoryCap {
    pub bytes: u64,
    pub when_full: WhenFull,
}

impl From<MemoryCap> for table::MemoryCap {
    fn from(cap: MemoryCap) -> Self {
        Self { bytes: cap.bytes, when_full: cap.when_full.into() }
    }
}

impl proto::Table {
    /// The name that initial values and the digest go by.
    pub fn origin(&self) -> &str {
        if self.origin.is_empty() { &self.name } else { &self.origin }
    }

    /// The values of optimizer state that each row has.
    pub fn state_width(&self) -> usize {
        table::Rule::from(self.rule()).state_widths(self.width as usize).0
    }

    /// Spilling changes no row, so checkpoints know nothing of it.
    pub fn without_spill(mut self) -> Self {
        if self.when_full() == WhenFull::Spill {
            self.max_bytes = None;
            self.set_when_full(WhenFull::Refuse);
        }
        Self { spill_dir: String::new(), cap_name: String::new(), ..self }
    }

    pub fn to_spec(&self) -> Result<Spec, String> {
        use initializer::Distribution::{Constant, Normal, Uniform};
        let distribution = match self.initializer.unwrap_or_default().distribution {
            None => Distribution::Constant(0.0),
            Some(Constant(value)) => Distribution::Constant(value),
            Some(Uniform(it)) => Distribution::Uniform { low: it.low, high: it.high },
            Some(Normal(it)) => Distribution::Normal { mean: it.mean, std: it.std },
        };
        let spec = Spec {
            name: self.name.clone(),
            origin: self.origin().to_owned(),
            width: self.width as usize,
            seed: self.seed,
            distribution,
            rule: self.rule().into(),
            initial_accumulator: self.initial_accumulator,
            height: self.height,
            min_count: self.min_count.max(1),
            max_age: self.max_age,
            max_bytes: self.max_bytes,
            when_full: self.when_full().into(),
            spill_dir: (!self.spill_dir.is_empty()).then(|| self.spill_dir.clone().into()),
            cap_name: (!self.cap_name.is_empty()).then(|| self.cap_name.clone()),
        };
        let spec = spec.checked()?;
        // The getters above read an unknown value as the default.
        let unknown = |error| format!("table {:?}: {error}", self.name);
        Rule::try_from(self.rule).and(WhenFull::try_from(self.when_full)).map_err(unknown)?;
        Ok(spec)
    }
}

impl From<table::DiskUsage> for proto::DiskUsage {
    fn from(usage: table::DiskUsage) -> Self {
        let table::DiskUsage {
            memory_bytes,
            file_bytes,
            lookups,
            misses,
            read_bytes,
            written_bytes,
            wait_seconds,
        } = usage;
        Self { memory_bytes, file_bytes, lookups, misses, read_bytes, written_bytes, wait_seconds }
    }
}

impl From<RowFile> for table::RowFile {
    fn from(file: RowFile) -> Self {
        let Position { shard, shards } = file.position.unwrap_or_default();
        let RowFile { table, name, bytes, head_bytes, head_checksum, rows, steps, .. } = file;
        Self { table, name, shard, shards, bytes, head_bytes, head_checksum, rows, steps }
    }
}

impl From<table::RowFile> for RowFile {
    fn from(file: table::RowFile) -> Self {
        let position = Some(Position { shard: file.shard, shards: file.shards });
        let table::RowFile { table, name, bytes, head_bytes, head_checksum, rows, steps, .. } =
            file;
        Self { table, name, position, bytes, head_bytes, head_checksum, rows, steps }
    }
}

impl From<Layer> for table::Layer {
    fn from(Layer { folder, files }: Layer) -> Self {
        Self { folder, files: files.into_iter().map(Into::into).collect() }
    }
}

impl From<table::Layer> for Layer {
    fn from(table::Layer { folder, files }: table::Layer) -> Self {
        Self { folder, files: files.into_iter().map(Into::into).collect() }
    }
}
