//! The order of the rows, and their division into batches and among workers. Start at `batches`.

mod batch;
mod batches;
mod encoded;
mod random;
mod schedule;
mod subset;

pub use batch::Batch;
pub(crate) use batch::BatchBuilder;
pub use batches::Batches;
pub(crate) use batches::RowSource;
pub(crate) use encoded::{EncodedRows, Row, RowDecoder, RowShape};
pub(crate) use random::Random;
pub(crate) use schedule::{BLOCK_ROWS, Shuffle};
pub use schedule::{Order, SHUFFLE_WINDOW, Worker};
pub(crate) use subset::{Sample, Subset};
