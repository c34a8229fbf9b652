//! What each column is for, and how its cells become ids, labels and weights. Trained models
//! depend on every rule here. The column types are in `field`.

mod field;
mod label;
mod number;
mod options;

pub(crate) use field::normalize;
pub use field::{Field, FieldKind};
pub(crate) use label::LabelRule;
pub(crate) use number::{DecimalMark, parse_number};
pub use options::{Columns, Purpose};
