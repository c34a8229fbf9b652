//! Finds a file's format and the names of its columns. Start at `detect`.

mod delimited;
mod detect;
mod implied;
mod libsvm;

pub(crate) use detect::Header;
pub(crate) use implied::{IMPLIED_LABEL, criteo_counts, criteo_fields, implied_names};
pub(crate) use libsvm::LIBSVM_HASHED_AS;
