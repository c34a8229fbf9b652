//! Runs the epochs of one rank, each followed by an evaluation.

use std::path::Path;
use std::time::{Duration, Instant};

use rowferry::{Dense, Job};
use rowferry_dataset::{Dataset, MODEL_CONFIG_FILE, Order, Worker};

use super::checkpointer::Checkpointer;
use super::options::{Observer, Options};
use super::recorder::Recorder;
use super::report::{PAGE_FILE, Page, Report};
use super::{loader, steps};
use crate::error::Result;
use crate::folder::atomic::write_atomically;
use crate::folder::config::{ModelConfig, Settings};
use crate::folder::history::History;
use crate::metrics::{Accumulator, Evaluation, Scores, auc};
use crate::network::Network;
use crate::reading::{FieldReport, open_dataset};

/// The examples that one rank scores at a time.
const EVALUATION_BATCH: usize = 2048;
/// Fewer test rows may all be known by chance, so the model does not keep their rates.
const MIN_TELLING_ROWS: u64 = 10;

/// Trains and evaluates as one rank of `job`.
pub fn train(job: &Job, options: &Options, observer: &mut dyn Observer) -> Result<Report> {
    job.install(|| Trainer::new(job, options, observer)?.run(observer))
}

struct Trainer<'a> {
    job: &'a Job,
    options: &'a Options,
    data: Dataset,
    order: Order,
    config: ModelConfig,
    network: Network,
    checkpointer: Option<Checkpointer>,
    /// The folder to write to, on rank 0 alone.
    out: Option<&'a Path>,
    history: History,
    warnings: Vec<String>,
    fields: Vec<FieldReport>,
    steps_per_epoch: u64,
    /// The steps that were taken before this run.
    start_step: u64,
    start: Instant,
}

impl<'a> Trainer<'a> {
    fn new(job: &'a Job, options: &'a Options, observer: &mut dyn Observer) -> Result<Self> {
        let start = Instant::now();
        let batch = options.settings.batch as u64;
        let mut checkpointer = match &options.checkpoints {
            Some(checkpoints) => Some(Checkpointer::open(job, checkpoints)?),
            None => None,
        };
        let mut source = options.source.clone();
        let mut order = options.order;
        if let Some(checkpointer) = &checkpointer {
            checkpointer.restore(&mut source, &mut order);
        }
        let order = order.unwrap_or(Order::Shuffle);
        let stop_signal = || match &checkpointer {
            Some(checkpointer) => checkpointer.stop_signal(),
            None => Ok(None),
        };
        let data = open_dataset(job, &source, &stop_signal)?;
        if let Some(checkpointer) = &mut checkpointer {
            checkpointer.check(options, order, &data)?;
        }
        let mut config = ModelConfig::new(&options.settings, data.columns());
        let examples = batch.min(data.train_rows()).div_ceil(job.size() as u64);
        let expects_load = options.init.is_some();
        let mut network =
            Network::new(job, &config, &options.table, options.wire, examples, expects_load)?;
        let steps_per_epoch = data.train_rows().div_ceil(batch).max(1);
        let steps = steps_per_epoch.saturating_mul(options.epochs);
        let resumed = match &mut checkpointer {
            Some(checkpointer) => checkpointer.resume(&mut network, steps)?,
            None => None,
        };
        if resumed.is_none() {
            network.check_table_is_free(options.init.as_ref())?;
            if let Some(folder) = &options.init {
                network.load(job, folder)?;
            }
        }
        let resumed = resumed.as_ref().map(|(step, path)| (*step, path.as_path()));
        observer.started(&job.plan(), &data, steps, resumed);
        let warnings = if job.rank() == 0 { data.warnings() } else { Vec::new() };
        for warning in &warnings {
            observer.warned(warning);
        }
        let mut fields: Vec<_> =
            data.fields().iter().map(|it| FieldReport::new(it, None)).collect();
        if job.rank() == 0 && resumed.is_none() && options.init.is_some() {
            let coverage = network.coverage(&data, Dataset::train_sample)?;
            for (field, (_, rates)) in fields.iter_mut().zip(coverage.rates()) {
                field.new = Some(rates.unseen);
            }
            observer.found_new_values(&fields);
        }

        let start_step = resumed.map_or(0, |(step, _)| step);
        let out = match &options.checkpoints {
            Some(checkpoints) if job.rank() == 0 => Some(checkpoints.out.as_path()),
            _ => None,
        };
        if let Some(out) = out {
            // The checkpoint stays a model while this run goes on from it.
            if resumed.is_some()
                && let Ok(earlier) = ModelConfig::read(out)
            {
                for (field, earlier) in config.columns.fields.iter_mut().zip(earlier.columns.fields)
                {
                    field.set_held_out(earlier.held_out());
                }
            }
            config.write(&out.join(MODEL_CONFIG_FILE))?;
        }
        let history = History::open(out, start_step)?;
        // The servers' rows outlive a crash, so a restart needs to know how they began.
        if job.plan().is_connected()
            && let Some(checkpointer) = &mut checkpointer
        {
            checkpointer.save(start_step, &network.layers)?;
        }
        Ok(Trainer {
            job,
            options,
            data,
            order,
            config,
            network,
            checkpointer,
            out,
            history,
            warnings,
            fields,
            steps_per_epoch,
            start_step,
            start,
        })
    }

    fn run(mut self, observer: &mut dyn Observer) -> Result<Report> {
        let mut evaluation = Accumulator::default().finish();
        let mut not_training = Duration::ZERO;
        // An epoch whose last step was saved may not have been evaluated.
        let first_epoch = self.start_step.saturating_sub(1) / self.steps_per_epoch;
        for epoch in first_epoch..self.options.epochs {
            let recorder = self.train_epoch(epoch, observer)?;
            let pause = Instant::now();
            if epoch + 1 == self.options.epochs {
                self.save_model(observer)?;
            }
            evaluation = self.evaluate()?;
            if epoch == first_epoch
                && self.job.rank() == 0
                && let Some(warning) = self.data.drift_warning(evaluation.weight)
            {
                observer.warned(&warning);
                self.warnings.push(warning);
            }
            let done = recorder.finish(self.job, epoch + 1, evaluation.scores())?;
            observer.evaluated(&done);
            self.history.add(done)?;
            not_training += pause.elapsed();
        }
        let report = self.report(evaluation.scores(), self.start.elapsed() - not_training)?;
        if let Some(out) = self.out {
            let page = Page {
                report: &report,
                evaluation: &evaluation,
                epochs: &self.history.epochs,
                train_rows: self.data.train_rows(),
                config: &self.config,
                network: &self.network,
                plan: self.job.plan().to_string(),
            };
            write_atomically(&out.join(PAGE_FILE), &page.render())?;
        }
        Ok(report)
    }

    /// The config comes first, so that no finished model lacks the rates of its test rows.
    fn save_model(&mut self, observer: &mut dyn Observer) -> Result<()> {
        if self.job.rank() == 0 {
            let coverage = self.network.coverage(&self.data, Dataset::test_sample)?;
            let rates = coverage.rates();
            for (place, field) in self.config.columns.fields.iter_mut().enumerate() {
                let rates = rates.get(place).map(|&(_, rates)| rates);
                field.set_held_out(rates.filter(|_| self.data.test_rows() >= MIN_TELLING_ROWS));
                let report = &mut self.fields[place];
                *report = FieldReport { new: report.new, ..FieldReport::new(field, rates) };
            }
            for warning in self.data.unseen_warnings(&coverage) {
                observer.warned(&warning);
                self.warnings.push(warning);
            }
        }
        if let Some(out) = self.out {
            self.config.write(&out.join(MODEL_CONFIG_FILE))?;
        }
        match &mut self.checkpointer {
            Some(checkpointer) => {
                checkpointer.save(self.options.epochs * self.steps_per_epoch, &self.network.layers)
            }
            None => Ok(()),
        }
    }

    fn worker(&self) -> Worker {
        Worker { rank: self.job.rank(), world_size: self.job.size() }
    }

    fn train_epoch(&mut self, epoch: u64, observer: &mut dyn Observer) -> Result<Recorder> {
        let Settings { batch, seed, .. } = self.options.settings;
        let start = epoch * self.steps_per_epoch;
        let mut step = self.start_step.max(start);
        let batches = self
            .data
            .train_batches(self.worker(), batch, self.order, seed, epoch)
            .starting_at(step - start);
        let mut recorder = Recorder::new(start..start + self.steps_per_epoch, step);
        std::thread::scope(|scope| {
            let loader = loader::start(scope, batches, batch, self.network.table.clone())?;
            steps::fit(self.job, &mut self.network, loader, &mut recorder, |loss, layers| {
                observer.stepped(loss);
                step += 1;
                match &mut self.checkpointer {
                    Some(checkpointer) => checkpointer.after_step(step, layers),
                    None => Ok(()),
                }
            })
        })?;
        Ok(recorder)
    }

    /// Scores the test rows of all ranks.
    fn evaluate(&mut self) -> Result<Evaluation> {
        let mut own = Accumulator::default();
        for batch in self.data.test_batches(self.worker(), EVALUATION_BATCH * self.job.size()) {
            let batch = batch?;
            own.add(self.network.logits(&batch)?, &batch.labels, &batch.weights);
        }
        let gathered = self.job.named("test scores").allgather(&own.into_state())?;
        let mut all = Accumulator::default();
        for state in gathered.iter() {
            all.add_state(state);
        }
        all.finish().check_finite()
    }

    fn report(&self, scores: Scores, training: Duration) -> Result<Report> {
        let seen = |step: u64| {
            (step / self.steps_per_epoch) as f64 * self.data.train_rows() as f64
                + (step % self.steps_per_epoch) as f64 * self.options.settings.batch as f64
        };
        let steps = self.steps_per_epoch * self.options.epochs;
        let plan = self.job.plan();
        let (rows, digest) = self.rows_and_digest()?;
        let examples = seen(steps) - seen(self.start_step);
        let truth = self.data.true_test_logits();
        Ok(Report {
            scores,
            examples_per_second: (examples / training.as_secs_f64()).round(),
            steps,
            workers: self.job.size(),
            servers: plan.servers(),
            collective: plan.collective().to_string(),
            rows,
            digest: format!("{digest:032x}"),
            skipped_rows: self.data.skipped_rows(),
            fields: self.fields.clone(),
            warnings: self.warnings.clone(),
            best_auc: truth.and_then(|(logits, labels)| auc(&logits, &labels)),
        })
    }

    /// The number of rows, and a hash of all weights.
    fn rows_and_digest(&self) -> Result<(u64, u128)> {
        // One pass over the table is enough, so rank 0 makes it for all.
        let mut words = [0; 3];
        if self.job.rank() == 0 {
            let table = self.network.table.summary()?;
            let dense = self.network.layers.iter().map(Dense::digest);
            let digest = dense.fold(table.digest, u128::wrapping_add);
            words = [table.rows as i64, (digest >> 64) as i64, digest as i64];
        }
        self.job.named("digest").broadcast(&mut words, 0)?;
        let [rows, high, low] = words.map(|word| word as u64);
        Ok((rows, u128::from(high) << 64 | u128::from(low)))
    }
}
