//! What each column is for, and how its cells become ids, labels and weights. Trained models
//! depend on every rule here. Start at `field`, which has the types. `inference` chooses among them.

mod field;
mod inference;
mod kind;
mod label;
mod list;
mod number;
mod options;
mod quantiles;
mod quantity;
mod spelling;
mod time;
mod version1;

pub(crate) use field::Dialect;
pub use field::{Field, Rates};
pub(crate) use inference::Evidence;
pub use kind::FieldKind;
pub(crate) use label::LabelRule;
pub(crate) use list::needs_quotes;
pub(crate) use number::{DecimalMark, parse_number};
pub use options::{Columns, Flags, LibSvm, LineStart, Purpose};
pub(crate) use quantiles::{cuts, fewest};
pub(crate) use quantity::Quantity;
pub(crate) use spelling::{Misfit, normalize, split_feature};
pub use time::DateOrder;
pub(crate) use version1::write_feature_token;
