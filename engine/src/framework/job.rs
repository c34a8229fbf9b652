//! A job that has no single owner, as in a language with a garbage collector.

use std::net::IpAddr;

use crate::Result;
use crate::job::Job;

impl Job {
    /// [`finish`](Self::finish), through a reference. Later calls fail.
    pub fn finish_shared(&self) -> Result<()> {
        self.leave()?;
        self.state.worker.release_servers();
        Ok(())
    }

    /// [`abort`](Self::abort), through a reference.
    pub fn abort_shared(&self, cause: &str) {
        self.state.monitor().abort(cause);
    }

    /// Whether the job has finished or failed.
    pub fn has_ended(&self) -> bool {
        self.state.monitor().has_ended()
    }

    /// Whether the job's steps allow [`Checkpoints::rescue`](crate::Checkpoints::rescue).
    pub fn can_be_rescued(&self) -> bool {
        self.state.can_be_rescued
    }

    /// Whether the job has ended because a process has died or frozen.
    pub fn has_lost_a_peer(&self) -> bool {
        self.state.monitor().has_lost_a_peer()
    }

    /// Fails, as a step would, if the job has ended or this process is a fork of a rank.
    pub fn check_running(&self) -> Result<()> {
        self.state.monitor().check_running("a step")
    }

    /// An address of this host that ranks on other hosts can reach.
    pub fn outward_address(&self) -> Result<IpAddr> {
        self.state.monitor().outward_address()
    }

    /// Says in the plan what has become of an embedding, and why.
    pub fn explain_in_plan(&self, name: &str, choice: &str) {
        self.state.worker.plan.lock().add_choice(name, choice);
    }

    /// Lists dense weights that a framework holds in the plan.
    pub fn add_to_plan(&self, name: &str, description: &str) {
        self.state.worker.plan.lock().add_foreign(name, description);
    }
}
