//! `rowferry train`.

use std::time::Duration;

use anyhow::{Result, ensure};
use rowferry::{Collective, DType};
use rowferry_cluster::variables;
use rowferry_ctr::train::{CheckpointOptions, Options, Report, train};
use rowferry_ctr::{Error, ModelConfig, ModelFolder};
use rowferry_dataset::{Columns, Order, Source};

use crate::arguments::{JobFlags, OrderName, Train, Wire};
use crate::progress::{self, Progress};
use crate::rank::{is_launcher, on_every_rank};
use crate::{Invocation, print_as, say, scoring, tuning};

pub(crate) fn run(arguments: &Train, invocation: &Invocation) -> Result<u8> {
    let options = options(arguments)?;
    ensure!(
        arguments.job.collective != Some(Collective::Nccl),
        "`train` computes on the CPU, so it cannot use nccl; drop --collective"
    );
    let flags = JobFlags {
        max_restarts: arguments.max_restarts,
        min_workers: arguments.min_workers,
        ..arguments.job.clone()
    };
    if !invocation.is_rank && is_launcher(&flags)? {
        if arguments.max_restarts > 0 {
            options.source.check_repeatable()?;
        }
        // How a resumed run reads its files is in its checkpoint.
        if !arguments.resume {
            options.source.check()?;
        }
    }
    tuning::schedule_for_throughput();
    let mut rank_result = None;
    let status = on_every_rank(flags, 1, invocation, |job| {
        let result = match train(job, &options, &mut Progress::new(job.rank() == 0, &options)) {
            Err(Error::Stopped { step, signal }) => Err((step, signal)),
            result => Ok(result?),
        };
        rank_result = Some((job.rank() == 0, result));
        Ok(())
    })?;
    // Only a job that has finished has a result; one that has not may be started again.
    match rank_result.filter(|_| status == 0) {
        Some((true, Ok(report))) => {
            print_as(arguments.json, &report, describe(&report)).map(|()| 0)
        }
        Some((is_first, Err((step, signal)))) => {
            if is_first {
                let command = invocation.quoted(if arguments.resume { &[] } else { &["--resume"] });
                let when = match step {
                    Some(step) => format!("after step {step}, which is saved"),
                    None => "while reading the data, before any step".to_owned(),
                };
                say(format_args!("stopped {when}; to resume, run:\n  {command}"));
            }
            // rowferry's own launcher has heard of the signal, and would take this for a failure.
            let is_supervised = std::env::var_os(variables::LAUNCHER).is_some();
            Ok(if is_supervised { 0 } else { 128 + signal as u8 })
        }
        _ => Ok(status),
    }
}

fn options(arguments: &Train) -> Result<Options> {
    let choices = arguments.choices();
    let memory = &arguments.memory;
    ensure!(
        memory.spill_dir.is_none() || memory.max_memory.is_some(),
        "--spill-dir needs --max-memory SIZE"
    );
    memory.check()?;
    let mut columns = Columns::default();
    let mut init = None;
    if let Some(path) = &arguments.init {
        let trained = ModelConfig::read(path)?;
        choices.over(trained.settings.clone()).check_matches(&trained.settings)?;
        columns = trained.columns;
        let folder =
            ModelFolder { path: path.clone(), allow_unfinished: arguments.unfinished, cap: None };
        init = Some((folder, trained.settings));
    }
    let timeout = rowferry_cluster::Settings::default().with_environment()?.timeout;
    let timeout = arguments.job.timeout.or(timeout);
    columns.flags.timeout = timeout.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Ok(Options {
        source: match arguments.demo {
            true => Source::Demo,
            false => arguments.reading.source(&arguments.data, columns)?,
        },
        order: arguments.order.map(|name| match name {
            OrderName::Shuffle => Order::Shuffle,
            OrderName::File => Order::File,
        }),
        choices,
        epochs: arguments.epochs.0,
        sets_aside: !arguments.no_valid,
        table: arguments.table.clone(),
        spill: memory.max_memory.map(|size| size.as_u64()).zip(memory.spill_dir.clone()),
        init,
        checkpoints: arguments.out.clone().map(|out| CheckpointOptions {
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
    })
}

fn describe(report: &Report) -> String {
    let Report { examples_per_second, steps, rows, digest, .. } = report;
    let scores = scoring::describe(&report.scores, report.best_auc);
    let mut lines = vec![scores];
    lines.extend(report.verdict.clone());
    if let Some(best) = &report.validation {
        let [best, all] = [best.epoch, report.epochs].map(progress::epochs);
        lines.push(format!("the weights are those of epoch {best} of {all}"));
    }
    lines.extend(report.disk.map(|disk| disk.to_string()));
    lines.push(format!(
        "{steps} steps at {examples_per_second} examples/s, {rows} rows, digest {digest}"
    ));
    lines.join("\n")
}
