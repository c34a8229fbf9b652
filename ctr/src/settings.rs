//! The flags that decide a model and its steps, and their defaults.

use rowferry_dataset::Dataset;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::model::{Kind, Norm};

/// Fewer examples say too little about a unit's mean and variance.
const MIN_NORMALIZED_BATCH: usize = 16;

/// What the first release lacked is absent from its files, and then off.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub model: Kind,
    pub dim: usize,
    pub hidden: Vec<usize>,
    #[serde(default)]
    pub cross_layers: usize,
    #[serde(default)]
    pub norm: Norm,
    #[serde(default)]
    pub dropout: f64,
    #[serde(default)]
    pub l2: f64,
    /// Over all workers.
    pub batch: usize,
    pub seed: u64,
    /// Adagrad's rate, on rows.
    pub row_lr: f64,
    /// Adagrad's `eps` times the batch. An id's first steps are shorter, the less its examples weigh
    /// against this.
    #[serde(default)]
    pub row_damping: f64,
    /// Adam's rate, on dense weights.
    pub dense_lr: f64,
    pub min_count: u32,
    pub max_age: Option<u32>,
    /// In bytes.
    pub max_memory: Option<u64>,
    /// Whether rows are evicted at `max_memory`.
    pub evicts: bool,
}

/// The settings that the user has given.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    pub model: Option<Kind>,
    pub dim: Option<usize>,
    pub hidden: Option<Vec<usize>>,
    pub cross_layers: Option<usize>,
    pub norm: Option<Norm>,
    pub dropout: Option<f64>,
    pub l2: Option<f64>,
    pub batch: Option<usize>,
    pub seed: Option<u64>,
    pub row_lr: Option<f64>,
    pub dense_lr: Option<f64>,
    pub min_count: Option<u32>,
    pub max_age: Option<u32>,
    /// With whether rows are then evicted.
    pub max_memory: Option<(u64, bool)>,
}

impl Choices {
    /// `base`, but for what was given.
    pub fn over(&self, base: Settings) -> Settings {
        Settings {
            model: self.model.unwrap_or(base.model),
            dim: self.dim.unwrap_or(base.dim),
            hidden: self.hidden.clone().unwrap_or(base.hidden),
            cross_layers: self.cross_layers.unwrap_or(base.cross_layers),
            norm: self.norm.unwrap_or(base.norm),
            dropout: self.dropout.unwrap_or(base.dropout),
            l2: self.l2.unwrap_or(base.l2),
            batch: self.batch.unwrap_or(base.batch),
            seed: self.seed.unwrap_or(base.seed),
            row_lr: self.row_lr.unwrap_or(base.row_lr),
            row_damping: base.row_damping,
            dense_lr: self.dense_lr.unwrap_or(base.dense_lr),
            min_count: self.min_count.unwrap_or(base.min_count),
            max_age: self.max_age.or(base.max_age),
            max_memory: self.max_memory.map(|(bytes, _)| bytes).or(base.max_memory),
            evicts: self.max_memory.map_or(base.evicts, |(_, evicts)| evicts),
        }
    }

    /// The flags that were given to turn on what this model does not have.
    pub(crate) fn without_effect(&self, settings: &Settings) -> Vec<&'static str> {
        let given = [
            ("--cross-layers", self.cross_layers.is_some_and(|layers| layers > 0)),
            ("--norm", self.norm.is_some_and(|norm| norm != Norm::None)),
            ("--dropout", self.dropout.is_some_and(|share| share > 0.0)),
        ];
        let used = settings.flags_in_effect();
        let is_idle = |&(flag, is_on): &(&str, bool)| is_on && used.iter().all(|it| it.0 != flag);
        given.into_iter().filter(is_idle).map(|(flag, _)| flag).collect()
    }

    /// With the defaults for a new model of this `data`. docs/training.md gives their reasons.
    pub fn for_data(&self, data: &Dataset) -> Settings {
        let rows = data.train_rows();
        let model = self.model.unwrap_or(Kind::DeepFm);
        let batch =
            ((2 * rows).isqrt().next_power_of_two() as usize).clamp(MIN_NORMALIZED_BATCH, 4096);
        let can_normalize = self.batch.unwrap_or(batch) >= MIN_NORMALIZED_BATCH;
        // A step moves the rows of all fields at once, and their products add up.
        let thousandths = (90.0 / (data.fields().len() as f64).sqrt()).round().clamp(2.0, 40.0);
        self.over(Settings {
            hidden: match rows {
                ..150_000 => vec![256],
                150_000..1_000_000 => vec![256, 128],
                _ => vec![400, 400],
            },
            cross_layers: if model == Kind::DcnV2 { 2 } else { 0 },
            norm: if model.has_perceptron() && can_normalize { Norm::Batch } else { Norm::None },
            dropout: if model.has_perceptron() { 0.1 } else { 0.0 },
            batch,
            row_lr: if model == Kind::Lr { 0.1 } else { thousandths / 1000.0 },
            row_damping: if model == Kind::Lr { 1.0 } else { 0.25 },
            ..Settings::of_first_release()
        })
    }
}

impl Settings {
    /// The defaults that its checkpoints were made with.
    pub(crate) fn of_first_release() -> Settings {
        Settings {
            model: Kind::DeepFm,
            dim: 16,
            hidden: vec![400, 400],
            cross_layers: 0,
            norm: Norm::None,
            dropout: 0.0,
            l2: 0.0,
            batch: 256,
            seed: 0,
            row_lr: 0.02,
            row_damping: 0.0,
            dense_lr: 0.001,
            min_count: 1,
            max_age: None,
            max_memory: None,
            evicts: false,
        }
    }

    /// Each flag with its value. Checkpoints keep these, so names and forms are part of their format.
    pub fn flags(&self) -> [(&'static str, String); 14] {
        let hidden: Vec<String> = self.hidden.iter().map(usize::to_string).collect();
        let when_full = match (self.max_memory, self.evicts) {
            (None, _) => "unset, with no --max-memory",
            (_, true) => "evict",
            _ => "refuse",
        };
        [
            ("--model", format!("{:?}", self.model).to_lowercase()),
            ("--dim", self.dim.to_string()),
            ("--hidden", hidden.join(",")),
            ("--cross-layers", self.cross_layers.to_string()),
            ("--norm", format!("{:?}", self.norm).to_lowercase()),
            ("--dropout", self.dropout.to_string()),
            ("--l2", self.l2.to_string()),
            ("--batch", self.batch.to_string()),
            ("--seed", self.seed.to_string()),
            ("--row-lr", self.row_lr.to_string()),
            ("--dense-lr", self.dense_lr.to_string()),
            ("--min-count", self.min_count.to_string()),
            ("--max-age", self.max_age.map_or("unset".to_owned(), |steps| steps.to_string())),
            ("--when-full", when_full.to_owned()),
        ]
    }

    /// Those of the flags that have an effect on this model.
    pub fn flags_in_effect(&self) -> Vec<(&'static str, String)> {
        let has_effect = |(flag, _): &(&str, String)| match *flag {
            "--dim" => self.model != Kind::Lr,
            "--hidden" | "--norm" | "--dropout" => self.model.has_perceptron(),
            "--cross-layers" => self.model == Kind::DcnV2,
            "--min-count" => self.min_count > 1,
            "--max-age" => self.max_age.is_some(),
            "--when-full" => self.max_memory.is_some(),
            _ => true,
        };
        self.flags().into_iter().filter(has_effect).collect()
    }

    /// Refuses flags that cannot work together.
    pub(crate) fn check(&self) -> Result<()> {
        if self.model.has_perceptron() && self.norm == Norm::Batch && self.batch == 1 {
            let why =
                "--norm batch leaves nothing of a batch of 1; raise --batch, or use --norm layer";
            return Err(Error::Refused(why.to_owned()));
        }
        Ok(())
    }

    /// Refuses flags that do not fit the weights of a model with the `trained` settings.
    pub fn check_matches(&self, trained: &Settings) -> Result<()> {
        let may_change =
            |flag| matches!(flag, "--batch" | "--row-lr" | "--dense-lr" | "--dropout" | "--l2");
        let mut pairs = trained.flags().into_iter().zip(self.flags());
        match pairs.find(|(then, now)| then != now && !may_change(then.0)) {
            Some((("--when-full", _), _)) => Err(Error::Refused(
                "only the size of --max-memory can differ from the model of --init, and only if that had one; drop --max-memory, or give --when-full as it was".to_owned(),
            )),
            Some(((flag, then), (_, now))) => Err(Error::Refused(format!(
                "{flag} is {now}, but the model of --init was trained with {then}; drop the flag"
            ))),
            None => Ok(()),
        }
    }
}
