//! What each epoch did: its losses, scores and times, which are the lines of `metrics.jsonl`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Instant;

use rowferry::{Job, ReduceOp};
use rowferry_timeline::Track;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::metrics::Scores;
use crate::replace::replace;

const FILE: &str = "metrics.jsonl";
const VERSION: u32 = 1;
/// The most points of the loss curve in one epoch.
const POINTS: u64 = 100;

/// The parts of a step, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    Read,
    WaitForRows,
    Forward,
    Backward,
    Update,
    Save,
}

const PHASES: [Phase; 6] =
    [Phase::Read, Phase::WaitForRows, Phase::Forward, Phase::Backward, Phase::Update, Phase::Save];

/// One line of the file. docs/models.md says what the fields mean.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Epoch {
    version: u32,
    pub epoch: u64,
    pub step: u64,
    pub train_loss: Option<f64>,
    #[serde(flatten)]
    pub scores: Scores,
    pub(super) ms_per_step: BTreeMap<Phase, f64>,
    pub(super) losses: Vec<(u64, f64)>,
}

/// This rank's losses and times in an epoch that is under way.
pub(super) struct Recorder {
    epoch: Range<u64>,
    /// The steps that it has seen.
    seen: Range<u64>,
    /// For each run of steps, the sums of weight times loss and of weight.
    runs: Vec<[f64; 2]>,
    steps_per_run: u64,
    seconds: [f64; PHASES.len()],
    last_lap: Instant,
}

impl Recorder {
    pub(super) fn new(epoch: Range<u64>, first: u64) -> Recorder {
        let steps_per_run = (epoch.end - epoch.start).div_ceil(POINTS);
        let (runs, seconds) = (vec![[0.0; 2]; POINTS as usize], Default::default());
        Recorder {
            epoch,
            seen: first..first,
            runs,
            steps_per_run,
            seconds,
            last_lap: Instant::now(),
        }
    }

    /// The time since the last lap went into `phase`.
    pub(super) fn lap(&mut self, phase: Phase) {
        let start = std::mem::replace(&mut self.last_lap, Instant::now());
        rowferry_timeline::since(start, Track::Phases, format_args!("{phase:?}"));
        self.seconds[phase as usize] += (self.last_lap - start).as_secs_f64();
    }

    pub(super) fn stepped(&mut self, loss: f32, weight: f64) {
        let run =
            &mut self.runs[((self.seen.end - self.epoch.start) / self.steps_per_run) as usize];
        *run = [run[0] + weight * f64::from(loss), run[1] + weight];
        self.seen.end += 1;
    }

    /// Joins it with the other ranks'.
    pub(super) fn finish(self, job: &Job, epoch: u64, scores: Scores) -> Result<Epoch> {
        let mut sums = [&self.seconds[..], self.runs.as_flattened()].concat();
        job.named("epoch").allreduce(&mut sums, ReduceOp::Sum)?;
        let (seconds, runs) = (&sums[..PHASES.len()], sums[PHASES.len()..].as_chunks::<2>().0);
        let mean = |&[sum, weight]: &[f64; 2]| (weight > 0.0).then(|| sum / weight);
        let last_step = |run: u64| self.epoch.end.min(self.epoch.start + run * self.steps_per_run);
        let steps = (self.seen.end - self.seen.start) * job.size() as u64;
        let times = seconds.iter().filter_map(|seconds| mean(&[1e3 * seconds, steps as f64]));
        Ok(Epoch {
            version: VERSION,
            epoch,
            step: self.epoch.end,
            train_loss: mean(&[0, 1].map(|part| runs.iter().map(|run| run[part]).sum())),
            scores,
            ms_per_step: PHASES.into_iter().zip(times).collect(),
            losses: (1..)
                .zip(runs)
                .filter_map(|(run, sums)| Some((last_step(run), mean(sums)?)))
                .collect(),
        })
    }
}

/// The step of the last epoch in a model's metrics, or 0. `None` if the folder has no metrics.
pub(crate) fn last_evaluated_step(folder: &Path) -> Option<u64> {
    let text = fs::read_to_string(folder.join(FILE)).ok()?;
    let epochs = text.lines().filter_map(|line| serde_json::from_str::<Epoch>(line).ok());
    Some(epochs.map(|epoch| epoch.step).max().unwrap_or(0))
}

/// The epochs so far, on the rank that writes the file.
#[derive(Default)]
pub(super) struct History {
    path: Option<PathBuf>,
    pub(super) epochs: Vec<Epoch>,
}

impl History {
    /// Keeps what the file says up to step `first`, after which this run starts.
    pub(super) fn open(folder: Option<&Path>, first: u64) -> Result<History> {
        let Some(path) = folder.map(|folder| folder.join(FILE)) else {
            return Ok(History::default());
        };
        let text = fs::read_to_string(&path).unwrap_or_default();
        // A crash may have cut the last line.
        let lines = text.lines().filter_map(|line| {
            Some((format!("{line}\n"), serde_json::from_str::<Epoch>(line).ok()?))
        });
        let (kept, epochs): (String, _) = lines.filter(|(_, epoch)| epoch.step <= first).unzip();
        replace(&path, &kept).map(|()| History { path: Some(path), epochs })
    }

    pub(super) fn add(&mut self, epoch: Epoch) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        if self.epochs.last().is_none_or(|last| last.epoch < epoch.epoch) {
            let line = serde_json::to_string(&epoch).map_err(Error::writing(path))? + "\n";
            let file = File::options().append(true).create(true).open(path);
            file.and_then(|mut file| file.write_all(line.as_bytes()))
                .map_err(Error::writing(path))?;
            self.epochs.push(epoch);
        }
        Ok(())
    }
}
