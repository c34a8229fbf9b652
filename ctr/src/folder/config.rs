//! `model.json`: all that it takes to read new data and rebuild the model around its checkpoints.

use std::fs;
use std::path::Path;

use rowferry_dataset::{Columns, MODEL_CONFIG_FILE as FILE};
use serde::{Deserialize, Serialize};

use super::atomic::write_atomically;
use crate::error::{Error, Result};
use crate::model::{Architecture, Kind};

const VERSION: u32 = 2;

/// The flags that decide a model and its steps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub model: Kind,
    pub dim: usize,
    pub hidden: Vec<usize>,
    /// Over all workers.
    pub batch: usize,
    pub seed: u64,
    /// Adagrad's rate, on rows.
    pub row_lr: f64,
    /// Adam's rate, on dense weights.
    pub dense_lr: f64,
    pub min_count: u32,
    pub max_age: Option<u32>,
    /// In bytes.
    pub max_memory: Option<u64>,
    /// Whether rows are evicted at `max_memory`.
    pub evicts: bool,
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            model: Kind::DeepFm,
            dim: 16,
            hidden: vec![400, 400],
            batch: 256,
            seed: 0,
            row_lr: 0.02,
            dense_lr: 0.001,
            min_count: 1,
            max_age: None,
            max_memory: None,
            evicts: false,
        }
    }
}

impl Settings {
    /// Each flag with its value. Checkpoints keep these, so names and forms are part of their format.
    pub fn flags(&self) -> [(&'static str, String); 10] {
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
            ("--batch", self.batch.to_string()),
            ("--seed", self.seed.to_string()),
            ("--row-lr", self.row_lr.to_string()),
            ("--dense-lr", self.dense_lr.to_string()),
            ("--min-count", self.min_count.to_string()),
            ("--max-age", self.max_age.map_or("unset".to_owned(), |steps| steps.to_string())),
            ("--when-full", when_full.to_owned()),
        ]
    }

    /// Refuses flags that do not fit the weights of a model with the `trained` settings.
    pub fn check_matches(&self, trained: &Settings) -> Result<()> {
        let may_change = |flag| matches!(flag, "--batch" | "--row-lr" | "--dense-lr");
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

/// A model without its weights. docs/models.md has the format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelConfig {
    version: u32,
    pub settings: Settings,
    pub columns: Columns,
}

impl ModelConfig {
    /// `columns` has its fields filled in.
    pub fn new(settings: &Settings, columns: &Columns) -> ModelConfig {
        ModelConfig { version: VERSION, settings: settings.clone(), columns: columns.clone() }
    }

    /// Reads the config in a model's folder.
    pub fn read(folder: &Path) -> Result<ModelConfig> {
        let refuse = |why: String| Error::NoModel {
            folder: folder.to_owned(),
            why: format!("its {FILE} {why}"),
        };
        let text = fs::read_to_string(folder.join(FILE))
            .map_err(|why| refuse(format!("cannot be read ({why})")))?;
        let damaged = |why: serde_json::Error| refuse(format!("is damaged ({why})"));
        let found: serde_json::Value = serde_json::from_str(&text).map_err(damaged)?;
        let version = found["version"].as_u64().unwrap_or_default();
        if version > VERSION.into() {
            return Err(Error::Refused(format!(
                "{} has version {version}, and this rowferry reads {VERSION}; upgrade it",
                folder.join(FILE).display()
            )));
        }
        // Version 1 is read as it is, and written back as this version.
        let config =
            ModelConfig { version: VERSION, ..serde_json::from_value(found).map_err(damaged)? };
        let Settings { dim, hidden, .. } = &config.settings;
        let is_valid = hidden.iter().chain([dim]).all(|width| (1..=1 << 20).contains(width))
            && config.columns.is_valid();
        is_valid.then_some(config).ok_or_else(|| refuse("has been altered".to_owned()))
    }

    pub(crate) fn write(&self, path: &Path) -> Result<()> {
        write_atomically(path, &serde_json::to_string_pretty(self).map_err(Error::writing(path))?)
    }

    pub fn architecture(&self) -> Architecture {
        Architecture {
            kind: self.settings.model,
            single_fields: self.columns.single_fields(),
            multi_fields: self.columns.list_fields(),
            dim: self.settings.dim,
            hidden: self.settings.hidden.clone(),
        }
    }
}
