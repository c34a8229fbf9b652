//! Parses the files into scratch, with the work shared among the workers of each host. Start at
//! `load`. A `pass` gives each worker a `share` of the bytes, and a `survey` settles the types.

mod checksum;
mod cuts;
mod load;
mod pass;
mod pipes;
mod readers;
mod share;
mod survey;

pub(crate) use cuts::spread;
pub(crate) use load::{Loaded, load};
pub(crate) use pipes::copy_pipes;
pub(crate) use readers::Readers;
pub use readers::{Alone, Peers};
pub(crate) use share::Totals;
