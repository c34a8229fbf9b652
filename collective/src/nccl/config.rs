//! What a rank needs to join NCCL.

use std::sync::Arc;

use super::library::UniqueId;
use crate::WaitPolicy;

/// One rank's settings for NCCL.
#[allow(missing_docs)]
pub struct NcclConfig {
    pub id: UniqueId,
    pub rank: usize,
    pub size: usize,
    pub gpu: usize,
    pub wait_policy: WaitPolicy,
    /// Ends the job. The watchdog calls it, since the program may be blocked on its GPU.
    pub fail: Arc<dyn Fn(&str) + Send + Sync>,
}
