//! The order of the rows, and their division into batches and among workers. Start at `batches`.

mod batch;
mod batches;
mod random;
mod schedule;

pub use batch::Batch;
pub(crate) use batch::BatchBuilder;
pub use batches::Batches;
pub(crate) use batches::RowSource;
pub(crate) use random::Random;
pub(crate) use schedule::Order;
pub use schedule::{SHUFFLE_WINDOW, Worker};
