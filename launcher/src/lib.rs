//! The `rowferry` command, as a library. No compatibility promise, except for the command line.
//!
//! `arguments` defines the commands. `rank` runs one of them as a job, and `run` a user's program.

mod arguments;
mod bench;
mod doctor;
mod inspect;
mod listening;
mod progress;
mod rank;
mod run;
mod score;
mod scoring;
mod serve;
mod tables;
mod token;
mod train;
mod tuning;

use std::ffi::OsString;
use std::io::Write;

use anyhow::{Context, Result};
use arguments::{Arguments, Command, JobFlags};
use clap::{CommandFactory, Parser};
use rowferry_cluster::JobSize;
use rowferry_cluster::supervisor::{self, Launch, Output, log as say};

/// How this process was started, so that it can start more of itself.
struct Invocation {
    /// The program, and any arguments that come before the command's own.
    itself: Vec<OsString>,
    arguments: Vec<OsString>,
    /// Whether a launcher started this process as one rank of its own command.
    is_rank: bool,
}

impl Invocation {
    /// This command with `more` arguments, for the user to paste into a shell.
    fn quoted(&self, more: &[&str]) -> String {
        let own =
            self.arguments.iter().skip(self.is_rank.into()).map(|word| word.to_string_lossy());
        let mut words: Vec<_> = own.collect();
        // After `--` they would be no flags.
        words.splice(1..1, more.iter().map(|&word| word.into()));
        let words = ["rowferry"].into_iter().chain(words.iter().map(|word| &**word));
        shlex::try_join(words).expect("arguments hold no NUL")
    }

    /// The job that `flags` describe, whose ranks run `program`.
    fn launch(&self, flags: &JobFlags, program: Vec<OsString>, output: Output) -> Result<Launch> {
        let size = JobSize { workers: flags.workers.unwrap_or(1), servers: flags.own_servers() };
        anyhow::ensure!(
            flags.min_workers.is_none_or(|least| least <= size.workers),
            "--min-workers is more than the job's {} workers; lower it, or raise -n",
            size.workers
        );
        Ok(Launch {
            size,
            settings: flags.settings()?,
            program,
            rowferry: self.itself.clone(),
            output,
            max_restarts: flags.max_restarts,
            min_workers: flags.min_workers,
            resume_command: self.quoted(&[]),
        })
    }
}

/// All commands and their flags.
pub fn command() -> clap::Command {
    Arguments::command()
}

/// Runs the command with `arguments`, which exclude the program's name, and returns its exit
/// status. `itself` is the command line that starts this function in a new process.
pub fn main(arguments: Vec<OsString>, itself: Vec<OsString>) -> u8 {
    let with_name = std::iter::once("rowferry".into()).chain(arguments.iter().cloned());
    let parsed = match Arguments::try_parse_from(with_name) {
        Ok(parsed) => parsed,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    tuning::keep_freed_memory();
    let invocation = Invocation { itself, arguments, is_rank: parsed.as_rank };
    dispatch(parsed.command, &invocation).unwrap_or_else(|error| {
        say(format_args!("error: {error:#}"));
        1
    })
}

fn dispatch(command: Command, invocation: &Invocation) -> Result<u8> {
    match command {
        Command::Train(arguments) => train::run(&arguments, invocation),
        Command::Predict(arguments) => scoring::predict(&arguments),
        Command::Eval(arguments) => scoring::evaluate(&arguments),
        Command::Score(arguments) => score::run(&arguments),
        Command::Export(arguments) => scoring::export(&arguments),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut self::command(), "rowferry", &mut script);
            print(String::from_utf8_lossy(&script)).map(|()| 0)
        }
        Command::Run(arguments) => run::run(arguments, invocation),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Tables(arguments) => tables::run(&arguments).map(|()| 0),
        Command::Bench(benchmark) => bench::run(&benchmark, invocation),
        Command::Inspect(arguments) => inspect::run(&arguments),
        Command::Doctor => doctor::run(invocation),
        Command::Rank { program } => Ok(supervisor::exec_as_rank(&program)?),
        // The launcher reports why a job failed.
        Command::Shard => Ok(rowferry_cluster::serve_shard().is_err().into()),
    }
}

/// Writes a line of the command's result to stdout.
fn print(line: impl std::fmt::Display) -> Result<()> {
    std::io::stdout().write_all(format!("{line}\n").as_bytes()).context("cannot print the result")
}

/// Prints a result on one line of JSON, or else in `words`.
fn print_as(is_json: bool, result: &impl serde::Serialize, words: String) -> Result<()> {
    print(if is_json { serde_json::to_string(result)? } else { words })
}
