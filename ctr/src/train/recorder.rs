//! Collects the losses and times of an epoch.

use std::ops::Range;
use std::time::Instant;

use rowferry::{Job, ReduceOp};
use rowferry_timeline::Track;

use super::search::Check;
use crate::error::Result;
use crate::folder::history::{Epoch, Phase, VERSION};
use crate::metrics::Scores;

/// The most points of the loss curve in one epoch.
const POINTS: u64 = 100;

const PHASES: [Phase; 6] =
    [Phase::Read, Phase::WaitForRows, Phase::Forward, Phase::Backward, Phase::Update, Phase::Save];

/// This rank's losses and times in an epoch that is under way.
pub(super) struct Recorder {
    epoch: Range<u64>,
    /// The steps that it has seen.
    seen: Range<u64>,
    /// For each interval of steps, the sums of weight times loss and of weight.
    intervals: Vec<[f64; 2]>,
    steps_per_interval: u64,
    seconds: [f64; PHASES.len()],
    last_lap: Instant,
}

impl Recorder {
    pub(super) fn new(epoch: Range<u64>, start_step: u64) -> Recorder {
        Recorder {
            steps_per_interval: (epoch.end - epoch.start).div_ceil(POINTS),
            epoch,
            seen: start_step..start_step,
            intervals: vec![[0.0; 2]; POINTS as usize],
            seconds: Default::default(),
            last_lap: Instant::now(),
        }
    }

    /// The time since the last lap went into no step.
    pub(super) fn skip_lap(&mut self) {
        self.last_lap = Instant::now();
    }

    /// The time since the last lap went into `phase`.
    pub(super) fn lap(&mut self, phase: Phase) {
        let start = std::mem::replace(&mut self.last_lap, Instant::now());
        rowferry_timeline::since(start, Track::Phases, format_args!("{phase:?}"));
        self.seconds[phase as usize] += (self.last_lap - start).as_secs_f64();
    }

    pub(super) fn record_step(&mut self, loss: f32, weight: f64) {
        let index = (self.seen.end - self.epoch.start) / self.steps_per_interval;
        let interval = &mut self.intervals[index as usize];
        interval[0] += weight * f64::from(loss);
        interval[1] += weight;
        self.seen.end += 1;
    }

    /// Sums it with the other ranks'.
    pub(super) fn finish(
        self,
        job: &Job,
        epoch: u64,
        scores: Scores,
        valid: Option<Check>,
    ) -> Result<Epoch> {
        let mut sums = [&self.seconds[..], self.intervals.as_flattened()].concat();
        job.named("epoch").allreduce(&mut sums, ReduceOp::Sum)?;
        let (seconds, intervals) = sums.split_at(PHASES.len());
        let intervals = intervals.as_chunks::<2>().0;
        let mean = |&[sum, weight]: &[f64; 2]| (weight > 0.0).then(|| sum / weight);
        let last_step = |interval: u64| {
            self.seen.end.min(self.epoch.start + interval * self.steps_per_interval)
        };
        let steps = (self.seen.end - self.seen.start) * job.size() as u64;
        let times = seconds.iter().filter_map(|seconds| mean(&[1e3 * seconds, steps as f64]));
        let total = [0, 1].map(|part| intervals.iter().map(|sums| sums[part]).sum());
        let point = |(interval, sums)| Some((last_step(interval), mean(sums)?));
        Ok(Epoch {
            version: VERSION,
            epoch,
            step: self.seen.end,
            train_loss: mean(&total),
            scores,
            valid_auc: valid.and_then(|check| check.auc),
            valid_logloss: valid.map(|check| check.logloss),
            ms_per_step: PHASES.into_iter().zip(times).collect(),
            losses: (1..).zip(intervals).filter_map(point).collect(),
        })
    }
}
