//! Runs one rank's search for the best weights, and then its last passes.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use rowferry::{Dense, Job, Stash};
use rowferry_dataset::{Dataset, MODEL_CONFIG_FILE, Order, Worker};

use super::checkpointer::Checkpointer;
use super::course::{Course, Progress};
use super::evaluation::{Outcome, evaluate, importances};
use super::loader;
use super::options::{Observer, Pass};
use super::page::{PAGE_FILE, Page};
use super::rates::Rates;
use super::recorder::Recorder;
use super::report::{Disk, Report, Validation, rows_and_digest};
use super::search::Check;
use super::steps::Steps;
use crate::error::Result;
use crate::folder::atomic::write_atomically;
use crate::folder::config::ModelConfig;
use crate::folder::history::History;
use crate::metrics::{Evaluation, auc};
use crate::network::Network;
use crate::reading::FieldReport;
use crate::settings::Settings;

/// Fewer test rows may all be known by chance, so the model does not keep their rates.
const MIN_TELLING_ROWS: u64 = 10;

/// Where the best weights are kept.
pub(super) enum Keeper {
    Folder(Box<Checkpointer>),
    Scratch(Stash),
}

impl Keeper {
    pub(super) fn folder(checkpointer: Checkpointer) -> Keeper {
        Keeper::Folder(Box::new(checkpointer))
    }

    fn save_best(&mut self, progress: &Progress, layers: &[Dense], has_ended: bool) -> Result<()> {
        match self {
            Keeper::Folder(checkpointer) => checkpointer.save_best(progress, layers),
            Keeper::Scratch(_) if has_ended => Ok(()),
            Keeper::Scratch(stash) => Ok(stash.save(&Vec::from_iter(layers))?),
        }
    }

    fn load_best(&mut self, layers: &mut [Dense]) -> Result<()> {
        match self {
            Keeper::Folder(checkpointer) => checkpointer.load_best(layers),
            Keeper::Scratch(stash) => Ok(stash.load(&mut Vec::from_iter(layers))?),
        }
    }
}

pub(super) struct Trainer<'a> {
    pub job: &'a Job,
    pub observer: &'a mut dyn Observer,
    pub data: Dataset,
    pub order: Order,
    pub config: ModelConfig,
    pub network: Network,
    pub course: Course,
    pub progress: Progress,
    pub keeper: Keeper,
    /// Whether the weights of `--init` are checked too. They may have learnt a validation sample.
    pub start_may_win: bool,
    /// The folder to write to, on rank 0 alone.
    pub out: Option<&'a Path>,
    pub history: History,
    pub warnings: Vec<String>,
    pub fields: Vec<FieldReport>,
    /// Those that this job has trained on, and the time for that and for reading the data.
    pub examples: u64,
    pub training: Duration,
}

impl Trainer<'_> {
    pub(super) fn run(mut self) -> Result<Report> {
        if let Err(error) = self.train() {
            self.rescue();
            return Err(error);
        }
        self.report()
    }

    /// Saves the last committed step, if the job has lost only a worker.
    fn rescue(&mut self) {
        if let Keeper::Folder(checkpointer) = &mut self.keeper
            && self.job.can_be_rescued()
            && self.job.has_lost_a_peer()
            && let Some(saved) =
                checkpointer.rescue(&self.progress, &self.network.layers).transpose()
        {
            self.observer.rescued(saved);
        }
    }

    fn train(&mut self) -> Result<()> {
        let plain_pass = self.search()?;
        let [set_aside, held_out] = self.course.last_passes(&self.progress.search);
        let is_untouched = self.progress.step == set_aside.start && held_out.end > set_aside.start;
        if is_untouched && self.progress.search.best.is_none() {
            // A resume with more epochs starts from here.
            self.keeper.save_best(&self.progress, &self.network.layers, true)?;
        }
        let mut recorder =
            plain_pass.unwrap_or_else(|| Recorder::new(0..held_out.end, self.progress.step));
        self.fit(Pass::SetAside, set_aside.clone(), set_aside.end, &mut recorder)?;
        if self.progress.outcome.is_none() {
            let evaluation = self.test()?;
            if self.course.is_plain_pass {
                self.history.add(recorder.finish(self.job, 1, evaluation.scores(), None)?)?;
            }
            let outcome = self.examine(&evaluation)?;
            self.progress.outcome = Some(outcome.shared(self.job)?);
        }
        let mut recorder = Recorder::new(0..held_out.end, self.progress.step);
        self.fit(Pass::HeldOut, held_out.clone(), held_out.end, &mut recorder)?;
        self.progress.is_finished = true;
        if let Keeper::Folder(checkpointer) = &mut self.keeper {
            checkpointer.save(&self.progress, &self.network.layers, true)?;
        }
        Ok(())
    }

    /// Leaves the best weights in the network. A plain pass has yet to end, so it returns its recorder.
    fn search(&mut self) -> Result<Option<Recorder>> {
        let per_epoch = self.course.steps_per_epoch;
        if self.course.is_plain_pass {
            let mut recorder =
                Recorder::new(0..per_epoch + self.course.set_aside_steps, self.progress.step);
            self.fit(Pass::Epoch(1), 0..per_epoch, per_epoch, &mut recorder)?;
            return Ok(Some(recorder));
        }
        if self.start_may_win && self.progress.step == 0 && self.progress.search.checks.is_empty() {
            self.whole_or_undone(Self::check_start)?;
        }
        let mut recorder = None;
        // A step that was saved may not have had its check.
        while !self.course.has_ended(&self.progress.search)
            || self.progress.search.checked < self.progress.search.steps
        {
            let end = self.course.next_check(self.progress.search.checked);
            let epoch = end.div_ceil(per_epoch);
            let steps = (epoch - 1) * per_epoch..epoch * per_epoch;
            let new = || Recorder::new(steps.clone(), self.progress.step);
            let mut current = recorder.take().unwrap_or_else(new);
            self.fit(Pass::Epoch(epoch), steps, end, &mut current)?;
            recorder = self.whole_or_undone(|this| this.check(epoch, current))?;
        }
        Ok(None)
    }

    /// A rescue must not save a check as done whose best weights were not kept or brought back.
    fn whole_or_undone<T>(&mut self, check: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let before = self.progress.search.clone();
        check(self).inspect_err(|_| self.progress.search = before)
    }

    fn check_start(&mut self) -> Result<()> {
        let Some(check) = self.validate()? else { return Ok(()) };
        self.progress.search.judge(check);
        self.observer.checked(&check, &check, Some(check.rate));
        self.keeper.save_best(&self.progress, &self.network.layers, false)
    }

    /// Keeps the weights or goes back to the best. It returns the recorder if its epoch goes on.
    fn check(&mut self, epoch: u64, recorder: Recorder) -> Result<Option<Recorder>> {
        let check = self.validate()?;
        let search = &mut self.progress.search;
        search.checked = search.steps;
        let is_best = check.map(|check| search.judge(check));
        let has_ended = self.course.has_ended(search);
        if let (Some(check), Some(best)) = (&check, &search.best) {
            self.observer.checked(check, best, (!has_ended).then(|| search.rate()));
        }
        let mut recorder = Some(recorder);
        let is_epoch_over = has_ended || search.steps.is_multiple_of(self.course.steps_per_epoch);
        if let Some(recorder) = recorder.take_if(|_| is_epoch_over) {
            let done = recorder.finish(self.job, epoch, self.test()?.scores(), check)?;
            if check.is_none() && !has_ended {
                self.observer.evaluated(&done);
            }
            self.history.add(done)?;
        }
        match is_best {
            Some(true) => self.keeper.save_best(&self.progress, &self.network.layers, has_ended)?,
            Some(false) => self.keeper.load_best(&mut self.network.layers)?,
            None => {}
        }
        Ok(recorder)
    }

    /// There is no check without validation rows that have weight.
    fn validate(&mut self) -> Result<Option<Check>> {
        let worker = self.worker();
        let batches = |size| self.data.valid_batches(worker, size);
        let scores = evaluate(self.job, &mut self.network, batches)?.scores();
        let search = &self.progress.search;
        Ok(scores.logloss.map(|logloss| Check {
            step: search.steps,
            epoch: search.steps as f64 / self.course.steps_per_epoch as f64,
            auc: scores.auc,
            logloss,
            rate: search.rate(),
        }))
    }

    fn test(&mut self) -> Result<Evaluation> {
        let worker = self.worker();
        evaluate(self.job, &mut self.network, |size| self.data.test_batches(worker, size))
    }

    fn worker(&self) -> Worker {
        Worker { rank: self.job.rank(), world_size: self.job.size() }
    }

    fn rates(&self, pass: Pass, steps: Range<u64>) -> Rates {
        let search = &self.progress.search;
        let share = search.best.map_or(1.0, |best| best.rate);
        match pass {
            Pass::Epoch(_) => Rates::Search(search.rate()),
            Pass::SetAside if self.course.is_plain_pass => Rates::Search(1.0),
            Pass::SetAside => Rates::Cooling(share, steps),
            Pass::HeldOut => {
                let weight = 2.0 / (1.0 + f64::from(self.data.replay().factor));
                Rates::RowsAlone { share, weight }
            }
        }
    }

    /// Goes on with a pass that has these `steps`, until step `end`.
    fn fit(
        &mut self,
        pass: Pass,
        steps: Range<u64>,
        end: u64,
        recorder: &mut Recorder,
    ) -> Result<()> {
        let taken = self.progress.step;
        if taken >= end {
            return Ok(());
        }
        let start = Instant::now();
        let rates = self.rates(pass, steps.clone());
        let worker = self.worker();
        let Self { job, data, network, progress, observer, keeper, .. } = self;
        let settings = &self.config.settings;
        let Settings { batch, seed, .. } = *settings;
        let batches = match pass {
            Pass::Epoch(epoch) => data.train_batches(worker, batch, self.order, seed, epoch - 1),
            Pass::SetAside => data.set_aside_batches(worker, batch, seed),
            Pass::HeldOut => data.held_out_batches(worker, batch, seed),
        };
        let rows_until = |step: u64| batches.rows().min((step - steps.start) * batch as u64);
        self.examples += rows_until(end) - rows_until(taken);
        let batches = batches.starting_at(taken - steps.start).take((end - taken) as usize);
        observer.passing(pass, taken..steps.end);
        std::thread::scope(|scope| {
            let loader = loader::start(scope, batches, batch, network.table.clone())?;
            Steps { job, network, recorder, settings, rates, taken }.fit(loader, |loss, layers| {
                observer.stepped(loss);
                progress.step += 1;
                progress.search.steps += u64::from(matches!(pass, Pass::Epoch(_)));
                match keeper {
                    Keeper::Folder(checkpointer) => checkpointer.after_step(progress, layers),
                    Keeper::Scratch(_) => Ok(()),
                }
            })
        })?;
        self.training += start.elapsed();
        Ok(())
    }

    /// Finds all that the test rows can show, before they are learnt. It writes the config, so that
    /// no finished model lacks the rates of its test rows.
    fn examine(&mut self, evaluation: &Evaluation) -> Result<Outcome> {
        let mut outcome = Outcome {
            scores: evaluation.scores(),
            roc: evaluation.roc(),
            calibration: evaluation.calibration(),
            ..Outcome::default()
        };
        if self.job.rank() > 0 {
            return Ok(outcome);
        }
        let coverage = self.network.coverage(&self.data, Dataset::test_sample)?;
        let rates = coverage.rates();
        for (place, field) in self.config.columns.fields.iter_mut().enumerate() {
            let rates = rates.get(place).map(|&(_, rates)| rates);
            field.set_held_out(rates.filter(|_| self.data.test_rows() >= MIN_TELLING_ROWS));
            let new = self.fields[place].new;
            outcome.fields.push(FieldReport { new, ..FieldReport::new(field, rates) });
        }
        outcome.warnings = self.data.unseen_warnings(&coverage);
        outcome.warnings.extend(self.data.drift_warning(evaluation.weight));
        for warning in &outcome.warnings {
            self.observer.warned(warning);
        }
        if let Some(out) = self.out {
            let importances = importances(&mut self.network, &self.data)?;
            for (field, importance) in outcome.fields.iter_mut().zip(importances) {
                field.importance = importance;
            }
            self.config.write(&out.join(MODEL_CONFIG_FILE))?;
        }
        Ok(outcome)
    }

    fn report(self) -> Result<Report> {
        let Progress { step, search, outcome, .. } = &self.progress;
        let outcome = outcome.clone().unwrap_or_default();
        let plan = self.job.plan();
        let disk = self
            .network
            .table
            .disk_usage()?
            .map(|usage| Disk { hit_rate: usage.hit_rate(), usage });
        let (rows, digest) = rows_and_digest(self.job, &self.network)?;
        let truth = self.data.true_test_logits();
        let report = Report {
            scores: outcome.scores.clone(),
            verdict: outcome.scores.verdict(),
            validation: search.best.map(|best| Validation::new(best, self.data.valid_rows())),
            epochs: search.steps as f64 / self.course.steps_per_epoch as f64,
            settings: self.config.settings.clone(),
            examples_per_second: (self.examples as f64 / self.training.as_secs_f64()).round(),
            steps: *step,
            workers: self.job.size(),
            servers: plan.servers(),
            collective: plan.collective().to_string(),
            rows,
            digest: format!("{digest:032x}"),
            disk,
            skipped_rows: self.data.skipped_rows(),
            fields: outcome.fields.clone(),
            warnings: [&self.warnings[..], &outcome.warnings].concat(),
            best_auc: truth.and_then(|(logits, labels)| auc(&logits, &labels)),
        };
        if let Some(out) = self.out {
            let page = Page {
                report: &report,
                outcome: &outcome,
                epochs: &self.history.epochs,
                checks: &search.checks,
                train_rows: self.data.train_rows() + self.data.held_out_rows(),
                config: &self.config,
                network: &self.network,
                plan: plan.to_string(),
            };
            write_atomically(&out.join(PAGE_FILE), &page.render())?;
        }
        Ok(report)
    }
}
