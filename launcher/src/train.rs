//! `rowferry train`.

use anyhow::Result;
use rowferry::{DType, WhenFull};
use rowferry_ctr::data::{self, Columns, Source};
use rowferry_ctr::model::Kind;
use rowferry_ctr::train::{Options, Report, train};

use crate::arguments::{ModelName, Train, WhenFullName, Wire};
use crate::progress::Progress;
use crate::rank::on_every_rank;
use crate::{Invocation, print};

pub(crate) fn run(arguments: &Train, invocation: &Invocation) -> Result<u8> {
    let options = options(arguments);
    if !invocation.is_rank {
        data::check(&options.source)?;
    }
    on_every_rank(arguments.job.clone(), 1, invocation, |job| {
        let mut progress = Progress::new(job.rank() == 0, options.batch);
        let report = train(job, &options, &mut progress)?;
        drop(progress);
        if job.rank() == 0 {
            let text =
                if arguments.json { serde_json::to_string(&report)? } else { in_words(&report) };
            print(text)?;
        }
        Ok(())
    })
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
