//! The weights of one checkpoint, without optimizer state, and the scores that they give.

use std::path::PathBuf;

use rowferry::{Checkpoint, FrozenTable, Increments, SpillCap};
use rowferry_dataset::{Batch, RequestReader};
use rowferry_kernels::dedupe;

use crate::error::{Error, Result};
use crate::folder::config::ModelConfig;
use crate::folder::{ModelFolder, no_checkpoint};
use crate::metrics::probability;
use crate::model::{self, Architecture, Input, Model};
use crate::network::TABLE;

/// Any number of threads may score with it, each with a [`Scorer`].
pub struct TrainedModel {
    pub(super) head: Head,
    table: FrozenTable,
}

/// All of a model but its rows.
pub(super) struct Head {
    pub checkpoint: Checkpoint,
    config: ModelConfig,
    architecture: Architecture,
    requests: RequestReader,
    dense: Vec<Vec<f32>>,
}

impl Head {
    pub(super) fn read(checkpoint: Checkpoint, config: ModelConfig) -> Result<Head> {
        Ok(Head {
            dense: dense_weights(&checkpoint, &config)?,
            architecture: config.architecture(),
            requests: RequestReader::new(&config.columns),
            checkpoint,
            config,
        })
    }
}

/// The dense variables in the model's order, if the checkpoint is of that model.
pub(crate) fn dense_weights(
    checkpoint: &Checkpoint,
    config: &ModelConfig,
) -> Result<Vec<Vec<f32>>> {
    let architecture = config.architecture();
    let misfit = || Error::NoModel {
        folder: checkpoint.path().parent().map(PathBuf::from).unwrap_or_default(),
        why: format!("its model.json does not describe {}", checkpoint.path().display()),
    };
    if !config.fits(&checkpoint.extra()?) {
        return Err(misfit());
    }
    let mut saved = checkpoint.dense()?;
    // An altered config must not make `variables` take all memory.
    let values: usize = saved.iter().map(|(_, weights)| weights.len()).sum();
    let is_plausible = architecture.dense_weights() <= values as f64;
    if !is_plausible || checkpoint.table(TABLE)?.width() != architecture.row_width() {
        return Err(misfit());
    }
    let mut dense = Vec::new();
    for variable in model::build(&architecture).variables(0, 0.0) {
        let fits = |(name, weights): &(String, Vec<f32>)| {
            *name == variable.name && weights.len() == variable.initial.len()
        };
        dense.push(saved.swap_remove(saved.iter().position(fits).ok_or_else(misfit)?).1);
    }
    if saved.is_empty() { Ok(dense) } else { Err(misfit()) }
}

impl TrainedModel {
    /// The newest good checkpoint of the model in `folder`, whose config this is.
    pub fn load(folder: &ModelFolder, config: &ModelConfig) -> Result<TrainedModel> {
        let found = Checkpoint::read_newest(&folder.path, |checkpoint| {
            let accepted = folder.accept(checkpoint.step(), &checkpoint.extra()?);
            // Only damage to the checkpoint leads on to an earlier one.
            match accepted
                .and_then(|()| TrainedModel::of(checkpoint, config.clone(), folder.cap.clone()))
            {
                Err(Error::Job(error)) => Err(error),
                outcome => Ok(outcome),
            }
        })?;
        found.ok_or_else(|| no_checkpoint(&folder.path))?
    }

    pub(super) fn of(
        checkpoint: Checkpoint,
        config: ModelConfig,
        cap: Option<SpillCap>,
    ) -> Result<TrainedModel> {
        let head = Head::read(checkpoint, config)?;
        Ok(TrainedModel { table: head.checkpoint.table(TABLE)?.within(cap).load()?, head })
    }

    pub(super) fn advance(&mut self, head: Head, increments: &Increments) -> Result<()> {
        self.head = head;
        Ok(self.table.apply(increments)?)
    }

    pub fn step(&self) -> u64 {
        self.head.checkpoint.step()
    }

    pub fn table(&self) -> &FrozenTable {
        &self.table
    }

    pub fn config(&self) -> &ModelConfig {
        &self.head.config
    }

    pub fn requests(&self) -> &RequestReader {
        &self.head.requests
    }

    pub(super) fn has_rows(&self, ids: &[u64]) -> Result<Vec<bool>> {
        Ok(self.table.lookup(ids)?.1)
    }
}

/// The buffers that scoring reuses. It follows a model that changes its architecture.
#[derive(Default)]
pub struct Scorer(Option<(Architecture, Box<dyn Model>)>);

impl Scorer {
    /// Each example's logit, and for each id whether it has a row. Call it inside an executor.
    pub fn logits(&mut self, model: &TrainedModel, batch: &Batch) -> Result<(Vec<f32>, Vec<bool>)> {
        let Head { architecture, dense, .. } = &model.head;
        self.0.take_if(|(own, _)| own != architecture);
        let (_, network) =
            self.0.get_or_insert_with(|| (architecture.clone(), model::build(architecture)));
        let (distinct, index) = dedupe(&batch.ids);
        let (rows, is_stored) = model.table.lookup(&distinct)?;
        let variables: Vec<&[f32]> = dense.iter().map(Vec::as_slice).collect();

        let examples = batch.labels.len();
        let Architecture { single_fields: singles, multi_fields: lists, .. } = *architecture;
        let (single_index, members) = index.split_at(examples * singles);
        let at_once = architecture.examples_to_score_at_once();
        let mut logits = Vec::with_capacity(examples);
        for first in (0..examples).step_by(at_once) {
            let end = examples.min(first + at_once);
            let bags = &batch.bag_offsets[first * lists..=end * lists];
            let own = [
                &single_index[first * singles..end * singles],
                &members[bags[0]..bags[bags.len() - 1]],
            ];
            let input = Input {
                examples: end - first,
                rows: &rows,
                index: &own.concat(),
                bag_offsets: &Vec::from_iter(bags.iter().map(|offset| offset - bags[0])),
                training: None,
            };
            logits.extend(network.forward(&variables, &input));
        }
        Ok((logits, index.iter().map(|&place| is_stored[place as usize]).collect()))
    }
}

pub fn to_score(logit: f32) -> Result<f32> {
    if logit.is_finite() { Ok(probability(logit.into()) as f32) } else { Err(Error::Diverged) }
}
