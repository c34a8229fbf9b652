//! Finds a file's format and the names of its columns. Start at `detect`.

mod delimited;
mod detect;
mod implied;
mod json_lines;
mod libsvm;

pub(crate) use detect::{Format, Header};
pub(crate) use implied::{IMPLIED_LABEL, criteo_counts, criteo_fields, implied_names};
pub(crate) use json_lines::{KEY_SAMPLE_ROWS, merge_keys};
pub(crate) use libsvm::{LIBSVM_SAMPLE_ROWS, has_libsvm_fields, libsvm_fields};
