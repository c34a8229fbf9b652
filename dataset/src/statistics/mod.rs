//! What a dataset's rows show: counts of distinct ids, and warnings.

mod profile;
mod warnings;

pub use profile::Profile;
