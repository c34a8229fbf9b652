//! Why a collective failed.

use std::any::Any;
use std::time::Duration;

use rowferry_kernels::cuda::CudaError;

/// The result of a collective.
pub type Result<T, E = CollectiveError> = std::result::Result<T, E>;

/// Why a collective failed. After one failure the communicator refuses every later call.
#[derive(Clone, Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum CollectiveError {
    #[error(
        "ranks disagree: rank {first_rank} called {first}, but rank {second_rank} called {second}; \
         every rank must make the same collective calls in the same order"
    )]
    Mismatch { first_rank: usize, first: String, second_rank: usize, second: String },

    /// `missing` is empty if the backend cannot tell who is late.
    #[error(
        "{call}: no word from {} after {waited:.0?}; read their logs, or raise the timeout if they \
         are only slow",
        name_ranks(missing)
    )]
    Stalled { call: String, sequence: u64, missing: Vec<usize>, waited: Duration },

    /// The job ended the wait, for the reason given.
    #[error("{reason}")]
    Interrupted { reason: String, call: String },

    /// The ranks agree on a call that makes no sense.
    #[error("{0}")]
    Invalid(String),

    /// The backend or the operating system failed.
    #[error("{0}")]
    Transport(String),
}

impl From<CudaError> for CollectiveError {
    fn from(error: CudaError) -> Self {
        Self::Transport(error.0)
    }
}

impl CollectiveError {
    pub(crate) fn panicked(panic: &(dyn Any + Send)) -> Self {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        let why = formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("see its output");
        Self::Transport(format!("a collective panicked: {why}"))
    }

    pub(crate) fn transport(why: impl std::fmt::Display) -> Self {
        Self::Transport(why.to_string())
    }

    pub(crate) fn no_shared_memory(why: std::io::Error) -> Self {
        Self::Transport(format!("{why}; free some memory, or use `--collective pserver`"))
    }

    pub(crate) fn no_thread(why: impl std::fmt::Display) -> Self {
        Self::Transport(format!("cannot start a thread: {why}"))
    }
}

fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 8;
    let shown: Vec<String> = ranks.iter().take(SHOWN).map(usize::to_string).collect();
    match ranks.len() {
        0 => "the other ranks".to_owned(),
        1 => format!("rank {}", shown[0]),
        2..=SHOWN => format!("ranks {}", shown.join(", ")),
        more => format!("ranks {} and {} more", shown.join(", "), more - SHOWN),
    }
}
