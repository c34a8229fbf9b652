//! What rows show: counts of distinct ids, values that a model has not seen, and warnings.

mod profile;
mod unseen;
mod warnings;

pub use profile::Profile;
pub use unseen::{Coverage, Judgement};
