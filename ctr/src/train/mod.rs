//! One rank's part of `rowferry train`: epochs of steps, each followed by an evaluation.

mod chart;
mod feed;
mod history;
mod page;
mod report;
mod saving;
mod steps;

use std::path::Path;
use std::time::{Duration, Instant};

pub(crate) use feed::batches_ahead;
pub use history::Epoch;
pub(crate) use history::last_evaluated_step;
use history::{History, Recorder};
pub use report::Report;
use rowferry::{DType, Job, Plan};
use saving::Saver;
pub use saving::Saving;

use crate::card::{self, Card, Settings};
use crate::data::{Dataset, Share, Source};
use crate::error::{Error, Result};
use crate::metrics::{Ranking, Tally};
use crate::network::{ModelFolder, Network};
use crate::replace::replace;

/// The examples that one rank scores at a time.
const EVALUATION_BATCH: usize = 2048;

/// What to train, and on what.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Options {
    pub source: Source,
    pub settings: Settings,
    pub epochs: u64,
    /// The type that gradients and rows travel as.
    pub wire: DType,
    /// The table's name on the servers.
    pub table: String,
    /// A model to start from.
    pub init: Option<ModelFolder>,
    pub saving: Option<Saving>,
}

/// Is told how training goes on this rank.
pub trait Observer: Send {
    /// Training is about to go on until step `steps`, from a checkpoint's step if it resumes one.
    fn started(&mut self, plan: &Plan, data: &Dataset, steps: u64, resumed: Option<(u64, &Path)>);
    /// A step is done. `loss` is the mean over this rank's examples, if it had any.
    fn stepped(&mut self, loss: Option<f32>);
    /// An epoch is done, and the test rows are scored.
    fn evaluated(&mut self, epoch: &Epoch);
    /// Something about the data looks wrong. Only rank 0 hears of it.
    fn warned(&mut self, warning: &str);
}

/// Trains and evaluates as one rank of `job`.
pub fn train(job: &Job, options: &Options, observer: &mut dyn Observer) -> Result<Report> {
    job.install(|| Run::start(job, options, observer)?.finish(observer))
}

struct Run<'a> {
    job: &'a Job,
    options: &'a Options,
    data: Dataset,
    card: Card,
    network: Network,
    saver: Option<Saver>,
    history: History,
    warnings: Vec<String>,
    per_epoch: u64,
    /// The steps that were taken before this run.
    first: u64,
    start: Instant,
}

impl<'a> Run<'a> {
    fn start(job: &'a Job, options: &'a Options, observer: &mut dyn Observer) -> Result<Self> {
        let (start, batch, is_first) =
            (Instant::now(), options.settings.batch as u64, job.rank() == 0);
        let mut saver =
            options.saving.as_ref().map(|saving| Saver::open(job, saving)).transpose()?;
        let data = Dataset::open(&options.source)?;
        saver.iter_mut().try_for_each(|saver| saver.check(options, &data))?;
        let card = Card::new(&options.settings, data.columns());
        let examples = batch.min(data.train_rows()).div_ceil(job.size() as u64);
        let mut network = Network::new(
            job,
            &card,
            &options.table,
            options.wire,
            examples,
            options.init.is_some(),
        )?;
        let per_epoch = data.train_rows().div_ceil(batch).max(1);
        let steps = per_epoch.saturating_mul(options.epochs);
        let resumed =
            saver.as_mut().map(|saver| saver.resume(&mut network, steps)).transpose()?.flatten();
        if resumed.is_none() {
            network.check_table_is_free(options.init.as_ref())?;
            if let Some(folder) = &options.init {
                network.load(job, folder)?;
            }
        }
        observer.started(
            &job.plan(),
            &data,
            steps,
            resumed.as_ref().map(|(step, path)| (*step, &**path)),
        );
        let warnings = if is_first { data.warnings() } else { Vec::new() };
        warnings.iter().for_each(|warning| observer.warned(warning));

        let first = resumed.map_or(0, |(step, _)| step);
        let out = options.saving.as_ref().map(|saving| &*saving.out).filter(|_| is_first);
        out.map(|out| card.write(&out.join(card::FILE))).transpose()?;
        let history = History::open(out, first)?;
        if job.plan().is_connected() {
            // The servers' rows outlive a crash, so a restart needs to know how they began.
            saver.iter_mut().try_for_each(|saver| saver.save(first, &network.layers))?;
        }
        Ok(Run {
            job,
            options,
            data,
            card,
            network,
            saver,
            history,
            warnings,
            per_epoch,
            first,
            start,
        })
    }

    fn finish(mut self, observer: &mut dyn Observer) -> Result<Report> {
        let (mut ranking, mut not_training) = (Tally::default().finish(), Duration::ZERO);
        // An epoch whose last step was saved may not have been evaluated.
        let first_epoch = self.first.saturating_sub(1) / self.per_epoch;
        for epoch in first_epoch..self.options.epochs {
            let recorder = self.fit(epoch, observer)?;
            let (pause, step) = (Instant::now(), (epoch + 1) * self.per_epoch);
            if epoch + 1 == self.options.epochs {
                self.saver
                    .iter_mut()
                    .try_for_each(|saver| saver.save(step, &self.network.layers))?;
            }
            ranking = self.evaluate()?;
            if let Some(warning) = self
                .data
                .drift_warning(ranking.weight)
                .filter(|_| epoch == first_epoch && self.job.rank() == 0)
            {
                observer.warned(&warning);
                self.warnings.push(warning);
            }
            let done = recorder.finish(self.job, epoch + 1, ranking.scores())?;
            observer.evaluated(&done);
            self.history.add(done)?;
            not_training += pause.elapsed();
        }
        let report = self.report(ranking.scores(), self.start.elapsed() - not_training)?;
        if let Some(saving) = self.options.saving.as_ref().filter(|_| self.job.rank() == 0) {
            replace(&saving.out.join(page::FILE), &page::render(&self, &report, &ranking))?;
        }
        Ok(report)
    }

    fn share(&self) -> Share {
        Share { rank: self.job.rank(), workers: self.job.size() }
    }

    fn fit(&mut self, epoch: u64, observer: &mut dyn Observer) -> Result<Recorder> {
        let (&Settings { batch, seed, .. }, start) =
            (&self.options.settings, epoch * self.per_epoch);
        let mut step = self.first.max(start);
        let batches =
            self.data.train_batches(self.share(), batch, seed, epoch).starting_at(step - start);
        let mut recorder = Recorder::new(start..start + self.per_epoch, step);
        std::thread::scope(|scope| {
            let feed = feed::start(scope, batches, batch, self.network.table.clone());
            let feed = feed.map_err(Error::NoThread)?;
            steps::fit(self.job, &mut self.network, feed, &mut recorder, |loss, layers| {
                observer.stepped(loss);
                step += 1;
                self.saver.iter_mut().try_for_each(|saver| saver.after_step(step, layers))
            })
        })?;
        Ok(recorder)
    }

    /// Scores the test rows of all ranks.
    fn evaluate(&mut self) -> Result<Ranking> {
        let (mut own, mut all) = (Tally::default(), Tally::default());
        for batch in self.data.test_batches(self.share(), EVALUATION_BATCH * self.job.size()) {
            let batch = batch?;
            own.add(self.network.logits(&batch)?, &batch.labels, &batch.weights);
        }
        let gathered = self.job.named("test scores").allgather(&own.into_numbers())?;
        gathered.iter().for_each(|numbers| all.add_numbers(numbers));
        Some(all.finish()).filter(Ranking::is_finite).ok_or(Error::Diverged)
    }
}
