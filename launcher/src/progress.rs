//! Shows how training goes: a bar on a terminal, and a line now and then in a log.

use std::ops::Range;
use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use rowferry_cluster::variables;
use rowferry_ctr::train::{Check, Observer, Options, Pass, Start};
use rowferry_ctr::{Epoch, FieldReport};

use crate::{inspect, say, scoring};

const BAR_INTERVAL: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// With no more decimals than it needs, and two at most.
pub(crate) fn epochs(count: f64) -> f64 {
    (count * 100.0).round() / 100.0
}

pub(crate) struct Progress {
    is_shown: bool,
    batch: usize,
    bar: ProgressBar,
    pass: Pass,
    /// These three count the run's steps: at the end of the pass, at `start`, and now.
    steps: u64,
    first: u64,
    done: u64,
    should_resume: bool,
    start: Instant,
    last_shown: Instant,
    /// Of the losses since then.
    loss_sum: f64,
    loss_count: u32,
}

impl Progress {
    pub(crate) fn new(is_shown: bool, options: &Options) -> Self {
        let now = Instant::now();
        Self {
            is_shown,
            batch: 0,
            pass: Pass::Epoch(1),
            should_resume: options.checkpoints.as_ref().is_some_and(|saving| saving.resume),
            first: 0,
            bar: ProgressBar::hidden(),
            steps: 0,
            done: 0,
            start: now,
            last_shown: now,
            loss_sum: 0.0,
            loss_count: 0,
        }
    }

    fn status(&self) -> String {
        let steps_per_second = (self.done - self.first) as f64 / self.start.elapsed().as_secs_f64();
        let loss = (self.loss_count > 0)
            .then(|| format!("loss {:.4}, ", self.loss_sum / f64::from(self.loss_count)));
        let left = Duration::try_from_secs_f64((self.steps - self.done) as f64 / steps_per_second);
        let pass = match self.pass {
            Pass::Epoch(epoch) => format!("epoch {epoch}"),
            Pass::SetAside => "the last training rows".to_owned(),
            Pass::HeldOut => "learning the test rows".to_owned(),
        };
        format!(
            "{pass}: step {}/{}, {}{:.0} examples/s, {:#} left",
            self.done,
            self.steps,
            loss.unwrap_or_default(),
            steps_per_second * self.batch as f64,
            HumanDuration(left.unwrap_or(Duration::from_secs(u32::MAX.into())))
        )
    }
}

impl Observer for Progress {
    fn started(&mut self, &Start { plan, data, settings, validates, resumed }: &Start<'_>) {
        self.batch = settings.batch;
        if self.is_shown {
            // Under `rowferry run`, the job shows its plan itself.
            if std::env::var_os(variables::SHOW_PLAN).is_none() {
                say(plan);
            }
            say(inspect::summary(data));
            let flags = settings.flags_in_effect().into_iter();
            let flags: Vec<_> = flags.map(|(flag, value)| format!("{flag} {value}")).collect();
            say(format_args!("settings: {}", flags.join(" ")));
            if validates {
                let source = if data.given_valid_rows() > 0 {
                    "of --valid"
                } else {
                    "from the training rows"
                };
                say(format_args!("validating on {} rows {source}", data.valid_rows()));
            }
            match resumed {
                Some((step, path)) => {
                    say(format_args!("resuming after step {step}, from {}", path.display()))
                }
                None if self.should_resume => {
                    say("there is no checkpoint to resume, so this run starts from step 0")
                }
                None => {}
            }
            let style = ProgressStyle::with_template("{wide_bar} {msg}");
            self.bar =
                ProgressBar::new(0).with_style(style.unwrap_or(ProgressStyle::default_bar()));
        }
        self.last_shown = Instant::now();
    }

    fn passing(&mut self, pass: Pass, steps: Range<u64>) {
        self.pass = pass;
        (self.first, self.done, self.steps) = (steps.start, steps.start, steps.end);
        self.start = Instant::now();
        self.bar.set_length(steps.end - steps.start);
    }

    fn stepped(&mut self, loss: Option<f32>) {
        self.done += 1;
        if let Some(loss) = loss {
            self.loss_sum += f64::from(loss);
            self.loss_count += 1;
        }
        let interval = if self.bar.is_hidden() { LOG_INTERVAL } else { BAR_INTERVAL };
        let is_due = self.last_shown.elapsed() >= interval;
        if !(self.is_shown && is_due) {
            return;
        }
        if self.bar.is_hidden() {
            say(self.status());
        } else {
            self.bar.set_position(self.done - self.first);
            self.bar.set_message(self.status());
        }
        self.last_shown = Instant::now();
        self.loss_sum = 0.0;
        self.loss_count = 0;
    }

    fn checked(&mut self, check: &Check, best: &Check, next_rate: Option<f64>) {
        let auc = check.auc.map(|auc| format!("AUC {auc:.4}, ")).unwrap_or_default();
        let mut line =
            format!("epoch {}: validation {auc}logloss {:.4}", epochs(check.epoch), check.logloss);
        if best.step != check.step {
            line += &format!("; back to epoch {}", epochs(best.epoch));
        }
        if let Some(rate) = next_rate.filter(|&rate| rate < check.rate) {
            line += &format!("; the rates fall to 1/{:.0}", 1.0 / rate);
        }
        if self.is_shown {
            self.bar.suspend(|| say(line));
        }
    }

    fn evaluated(&mut self, epoch: &Epoch) {
        if self.is_shown && epoch.scores.test_rows > 0 {
            let scores = scoring::describe(&epoch.scores, None);
            self.bar.suspend(|| say(format_args!("epoch {}: {scores}", epoch.epoch)));
        }
    }

    fn found_new_values(&mut self, fields: &[FieldReport]) {
        for FieldReport { name, new, .. } in fields {
            if let Some(share @ 0.001..) = new {
                let percent = 100.0 * share;
                let line = format!(
                    "column {name:?} has new values in {percent:.1}% of the rows; they will be learnt"
                );
                self.bar.suspend(|| say(line));
            }
        }
    }

    fn rescued(&mut self, step: Result<u64, rowferry_ctr::Error>) {
        match step {
            Ok(step) => say(format_args!(
                "a worker is lost; saved step {step}, the last that was committed"
            )),
            Err(error) => say(format_args!(
                "warning: a worker is lost, and the last step cannot be saved: {error}"
            )),
        }
    }

    fn warned(&mut self, warning: &str) {
        self.bar.suspend(|| scoring::warn(warning));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
