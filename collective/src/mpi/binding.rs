//! The few MPI calls that rowferry makes, whichever way the library was bound.

use std::fmt;
use std::ops::Range;

use rowferry_tensor::DType;

use crate::Result;

/// MPIs that share a binary interface and a kind of launcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpiFamily {
    /// Open MPI.
    OpenMpi,
    /// MPICH, and those built on it: Intel MPI, MVAPICH, Cray MPICH.
    Mpich,
}

impl MpiFamily {
    /// The family that a library's or a launcher's version text names, if any.
    pub fn named_in(version: &str) -> Option<Self> {
        let names = |names: &[&str]| names.iter().any(|name| version.contains(name));
        if names(&["Open MPI", "OpenRTE"]) {
            return Some(Self::OpenMpi);
        }
        names(&["MPICH", "MVAPICH", "Intel(R) MPI", "HYDRA"]).then_some(Self::Mpich)
    }
}

impl fmt::Display for MpiFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::OpenMpi { "Open MPI" } else { "MPICH" })
    }
}

/// Which ranks take part in a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Group {
    All,
    /// The ranks that passed `true` to [`Binding::split_leaders`].
    Leaders,
}

/// MPIs send a message of this many words at once, and a longer one only when its receiver asks.
pub(super) const EAGER_WORDS: usize = 480;

/// Sends the first words of a buffer to one rank, and receives from another behind them. The words
/// go in messages of [`EAGER_WORDS`], and a shorter one ends them.
#[derive(Clone, Copy)]
pub(super) struct Relay {
    pub receiver: usize,
    pub sent_words: usize,
    pub sender: usize,
    /// What comes is shorter than the rest of the buffer.
    pub first_free_word: usize,
}

impl Relay {
    pub(super) fn messages(self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..=self.sent_words).step_by(EAGER_WORDS);
        starts.map(move |start| start..self.sent_words.min(start + EAGER_WORDS))
    }
}

/// How far the program has come with MPI by itself.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lifecycle {
    NotStarted,
    Running { allows_any_thread: bool },
    Finalized,
}

/// Buffers are aligned to their elements and shorter than 2³¹ bytes. All calls use a private copy
/// of `MPI_COMM_WORLD`, so that they never meet the program's own.
pub(super) trait Binding: Send {
    fn version(&self) -> String;

    fn state(&self) -> Lifecycle;

    /// Starts MPI, and returns whether any thread may call it, one at a time.
    fn initialize(&mut self) -> Result<bool>;

    /// Copies the world, and returns this process's rank and the size.
    fn join(&mut self) -> Result<(usize, usize)>;

    fn split_leaders(&mut self, is_leader: bool) -> Result<()>;

    /// Sends and receives at once, and calls `pause` whenever that is not yet done. If `pause` fails,
    /// the call is abandoned: MPI keeps `scratch`, and must not be used again.
    fn relay_polling(
        &mut self,
        relay: Relay,
        scratch: &mut Vec<u64>,
        pause: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()>;

    /// Sums f32, f64, i32 or i64 in place.
    fn sum(&mut self, group: Group, dtype: DType, data: &mut [u8]) -> Result<()>;

    fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()>;

    fn allgather(&mut self, group: Group, data: &[u8], output: &mut [u8]) -> Result<()>;

    fn all_to_all(&mut self, group: Group, data: &[u8], output: &mut [u8]) -> Result<()>;

    /// Frees what `join` made, and ends MPI if `initialize` started it.
    fn leave(&mut self) -> Result<()>;
}
