//! A model together with its weights, as variables of a job.

use std::path::Path;

use rowferry::{DType, Dense, Job, Optimizer, Rows, Table, WhenFull};

use crate::card::Card;
use crate::data::Batch;
use crate::error::{Error, Result};
use crate::model::{Input, Model};

pub(crate) struct Network {
    pub(crate) model: Model,
    pub(crate) table: Table,
    pub(crate) layers: Vec<Dense>,
    /// The first layer's, which is computed together with that of the rows.
    pub(crate) first_gradient: Vec<f32>,
}

pub(crate) fn input<'a>(batch: &'a Batch, rows: &'a Rows) -> Input<'a> {
    Input {
        examples: batch.labels.len(),
        rows: rows.distinct_values(),
        index: rows.index(),
        bag_offsets: &batch.bag_offsets,
    }
}

impl Network {
    /// Declares the variables, for batches of up to so many `examples` on this rank.
    pub(crate) fn new(job: &Job, card: &Card, wire: DType, examples: u64) -> Result<Network> {
        let (architecture, settings) = (card.architecture(), &card.settings);
        let (needed, host) = (architecture.training_bytes(examples), rustix::system::sysinfo());
        let installed = host.totalram as f64 * f64::from(host.mem_unit);
        if needed > installed {
            return Err(Error::TooLarge { needed, installed });
        }
        let model = Model::new(architecture);
        let table = job.table("embeddings", model.row_width()).seed(settings.seed);
        let mut table = table.wire(wire).min_count(settings.min_count);
        if let Some(steps) = settings.max_age {
            table = table.max_age(steps);
        }
        if let Some(bytes) = settings.max_memory {
            table = table.max_memory(
                bytes,
                if settings.evicts { WhenFull::Evict } else { WhenFull::Refuse },
            );
        }
        let table = table.optimizer(Optimizer::adagrad(settings.row_lr)).build()?;
        let mut layers = Vec::new();
        for layer in model.layers(settings.seed) {
            let mut dense =
                job.dense(&layer.name, &layer.initial, Optimizer::adam(settings.dense_lr))?;
            dense.set_wire(wire)?;
            layers.push(dense);
        }
        Ok(Network { model, table, layers, first_gradient: Vec::new() })
    }

    /// Takes the weights and optimizer state of the newest good checkpoint in a model's folder.
    pub(crate) fn load(&mut self, job: &Job, folder: &Path) -> Result<()> {
        let mut checkpoints = job.checkpoints(folder).read_only(true).open()?;
        let saved = checkpoints.load(&mut self.layers.iter_mut().collect::<Vec<_>>())?;
        let why = "its training ended before the first checkpoint".to_owned();
        saved.map(drop).ok_or(Error::NoModel { folder: folder.to_owned(), why })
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
