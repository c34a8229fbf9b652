//! A server's variables. A [`Parameter`] is a `slab` of all its rows, or a `lookup_table`.

mod gradient;
mod initial;
mod lookup_table;
mod slab;
mod stored;

pub(crate) use gradient::Gradient;
pub(crate) use slab::Part;
pub(crate) use stored::Parameter;
