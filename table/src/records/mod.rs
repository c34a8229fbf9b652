//! Fixed-size records by id, which can grow old. A table keeps its rows in one [`Records`], and its
//! counts of ids that have no row yet in another.

mod map;
mod marks;
mod mirror;
mod saving;

pub(crate) use map::{Ageing, Records, absent_ids};
pub use mirror::Piece;
