//! From the options to a trainer: the data, the settings, and the weights to start from.

use std::path::{Path, PathBuf};
use std::time::Instant;

use rowferry::{Checkpoint, Job};
use rowferry_dataset::{Dataset, MODEL_CONFIG_FILE, Order};
use serde_json::Value;

use super::checkpointer::Checkpointer;
use super::course::{Course, Progress, rows_to_set_aside};
use super::options::{Observer, Options, Start};
use super::report::Report;
use super::trainer::{Keeper, Trainer};
use crate::error::{Error, Result};
use crate::folder::ModelFolder;
use crate::folder::config::ModelConfig;
use crate::folder::history::History;
use crate::network::{Declaration, Network};
use crate::reading::{FieldReport, open_dataset};
use crate::settings::Settings;

/// Trains and evaluates as one rank of `job`.
pub fn train(job: &Job, options: &Options, observer: &mut dyn Observer) -> Result<Report> {
    job.install(|| set_up(job, options, observer)?.run())
}

fn set_up<'a>(
    job: &'a Job,
    options: &'a Options,
    observer: &'a mut dyn Observer,
) -> Result<Trainer<'a>> {
    let start = Instant::now();
    let open = |checkpoints| Checkpointer::open(job, checkpoints);
    let mut checkpointer = options.checkpoints.as_ref().map(open).transpose()?;
    let (mut data, order) = read(job, options, checkpointer.as_ref())?;
    let settings = settings(options, checkpointer.as_ref(), &data)?;
    if let Some(checkpointer) = &mut checkpointer {
        checkpointer.check(&settings, options, order, &data)?;
    }
    let batch = settings.batch as u64;
    let mut config = ModelConfig::new(&settings, data.columns());
    let mut network = declare(job, options, &config, &data)?;
    let resumed = match &mut checkpointer {
        Some(checkpointer) => checkpointer.resume(&mut network)?,
        None => None,
    };
    let (mut progress, path) = match resumed {
        Some((progress, path)) => (progress, Some(path)),
        None => {
            let init = options.init.as_ref().map(|(folder, _)| folder);
            network.check_table_is_free(init)?;
            if let Some(folder) = init {
                network.load(job, folder)?;
            }
            let set_aside = rows_to_set_aside(&data, batch, order, options.epochs);
            let set_aside = if options.sets_aside { set_aside } else { 0 };
            (Progress { set_aside, learns_held_out: true, ..Progress::default() }, None)
        }
    };
    data.set_aside(progress.set_aside, settings.seed);
    let course = Course::new(&data, batch, options.epochs, progress.learns_held_out);
    if let (Some(checkpointer), Some(path)) = (&mut checkpointer, &path) {
        if progress.set_aside > 0 && !options.sets_aside {
            let why = "it had no --no-valid".to_owned();
            return Err(Error::CannotResume { checkpoint: path.clone(), why });
        }
        // Files of test rows are never learnt, and may be others now.
        progress.outcome.take_if(|_| !data.holds_out() || !progress.learns_held_out);
        go_on(&mut progress, &course, checkpointer, &mut network, path)?;
    }
    observer.started(&Start {
        plan: &job.plan(),
        data: &data,
        settings: &settings,
        validates: data.valid_rows() > 0 && !course.is_plain_pass,
        resumed: path.as_deref().map(|path| (progress.step, path)),
    });
    let mut warnings = Vec::new();
    let mut fields: Vec<_> = data.fields().iter().map(|it| FieldReport::new(it, None)).collect();
    if job.rank() == 0 {
        warnings = [data.warnings(), doubts(options, &settings, &data, &course)].concat();
        for warning in &warnings {
            observer.warned(warning);
        }
        if path.is_none() && options.init.is_some() {
            let coverage = network.coverage(&data, Dataset::train_sample)?;
            for (field, (_, rates)) in fields.iter_mut().zip(coverage.rates()) {
                field.new = Some(rates.unseen);
            }
            observer.found_new_values(&fields);
        }
    }

    let out = options.checkpoints.as_ref().filter(|_| job.rank() == 0).map(|it| it.out.as_path());
    if let Some(out) = out {
        write_config(&mut config, out, path.is_some())?;
    }
    let history = History::open(out, progress.step)?;
    // The servers' rows outlive a crash, so a restart needs to know how they began.
    if job.plan().is_connected()
        && path.is_none()
        && let Some(checkpointer) = &mut checkpointer
    {
        checkpointer.save(&progress, &network.layers, false)?;
    }
    let scratch = data.scratch_folder().map_or_else(std::env::temp_dir, PathBuf::from);
    Ok(Trainer {
        job,
        observer,
        start_may_win: options.init.is_some()
            && data.given_valid_rows() > 0
            && course.max_epochs > 1,
        keeper: checkpointer.map_or_else(|| Keeper::Scratch(job.stash(scratch)), Keeper::folder),
        data,
        order,
        config,
        network,
        course,
        progress,
        out,
        history,
        warnings,
        fields,
        examples: 0,
        training: start.elapsed(),
    })
}

/// Where the run may not do what the user expects of its flags.
fn doubts(options: &Options, settings: &Settings, data: &Dataset, course: &Course) -> Vec<String> {
    let mut doubts = Vec::new();
    if data.valid_rows() == 0 && course.max_epochs > 1 && options.sets_aside {
        doubts.push("this run has no validation rows, so it keeps its last epoch, even if an earlier one was better".to_owned());
    }
    let idle = options.choices.without_effect(settings);
    if !idle.is_empty() {
        doubts.push(format!(
            "--model {} has no use for {}",
            settings.flags()[0].1,
            idle.join(" or ")
        ));
    }
    let has_learnt = |(folder, _): &(ModelFolder, Settings)| {
        let extra = Checkpoint::newest(&folder.path).and_then(|newest| newest.extra());
        let then: Value = serde_json::from_slice(&extra.unwrap_or_default()).unwrap_or_default();
        data.identity().iter().all(|(key, now)| key.starts_with("--") || then[key] == **now)
    };
    if options.init.as_ref().is_some_and(has_learnt) {
        doubts.push("the model of --init has learnt these very rows, so scores on any of them will be too good; give it new rows, or use --resume for more epochs".to_owned());
    }
    doubts
}

fn read(
    job: &Job,
    options: &Options,
    checkpointer: Option<&Checkpointer>,
) -> Result<(Dataset, Order)> {
    let mut source = options.source.clone();
    let mut order = options.order;
    if let Some(checkpointer) = checkpointer {
        checkpointer.restore(&mut source, &mut order);
    }
    let stop_signal = || checkpointer.map_or(Ok(None), Checkpointer::stop_signal);
    Ok((open_dataset(job, &source, &stop_signal)?, order.unwrap_or(Order::Shuffle)))
}

fn settings(
    options: &Options,
    checkpointer: Option<&Checkpointer>,
    data: &Dataset,
) -> Result<Settings> {
    let settings = match &options.init {
        Some((_, trained)) => options.choices.over(trained.clone()),
        None if checkpointer.is_some_and(Checkpointer::is_of_first_release) => {
            options.choices.over(Settings::of_first_release())
        }
        None => options.choices.for_data(data),
    };
    settings.check().map(|()| settings)
}

fn declare(job: &Job, options: &Options, config: &ModelConfig, data: &Dataset) -> Result<Network> {
    let [negatives, positives] = data.train_weight();
    // Half a row of each label keeps it finite.
    let half_row =
        ((negatives + positives) / data.train_rows() as f64 / 2.0).max(f64::MIN_POSITIVE);
    let declaration = Declaration {
        table: &options.table,
        wire: options.wire,
        spill: options.spill.as_ref(),
        examples: data.train_rows().min(config.settings.batch as u64).div_ceil(job.size() as u64),
        expects_load: options.init.is_some(),
        base_logit: ((positives + half_row) / (negatives + half_row)).ln() as f32,
    };
    Network::new(job, config, declaration)
}

/// Fits a resumed run to its `--epochs`. If those let it search on, its last passes are undone.
fn go_on(
    progress: &mut Progress,
    course: &Course,
    checkpointer: &mut Checkpointer,
    network: &mut Network,
    path: &Path,
) -> Result<()> {
    let (step, end) = (progress.search.steps, course.max_steps());
    if step > end {
        let why = format!("it is at step {step}, and --epochs now ends at step {end}");
        return Err(Error::CannotResume { checkpoint: path.to_owned(), why });
    }
    if course.has_ended(&progress.search) {
        return Ok(());
    }
    if progress.step > step {
        checkpointer.load_best(&mut network.layers)?;
    }
    progress.step = step;
    progress.outcome = None;
    progress.is_finished = false;
    Ok(())
}

fn write_config(config: &mut ModelConfig, out: &Path, is_resumed: bool) -> Result<()> {
    // The checkpoint stays a model while this run goes on from it.
    if is_resumed && let Ok(earlier) = ModelConfig::read(out) {
        for (field, earlier) in config.columns.fields.iter_mut().zip(earlier.columns.fields) {
            field.set_held_out(earlier.held_out());
        }
    }
    config.write(&out.join(MODEL_CONFIG_FILE))
}
