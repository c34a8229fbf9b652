//! The file that tells a server its job, since the protocol has no call that creates a variable.

use std::collections::HashSet;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rowferry_pserver::limits;
use serde::Deserialize;

use crate::optimizer::Optimizer;

const VERSION: u32 = 1;
const MOST_BYTES: u64 = 16 << 20;

/// A server's part of a Paddle job. docs/paddle.md has the format.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    version: Option<u32>,
    pub(crate) mode: Mode,
    pub(crate) trainers: usize,
    optimizer: Option<Optimizer>,
    pub(crate) variables: Vec<Declaration>,
    pub(crate) initial_values: Option<PathBuf>,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    Sync,
    #[serde(alias = "half_async")]
    Async,
    Geo,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["sync", "async", "geo"][*self as usize])
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Declaration {
    pub name: String,
    pub shape: Vec<usize>,
    pub init: Option<Init>,
    #[serde(default)]
    pub gradient: Form,
    merge: Option<Merge>,
    /// Paddle's `is_distributed=True`.
    #[serde(default, rename = "default_prefetch_table")]
    pub is_distributed: bool,
    optimizer: Option<Optimizer>,
    /// Its file among the initial values, if that is not its name.
    pub file: Option<PathBuf>,
    /// Where a block starts in the file of the whole parameter.
    pub first_row: Option<usize>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(
    untagged,
    expecting = "`init` must be a number, {\"uniform\": [LOW, HIGH]} or {\"normal\": [MEAN, STD]}"
)]
pub(crate) enum Init {
    Constant(f32),
    Uniform { uniform: [f32; 2] },
    Normal { normal: [f32; 2] },
}

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Form {
    #[default]
    Dense,
    Rows,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Merge {
    Mean,
    Sum,
    None,
}

impl Declaration {
    pub(crate) fn height(&self) -> usize {
        self.shape[0]
    }

    pub(crate) fn width(&self) -> usize {
        self.shape[1..].iter().product()
    }

    pub(crate) fn is_averaged(&self) -> bool {
        self.merge.map_or(!self.is_distributed, |merge| merge == Merge::Mean)
    }
}

impl Config {
    /// Reads and checks a file. Its `initial_values` are relative to it.
    pub fn read(path: &Path) -> Result<Self, String> {
        let text =
            File::open(path).and_then(|file| std::io::read_to_string(file.take(MOST_BYTES + 1)));
        let text = text.map_err(|why| format!("cannot read it: {why}"))?;
        if text.len() as u64 > MOST_BYTES {
            return Err(format!(
                "it has more than {MOST_BYTES} bytes; keep values in `initial_values`"
            ));
        }
        let mut config: Self = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|why| why.to_string())?;
        config.initial_values =
            config.initial_values.map(|folder| path.with_file_name("").join(folder));
        config.check().map(|()| config)
    }

    fn check(&self) -> Result<(), String> {
        if let Some(version) = self.version.filter(|&version| version != VERSION) {
            return Err(format!(
                "its version is {version}, and this rowferry reads {VERSION}; upgrade"
            ));
        }
        let most = limits::WORKERS;
        if !(1..=most).contains(&self.trainers) {
            return Err(format!("`trainers` is {}, but must be 1 to {most}", self.trainers));
        }
        if self.variables.iter().filter(|variable| variable.is_distributed).count() > 1 {
            return Err("only one variable can be the `default_prefetch_table`".to_owned());
        }
        let mut names = HashSet::new();
        for variable in &self.variables {
            let refuse = |why: &str| Err(format!("variable {:?}: {why}", variable.name));
            if !names.insert(&variable.name) {
                return refuse("it is listed twice");
            }
            let bytes =
                variable.shape.iter().try_fold(16usize, |bytes, &size| bytes.checked_mul(size));
            if variable.shape.is_empty() || bytes.is_none_or(|bytes| bytes == 0) {
                return refuse(
                    "its shape must be one or more sizes from 1 up, whose product fits in memory",
                );
            }
            if variable.file.is_some() && self.initial_values.is_none() {
                return refuse("it has a `file`, but the config has no `initial_values`");
            }
            if self.mode == Mode::Sync && variable.merge == Some(Merge::None) {
                return refuse("in sync mode, `merge` must be mean or sum");
            }
            if self.mode == Mode::Geo && variable.is_distributed {
                return refuse("geo mode has no distributed table; drop `default_prefetch_table`");
            }
            if let Err(why) = self.optimizer_of(variable) {
                return refuse(&why);
            }
        }
        Ok(())
    }

    pub(crate) fn optimizer_of(&self, variable: &Declaration) -> Result<Optimizer, String> {
        if self.mode == Mode::Geo {
            // Trainers optimize, and the server adds their changes.
            return Ok(Optimizer::Sgd { lr: -1.0 });
        }
        let optimizer =
            variable.optimizer.or(self.optimizer).ok_or("the config needs an `optimizer`")?;
        optimizer.check().map(|()| optimizer)
    }
}
