//! The environment variables by which a launcher, or a user, talks to `Job::init`.

use std::fmt::Display;
use std::str::FromStr;

use crate::{Error, Result};

/// This process's number: its rank, or the worker count plus its server number.
pub const RANK: &str = "ROWFERRY_RANK";
/// The number of ranks.
pub const SIZE: &str = "ROWFERRY_SIZE";
/// The job's secret.
pub const TOKEN: &str = "ROWFERRY_TOKEN";
/// Where the `rowferry` command that started this process listens.
pub const LAUNCHER: &str = "ROWFERRY_LAUNCHER";
/// The route for dense gradients.
pub const COLLECTIVE: &str = "ROWFERRY_COLLECTIVE";
/// The longest wait for a live peer, in seconds.
pub const TIMEOUT: &str = "ROWFERRY_TIMEOUT";
/// When set, rank 0 prints the plan before its first step.
pub const SHOW_PLAN: &str = "ROWFERRY_SHOW_PLAN";

/// The value of a variable. An empty one counts as unset.
pub(crate) fn read<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let value = value.to_string_lossy();
    let parsed = value.trim().parse();
    parsed.map(Some).map_err(|why| Error::invalid(format!("{name} is {value:?}: {why}")))
}

/// The value of a variable that must come with `reason`.
pub(crate) fn require<T: FromStr<Err: Display>>(name: &str, reason: &str) -> Result<T> {
    read(name)?.ok_or_else(|| {
        Error::invalid(format!("{reason} is set, but {name} is not; set both or neither"))
    })
}
