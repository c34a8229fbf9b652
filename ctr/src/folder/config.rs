//! `model.json`: all that it takes to read new data and rebuild the model around its checkpoints.

use std::fs;
use std::path::Path;

use rowferry_dataset::{Columns, MODEL_CONFIG_FILE as FILE};
use serde::{Deserialize, Serialize};

use super::atomic::write_atomically;
use crate::error::{Error, Result};
use crate::model::Architecture;
use crate::settings::Settings;

const VERSION: u32 = 2;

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
        let Settings { dim, hidden, cross_layers, dropout, .. } = &config.settings;
        let is_valid = hidden.iter().chain([dim]).all(|width| (1..=1 << 20).contains(width))
            && *cross_layers <= 1 << 10
            && (0.0..1.0).contains(dropout)
            && config.columns.is_valid();
        is_valid.then_some(config).ok_or_else(|| refuse("has been altered".to_owned()))
    }

    /// Whether the checkpoint with these extra bytes has the same ids and untrained rows. Half way
    /// through a copy, a folder has the config of one run and the checkpoints of another.
    pub(crate) fn fits(&self, extra: &[u8]) -> bool {
        let saved: serde_json::Value = serde_json::from_slice(extra).unwrap_or_default();
        let flags = self.settings.flags().into_iter();
        let flags = flags.filter(|(flag, _)| matches!(*flag, "--model" | "--seed" | "--norm"));
        let mut entries = flags.chain(self.columns.identity());
        entries.all(|(key, own)| saved.get(key).is_none_or(|saved| *saved == own))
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
            norm: self.settings.norm,
            dropout: self.settings.dropout as f32,
            // L2 would wear the rows down before a silent perceptron has any use for them.
            starts_silent: self.settings.l2 == 0.0,
            cross_layers: self.settings.cross_layers,
        }
    }
}
