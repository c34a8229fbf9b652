//! A model together with its weights, as variables of a job.

use std::path::{Path, PathBuf};

use rowferry::{Checkpoints, DType, Dense, Job, Optimizer, Rows, Saved, Table, WhenFull};
use rowferry_dataset::{Batch, Coverage, DataError, Dataset};

use crate::error::{Error, Result};
use crate::folder::config::ModelConfig;
use crate::folder::{ModelFolder, no_checkpoint};
use crate::model::{self, Input, Model, Role};

/// The table's name in checkpoints. Initial values and the digest go by it too, whatever the table
/// is called on the servers.
pub const TABLE: &str = "embeddings";

pub(crate) struct Network {
    pub(crate) model: Box<dyn Model>,
    pub(crate) table: Table,
    pub(crate) layers: Vec<Dense>,
    roles: Vec<Role>,
}

/// What a new model needs beside its config.
pub(crate) struct Declaration<'a> {
    /// The table's name on the servers.
    pub table: &'a str,
    pub wire: DType,
    pub spill: Option<&'a (u64, PathBuf)>,
    /// The most that a batch has on this rank.
    pub examples: u64,
    pub expects_load: bool,
    pub base_logit: f32,
}

pub(crate) fn input<'a>(batch: &'a Batch, rows: &'a Rows) -> Input<'a> {
    Input {
        examples: batch.labels.len(),
        rows: rows.distinct_values(),
        index: rows.index(),
        bag_offsets: &batch.bag_offsets,
        training: None,
    }
}

impl Network {
    /// Declares the variables.
    pub(crate) fn new(
        job: &Job,
        config: &ModelConfig,
        declaration: Declaration,
    ) -> Result<Network> {
        let Declaration { table, wire, spill, examples, expects_load, base_logit } = declaration;
        let architecture = config.architecture();
        let settings = &config.settings;
        let needed = architecture.training_bytes(examples);
        let usable = job.usable_memory() as f64;
        if needed > usable {
            return Err(Error::TooLarge { needed, usable });
        }
        let model = model::build(&architecture);
        let table =
            job.table(table, architecture.row_width()).origin(TABLE).expects_load(expects_load);
        let mut table = table.seed(settings.seed).wire(wire).min_count(settings.min_count);
        if let Some(steps) = settings.max_age {
            table = table.max_age(steps);
        }
        if let Some((bytes, dir)) = spill {
            if settings.evicts {
                let why =
                    "this model evicts rows at its cap, so it cannot spill them; drop --spill-dir";
                return Err(Error::Refused(why.to_owned()));
            }
            table = table.max_memory(*bytes, WhenFull::Spill).spill_dir(dir);
        } else if let Some(bytes) = settings.max_memory {
            let when_full = if settings.evicts { WhenFull::Evict } else { WhenFull::Refuse };
            table = table.max_memory(bytes, when_full);
        }
        let table = table.optimizer(Optimizer::adagrad(settings.row_lr)).build()?;
        let mut layers = Vec::new();
        let mut roles = Vec::new();
        for variable in model.variables(settings.seed, base_logit) {
            let (optimizer, wire) = match variable.role {
                Role::Weights => (Optimizer::adam(settings.dense_lr), wire),
                Role::Statistics => (Optimizer::sgd(1.0), DType::F32),
            };
            let mut dense = job.dense(&variable.name, &variable.initial, optimizer)?;
            dense.set_wire(wire)?;
            layers.push(dense);
            roles.push(variable.role);
        }
        Ok(Network { model, table, layers, roles })
    }

    pub(crate) fn set_optimizers(&mut self, rows: Optimizer, dense: Optimizer) -> Result<()> {
        self.table.set_optimizer(rows)?;
        for (layer, role) in self.layers.iter_mut().zip(&self.roles) {
            if *role == Role::Weights {
                layer.set_optimizer(dense)?;
            }
        }
        Ok(())
    }

    /// Has `checkpoints` save and load the table under the name that all models give it.
    pub(crate) fn attach(&self, checkpoints: &mut Checkpoints) {
        checkpoints.select_tables([(TABLE, &self.table)]);
    }

    /// Refuses to begin a run on rows that servers have kept, unless they are just those of `init`.
    pub(crate) fn check_table_is_free(&self, init: Option<&ModelFolder>) -> Result<()> {
        let found = self.table.when_declared();
        let model = found.saved_in.as_ref().and_then(|checkpoint| Path::new(checkpoint).parent());
        let init = init.and_then(|init| init.path.canonicalize().ok());
        if found.is_empty || model.is_some_and(|model| Some(model) == init.as_deref()) {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "table {:?} already has {} rows of another run; give this one a table of its own with \
             --table NAME, resume that run with --out and --resume, or remove the rows with \
             `rowferry tables drop`",
            self.table.name(),
            found.rows
        )))
    }

    /// Takes the weights and optimizer state of the newest good checkpoint in a model's folder.
    pub(crate) fn load(&mut self, job: &Job, folder: &ModelFolder) -> Result<()> {
        let mut checkpoints = job.checkpoints(&folder.path).read_only(true).open()?;
        self.attach(&mut checkpoints);
        let accept = |saved: Option<Saved>| match saved {
            Some(saved) => folder.accept(saved.step, &saved.extra),
            None => Err(no_checkpoint(&folder.path)),
        };
        accept(checkpoints.peek()?)?;
        // If the newest has damaged rows, an earlier one loads.
        accept(checkpoints.load(&mut self.layers.iter_mut().collect::<Vec<_>>())?)
    }

    /// How many of the values in a `sample` of `data` have rows.
    pub(crate) fn coverage<'a>(
        &self,
        data: &'a Dataset,
        sample: fn(&Dataset, usize) -> Result<Batch, DataError>,
    ) -> Result<Coverage<'a>> {
        let mut coverage = Coverage::new(data.columns());
        let batch = sample(data, coverage.sample_rows())?;
        coverage.add(&batch, &self.table.contains(&batch.ids)?);
        Ok(coverage)
    }

    pub(crate) fn forward(&mut self, input: &Input<'_>) -> &[f32] {
        let weights: Vec<&[f32]> = self.layers.iter().map(Dense::weights).collect();
        self.model.forward(&weights, input)
    }

    /// This is no collective call, and it creates no rows.
    pub(crate) fn logits(&mut self, batch: &Batch) -> Result<&[f32]> {
        let rows = self.table.prefetch(&batch.ids)?.wait()?;
        Ok(self.forward(&input(batch, &rows)))
    }
}
