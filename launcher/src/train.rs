//! `rowferry train`.

use anyhow::{Result, ensure};
use rowferry::internal::variables;
use rowferry::{Collective, DType, WhenFull};
use rowferry_ctr::data::{self, Columns, Source};
use rowferry_ctr::model::Kind;
use rowferry_ctr::saving::Saving;
use rowferry_ctr::train::{Options, Report, TrainError, train};

use crate::arguments::{JobFlags, ModelName, Train, WhenFullName, Wire};
use crate::progress::Progress;
use crate::rank::on_every_rank;
use crate::{Invocation, print, say};

pub(crate) fn run(arguments: &Train, invocation: &Invocation) -> Result<u8> {
    let options = options(arguments);
    ensure!(
        arguments.job.collective != Some(Collective::Nccl),
        "`train` computes on the CPU, so nccl has nothing to carry; drop --collective"
    );
    if !invocation.is_rank {
        data::check(&options.source)?;
    }
    let flags = JobFlags { max_restarts: arguments.max_restarts, ..arguments.job.clone() };
    let mut ending = None;
    let status = on_every_rank(flags, 1, invocation, |job| {
        let outcome = match train(job, &options, &mut Progress::new(job.rank() == 0, &options)) {
            Err(TrainError::Stopped { step, signal }) => Err((step, signal)),
            outcome => Ok(outcome?),
        };
        ending = Some((job.rank() == 0, outcome));
        Ok(())
    })?;
    // Only a job that has finished has a result; one that has not may be started again.
    match ending.filter(|_| status == 0) {
        Some((true, Ok(report))) => {
            print(if arguments.json {
                serde_json::to_string(&report)?
            } else {
                in_words(&report)
            })?;
            Ok(0)
        }
        Some((is_first, Err((step, signal)))) => {
            if is_first {
                let command = invocation.quoted(if arguments.resume { &[] } else { &["--resume"] });
                say(format_args!(
                    "stopped after step {step}, which is saved; to resume, run:\n  {command}"
                ));
            }
            // rowferry's own launcher has heard of the signal, and would take this for a failure.
            let is_supervised = std::env::var_os(variables::LAUNCHER).is_some();
            Ok(if is_supervised { 0 } else { 128 + signal as u8 })
        }
        _ => Ok(status),
    }
}

fn options(arguments: &Train) -> Options {
    let columns = Columns {
        label: arguments.label.clone(),
        positive: arguments.positive.clone(),
        drop: arguments.drop.clone(),
        numeric: arguments.numeric.clone(),
        multi: arguments.multi.clone(),
    };
    let files =
        Source::Files { train: arguments.data.clone(), test: arguments.test.clone(), columns };
    Options {
        source: if arguments.demo { Source::Demo } else { files },
        kind: match arguments.model {
            ModelName::Deepfm => Kind::DeepFm,
            ModelName::Fm => Kind::Fm,
            ModelName::Lr => Kind::Lr,
        },
        dim: arguments.dim,
        hidden: arguments.hidden.clone(),
        batch: arguments.batch,
        epochs: arguments.epochs,
        seed: arguments.seed,
        row_lr: arguments.row_lr,
        dense_lr: arguments.dense_lr,
        threads: arguments.threads,
        min_count: arguments.min_count,
        max_age: arguments.max_age,
        max_memory: arguments.memory.max_memory.map(|size| match arguments.memory.when_full {
            WhenFullName::Refuse => (size.as_u64(), WhenFull::Refuse),
            WhenFullName::Evict => (size.as_u64(), WhenFull::Evict),
        }),
        saving: arguments.out.clone().map(|out| Saving {
            out,
            every: arguments.checkpoint_every,
            resume: arguments.resume,
            keep: arguments.keep_checkpoints,
        }),
        wire: match arguments.wire {
            Wire::F32 => DType::F32,
            Wire::Bf16 => DType::BF16,
            Wire::F16 => DType::F16,
        },
    }
}

fn in_words(report: &Report) -> String {
    let Report { examples_per_second, steps, rows, digest, test_rows, .. } = report;
    let scores = match (report.auc, report.logloss) {
        (Some(auc), Some(logloss)) => {
            let best = report.best_auc.map(|best| format!(" (best possible {best:.4})"));
            format!(
                "AUC {auc:.4}{}, logloss {logloss:.4} on {test_rows} test rows",
                best.unwrap_or_default()
            )
        }
        (None, Some(logloss)) => format!(
            "logloss {logloss:.4} on {test_rows} test rows; no AUC, because they all have one label"
        ),
        (_, None) => "no scores, because no row was held out; pass --test FILE".to_owned(),
    };
    format!(
        "{scores}\n{steps} steps at {examples_per_second} examples/s, {rows} rows, digest {digest}"
    )
}
