//! `rowferry train`.

use anyhow::{Result, ensure};
use rowferry::{Collective, DType};
use rowferry_cluster::variables;
use rowferry_ctr::card::{Card, Settings};
use rowferry_ctr::data::{self, Columns, Source};
use rowferry_ctr::train::{Options, Report, Saving, train};
use rowferry_ctr::{Error, ModelFolder};

use crate::arguments::{JobFlags, Train, Wire};
use crate::progress::Progress;
use crate::rank::on_every_rank;
use crate::{Invocation, print, say, scoring, tuning};

pub(crate) fn run(arguments: &Train, invocation: &Invocation) -> Result<u8> {
    let options = options(arguments)?;
    ensure!(
        arguments.job.collective != Some(Collective::Nccl),
        "`train` computes on the CPU, so nccl has nothing to carry; drop --collective"
    );
    if !invocation.is_rank {
        data::check(&options.source)?;
    }
    tuning::schedule_for_throughput();
    let flags = JobFlags { max_restarts: arguments.max_restarts, ..arguments.job.clone() };
    let mut ending = None;
    let status = on_every_rank(flags, 1, invocation, |job| {
        let outcome = match train(job, &options, &mut Progress::new(job.rank() == 0, &options)) {
            Err(Error::Stopped { step, signal }) => Err((step, signal)),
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

fn options(arguments: &Train) -> Result<Options> {
    let init = arguments.init.as_deref().map(Card::read).transpose()?;
    let settings = arguments
        .settings_over(init.as_ref().map_or_else(Settings::default, |card| card.settings.clone()));
    init.iter().try_for_each(|card| settings.check_continues(&card.settings))?;
    let files = arguments
        .reading
        .source(&arguments.data, init.map_or_else(Columns::default, |card| card.columns));
    Ok(Options {
        source: if arguments.demo { Source::Demo } else { files },
        settings,
        epochs: arguments.epochs,
        table: arguments.table.clone(),
        init: arguments
            .init
            .clone()
            .map(|path| ModelFolder { path, may_be_unfinished: arguments.unfinished }),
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
    })
}

fn in_words(report: &Report) -> String {
    let Report { examples_per_second, steps, rows, digest, .. } = report;
    let scores = scoring::in_words(&report.scores, report.best_auc);
    format!(
        "{scores}\n{steps} steps at {examples_per_second} examples/s, {rows} rows, digest {digest}"
    )
}
