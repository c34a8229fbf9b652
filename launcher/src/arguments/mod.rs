//! The command line. `commands` lists the commands, and the other files have their flags.

mod bench;
mod commands;
mod data;
mod job;
mod serve;
mod tables;
mod train;

pub(crate) use bench::{
    Bench, BenchAllreduce, BenchCheckpoint, BenchKernels, BenchRead, BenchRows,
};
pub(crate) use commands::{Arguments, Command, Run};
pub(crate) use data::{Eval, Export, FormatName, Predict};
pub(crate) use job::JobFlags;
pub(crate) use serve::{ListenFlags, Score, Serve, WhenFullName};
pub(crate) use tables::{Tables, TablesAction};
pub(crate) use train::{Inspect, OrderName, Train, Wire};
