//! Loading a checkpoint into a job that is not quite the one that saved it.

use rowferry_pserver::proto;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::job::Job;
use crate::table::{Table, declare_table};

/// How a job's tables may differ from those of a checkpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoadOptions {
    /// They may have other optimizers, whose state starts afresh.
    pub is_weights_only: bool,
    /// They may have a greater height.
    pub may_grow: bool,
    /// The checkpoint may have further tables, which are left out.
    pub may_skip: bool,
}

/// A table as a checkpoint declares it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableInCheckpoint(pub(super) proto::Table);

impl TableInCheckpoint {
    /// Its name in the files.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.0.width as usize
    }

    /// What its ids are below, if that is limited.
    pub fn height(&self) -> Option<u64> {
        self.0.height
    }

    /// The name of its rule in the protocol, such as `RULE_ADAM`.
    pub fn rule(&self) -> &'static str {
        self.0.rule().as_str_name()
    }

    /// Declares an empty table like it, under another `name`, to load it into and read it from.
    pub fn declare(&self, job: &Job, name: &str) -> Result<Table> {
        let origin = self.0.origin().to_owned();
        declare_table(job, proto::Table { name: name.to_owned(), origin, ..self.0.clone() })
    }
}
