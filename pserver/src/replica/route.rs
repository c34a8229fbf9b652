//! What a call to a replica says of itself, and why a replica sends it back.

use std::error::Error;

use http::HeaderValue;
use serde::{Deserialize, Serialize};
use tonic::{Code, Status};

use crate::proto::Caller;

/// The metadata of a call, as JSON. A call without it is for replica 0, and from no job with replicas.
pub(crate) const ROUTE: &str = "rowferry-route";
const FAULT: &str = "rowferry-fault";

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Route {
    pub replica: usize,
    pub duty: Option<Duty>,
}

/// What the caller's map says that the replica is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Duty {
    pub caller: Caller,
    pub epoch: u64,
    pub role: Role,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Role {
    Primary,
    /// A primary with no backup.
    Alone,
    Backup,
}

impl Route {
    pub(crate) fn header(&self) -> HeaderValue {
        let text = serde_json::to_string(self).expect("it has only numbers and names");
        text.try_into().expect("those are ASCII")
    }

    pub(crate) fn of_header(header: Option<&HeaderValue>) -> Result<Self, Status> {
        let Some(header) = header else { return Ok(Self::default()) };
        let route = serde_json::from_slice(header.as_bytes()).ok();
        let is_valid = |it: &Self| it.replica < 2 && it.duty.is_none_or(|it| it.epoch < 1 << 62);
        route
            .filter(is_valid)
            .ok_or_else(|| Status::invalid_argument(format!("{ROUTE} is malformed")))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    /// The replica is in a later epoch, or about to be. Call again.
    Moved,
    /// It lacks earlier parts of this send.
    LacksParts,
    /// It does not have the job, as after a restart.
    Gone,
    BackupSilent,
    BackupBehind,
    /// The other replica has newer rows of a table.
    PrimaryBehind,
}

const NAMES: [(Fault, &str); 6] = [
    (Fault::Moved, "moved"),
    (Fault::LacksParts, "lacks-parts"),
    (Fault::Gone, "gone"),
    (Fault::BackupSilent, "backup-silent"),
    (Fault::BackupBehind, "backup-behind"),
    (Fault::PrimaryBehind, "primary-behind"),
];

impl Fault {
    pub(crate) fn because(self, why: impl Into<String>) -> Status {
        self.mark(Status::unavailable(why))
    }

    pub(crate) fn mark(self, mut status: Status) -> Status {
        for (_, name) in NAMES.iter().filter(|(fault, _)| *fault == self) {
            status.metadata_mut().insert(FAULT, name.parse().expect("it is ASCII"));
        }
        status
    }

    pub(crate) fn of(status: &Status) -> Option<Self> {
        let found = status.metadata().get(FAULT)?;
        NAMES.iter().find(|(_, name)| found == name).map(|&(fault, _)| fault)
    }
}

/// Whether the server is unreachable, is shutting down, or has been restarted.
pub(crate) fn is_loss(status: &Status) -> bool {
    // Only a status made on this side, from a broken connection, has a source.
    status.source().is_some()
        || status.code() == Code::Aborted
        || Fault::of(status) == Some(Fault::Gone)
}
