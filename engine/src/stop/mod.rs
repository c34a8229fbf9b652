//! Stopping early on a signal, with all ranks at the same step.

mod signals;

pub use signals::SIGNAL_ECHO;
pub(crate) use signals::{Watch, pass_to_self};

use crate::{Group, ReduceOp, Result};

impl Watch {
    /// The signal that has reached the launcher or any rank, if one has. A collective call.
    pub(crate) fn agree(&self, group: &Group) -> Result<Option<i32>> {
        let member = &group.core.member;
        let mut signal = [self.signal().max(member.alarm().stop_signal())];
        group.allreduce(&mut signal, ReduceOp::Max)?;
        let signal = Some(signal[0]).filter(|&signal| signal > 0);
        Ok(signal.inspect(|&signal| member.say_stopping(signal)))
    }
}
