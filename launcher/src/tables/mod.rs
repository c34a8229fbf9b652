//! `rowferry tables`: the `administrator` calls the servers, and the `command` prints what it finds.

mod administrator;
mod command;

pub(crate) use command::run;
