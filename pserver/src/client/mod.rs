//! A worker's side of the protocol.
//!
//! Every method returns at once with a [`PendingCall`]. Operations run in the background, each on all
//! shards at a time, and each starts only after all that were asked for before it. Start at `handle` and
//! `round`. Only a round in `lockstep` runs on the caller's thread.

mod bags;
mod exchange;
mod failover;
mod handle;
mod hosts;
mod link;
mod listing;
mod lockstep;
mod look_ahead;
mod lookup;
mod parts;
mod pending;
mod queries;
mod relay;
mod remote;
mod round;
mod scoped;
mod selection;
mod send;
mod session;
mod settings;
mod successor;
mod tables;

pub use bags::BagGradient;
pub use exchange::ExchangeChannel;
pub use handle::{Client, Turn};
pub use listing::{Copies, Listed};
pub use lockstep::LockstepRound;
pub use lookup::{Fetched, Lookup};
pub use pending::PendingCall;
pub(crate) use relay::{Relay, RelayRequest};
pub(crate) use remote::{Dialling, Remote, reason};
pub use round::HeldNorms;
pub use scoped::run_scoped;
pub use selection::Selection;
pub use send::{Contribution, Gradient};
pub use settings::{Address, Replication, Settings};
pub use tables::{Cursor, Page, Summary};
