//! One rank's part of `rowferry train`: the training loop, then evaluation.

use std::path::{Path, PathBuf};
use std::time::Instant;

use rowferry::{DType, Dense, Job, Optimizer, Plan, Prefetch, Rows, Table, WhenFull};
use serde::Serialize;

use crate::data::{Batch, DataError, Dataset, Share, Source};
use crate::metrics::{auc, logloss};
use crate::model::{Architecture, Input, Kind, Model};
use crate::saving::{Saver, Saving};

/// The examples that one rank scores at a time.
const EVALUATION_BATCH: usize = 2048;

/// What to train, and on what.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Options {
    pub source: Source,
    pub kind: Kind,
    pub dim: usize,
    pub hidden: Vec<usize>,
    /// Over all workers.
    pub batch: usize,
    pub epochs: u64,
    pub seed: u64,
    /// Adagrad's rate, on rows.
    pub row_lr: f64,
    /// Adam's rate, on dense weights.
    pub dense_lr: f64,
    /// Per worker. Without it, the job's budget.
    pub threads: Option<usize>,
    /// The type that gradients and rows travel as.
    pub wire: DType,
    pub min_count: u32,
    pub max_age: Option<u32>,
    pub max_memory: Option<(u64, WhenFull)>,
    pub saving: Option<Saving>,
}

/// How a run went. Every rank gets the same scores.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs)]
pub struct Report {
    /// Absent when the test rows have only one class.
    pub auc: Option<f64>,
    pub logloss: Option<f64>,
    /// With the reading of the data, and without evaluation.
    pub examples_per_second: f64,
    pub steps: u64,
    pub workers: usize,
    pub servers: usize,
    pub collective: String,
    pub rows: u64,
    pub digest: String,
    pub test_rows: u64,
    /// For the demo, what the true click probabilities score.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_auc: Option<f64>,
}

/// Is told how training goes on this rank.
pub trait Observer: Send {
    /// Training is about to go on until step `steps`, from a checkpoint's step if it resumes one.
    fn started(&mut self, plan: &Plan, data: &Dataset, steps: u64, resumed: Option<(u64, &Path)>);
    /// A step is done. `loss` is the mean over this rank's examples, if it had any.
    fn stepped(&mut self, loss: Option<f32>);
}

/// Why training stopped.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum TrainError {
    #[error(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    Job(#[from] rowferry::Error),
    #[error("training diverged: the model's scores are not finite; lower --row-lr or --dense-lr")]
    Diverged,
    #[error(
        "each worker would need about {:.1} GB for the model and its batch, and this host has {:.1} GB; \
         lower --hidden, --dim or --batch",
        .needed / 1e9, .installed / 1e9
    )]
    TooLarge { needed: f64, installed: f64 },
    #[error("cannot resume {}: {why}; go back to that, or start afresh with another --out", .checkpoint.display())]
    CannotResume { checkpoint: PathBuf, why: String },
    /// All ranks end with this together, and the job is still sound.
    #[error("stopped after step {step}, which is saved")]
    Stopped { step: u64, signal: i32 },
    #[error("cannot start the compute threads: {0}")]
    Threads(#[from] rayon::ThreadPoolBuildError),
}

type Result<T> = std::result::Result<T, TrainError>;

/// Trains and evaluates as one rank of `job`.
pub fn train(job: &Job, options: &Options, observer: &mut dyn Observer) -> Result<Report> {
    let threads = options.threads.unwrap_or(job.threads());
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
    pool.install(|| {
        let start = Instant::now();
        let mut saver =
            options.saving.as_ref().map(|saving| Saver::open(job, saving)).transpose()?;
        let data = Dataset::open(&options.source)?;
        saver.iter_mut().try_for_each(|saver| saver.check(options, &data))?;
        let mut trainer = Trainer::new(job, &data, options)?;
        let per_epoch = data.train_rows().div_ceil(options.batch as u64).max(1);
        let steps = per_epoch.saturating_mul(options.epochs);
        let resumed = saver
            .as_mut()
            .map(|saver| saver.resume(&mut trainer.layers, steps))
            .transpose()?
            .flatten();
        observer.started(
            &job.plan(),
            &data,
            steps,
            resumed.as_ref().map(|(step, path)| (*step, &**path)),
        );
        let first = resumed.map_or(0, |(step, _)| step);
        if job.plan().is_connected() {
            // The servers' rows outlive a crash, so a restart needs to know how they began.
            saver.iter_mut().try_for_each(|saver| saver.save(first, &trainer.layers))?;
        }

        let share = Share { rank: job.rank(), workers: job.size() };
        let epoch = |epoch: u64| {
            let batches = data.train_batches(share, options.batch, options.seed, epoch);
            batches.starting_at(first.saturating_sub(epoch * per_epoch))
        };
        let mut step = first;
        trainer.fit((first / per_epoch..options.epochs).flat_map(epoch), observer, |layers| {
            step += 1;
            saver.iter_mut().try_for_each(|saver| saver.after_step(step, layers))
        })?;
        let seconds = start.elapsed().as_secs_f64();
        let seen = |step: u64| {
            (step / per_epoch) as f64 * data.train_rows() as f64
                + (step % per_epoch) as f64 * options.batch as f64
        };
        let examples = seen(steps) - seen(first);
        saver.iter_mut().try_for_each(|saver| saver.save(steps, &trainer.layers))?;

        let (logits, labels) =
            trainer.score(data.test_batches(share, EVALUATION_BATCH * job.size()))?;
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(TrainError::Diverged);
        }
        let (rows, digest) = trainer.fingerprint()?;
        let plan = job.plan();
        Ok(Report {
            auc: auc(&logits, &labels),
            logloss: logloss(&logits, &labels),
            examples_per_second: (examples / seconds).round(),
            steps,
            workers: job.size(),
            servers: plan.servers(),
            collective: plan.collective().to_string(),
            rows,
            digest: format!("{digest:032x}"),
            test_rows: data.test_rows(),
            best_auc: data.best_auc(),
        })
    })
}

struct Trainer<'job> {
    job: &'job Job,
    model: Model,
    table: Table,
    layers: Vec<Dense>,
}

fn input<'a>(batch: &'a Batch, rows: &'a Rows) -> Input<'a> {
    Input {
        examples: batch.labels.len(),
        rows: rows.distinct_values(),
        index: rows.index(),
        bag_offsets: &batch.bag_offsets,
    }
}

impl<'job> Trainer<'job> {
    fn new(job: &'job Job, data: &Dataset, options: &Options) -> Result<Self> {
        let architecture = Architecture {
            kind: options.kind,
            single_fields: data.single_fields(),
            multi_fields: data.multi_fields(),
            dim: options.dim,
            hidden: options.hidden.clone(),
        };
        let examples = (options.batch as u64).min(data.train_rows()).div_ceil(job.size() as u64);
        let (needed, host) = (architecture.training_bytes(examples), rustix::system::sysinfo());
        let installed = host.totalram as f64 * f64::from(host.mem_unit);
        if needed > installed {
            return Err(TrainError::TooLarge { needed, installed });
        }
        let model = Model::new(architecture);
        let table = job.table("embeddings", model.row_width()).seed(options.seed);
        let mut table = table.wire(options.wire).min_count(options.min_count);
        if let Some(steps) = options.max_age {
            table = table.max_age(steps);
        }
        if let Some((bytes, when_full)) = options.max_memory {
            table = table.max_bytes(bytes, when_full);
        }
        let table = table.optimizer(Optimizer::adagrad(options.row_lr)).build()?;
        let mut layers = Vec::new();
        for layer in model.layers(options.seed) {
            let mut dense =
                job.dense(&layer.name, &layer.initial, Optimizer::adam(options.dense_lr))?;
            dense.set_wire(options.wire)?;
            layers.push(dense);
        }
        Ok(Self { job, model, table, layers })
    }

    fn forward(&mut self, input: &Input<'_>) -> &[f32] {
        let weights: Vec<&[f32]> = self.layers.iter().map(Dense::weights).collect();
        self.model.forward(&weights, input)
    }

    fn fit(
        &mut self,
        mut batches: impl Iterator<Item = std::result::Result<Batch, DataError>>,
        observer: &mut dyn Observer,
        mut after_step: impl FnMut(&[Dense]) -> Result<()>,
    ) -> Result<()> {
        let Some(mut batch) = batches.next().transpose()? else { return Ok(()) };
        let mut fetching = self.table.prefetch(&batch.ids)?;
        loop {
            // Read while the servers are still applying the last step.
            let next = batches.next().transpose()?;
            let next_ids = next.as_ref().map_or(&[][..], |next| &next.ids);
            let loss;
            (loss, fetching) = self.step(&batch, &fetching.wait()?, next_ids)?;
            observer.stepped((!batch.labels.is_empty()).then_some(loss));
            after_step(&self.layers)?;
            match next {
                Some(next) => batch = next,
                None => return Ok(fetching.wait().map(drop)?),
            }
        }
    }

    /// Returns the loss, and the rows of the next batch.
    fn step(&mut self, batch: &Batch, rows: &Rows, next_ids: &[u64]) -> Result<(f32, Prefetch)> {
        let input = input(batch, rows);
        self.forward(&input);
        let Self { job, model, table, layers } = self;
        let loss = model.loss(&batch.labels);
        let mut step = job.step(batch.labels.len() as f64)?;
        for (number, layer) in layers.iter_mut().enumerate().rev() {
            step.dense(layer, |weights, gradient| {
                model.backward_layer(number, &input, weights, gradient)
            })?;
        }
        step.distinct_rows(rows, |gradient| model.backward_rows(&input, gradient))?;
        let next = step.prefetch(table, next_ids)?;
        step.commit(loss)?;
        Ok((loss, next))
    }

    /// The logits and labels of all ranks' batches.
    fn score(
        &mut self,
        batches: impl Iterator<Item = std::result::Result<Batch, DataError>>,
    ) -> Result<(Vec<f32>, Vec<f32>)> {
        let (mut logits, mut labels) = (Vec::new(), Vec::new());
        for batch in batches {
            let batch = batch?;
            let rows = self.table.prefetch(&batch.ids)?.wait()?;
            logits.extend_from_slice(self.forward(&input(&batch, &rows)));
            labels.extend(batch.labels);
        }
        let gather =
            |name, values: &[f32]| self.job.named(name).allgather(values).map(|all| all.concat());
        Ok((gather("test logits", &logits)?, gather("test labels", &labels)?))
    }

    /// The number of rows, and a hash of all weights.
    fn fingerprint(&self) -> Result<(u64, u128)> {
        // One pass over the table is enough, so rank 0 makes it for all.
        let mut words = [0; 3];
        if self.job.rank() == 0 {
            let table = self.table.summary()?;
            let digest =
                self.layers.iter().map(Dense::digest).fold(table.digest, u128::wrapping_add);
            words = [table.rows as i64, (digest >> 64) as i64, digest as i64];
        }
        self.job.named("digest").broadcast(&mut words, 0)?;
        let [rows, high, low] = words.map(|word| word as u64);
        Ok((rows, u128::from(high) << 64 | u128::from(low)))
    }
}
