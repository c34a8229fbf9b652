//! A rank's part in one update of rows.

use std::sync::Arc;
use std::{fmt, mem};

use rowferry_pserver::{Contribution, Gradient, HeldNorms, LockstepRound, Lookup};
use rowferry_serialization::Rope;

use crate::job::{Group, Job, JobState};
use crate::rows::{Prefetch, PreparedIds, RowGradient};
use crate::table::{Norms, Table};
use crate::{Error, Result};

/// Collects a rank's row gradients, and the look-ups that travel with them.
///
/// Every rank must send every round, even with nothing in it. The shards wait for all, and apply
/// Σ weight × gradient / Σ weight.
#[must_use = "a round changes nothing until it is sent"]
pub struct Round {
    state: Arc<JobState>,
    optimizer: String,
    pub(super) weight: f64,
    gradients: Vec<Gradient>,
    lookups: Vec<Lookup>,
    /// Its prefetches can tell by this that waiting would be in vain.
    is_unsent: Arc<()>,
    /// If set, the round is a collective of this group, in which each rank does its own shard's work.
    lockstep: Option<Group>,
}

/// A round whose gradients the shards have merged, but not applied. All ranks must end it alike.
#[derive(Debug)]
#[must_use = "a round changes nothing until it is committed"]
pub struct HeldRound {
    round: Round,
    norms: HeldNorms,
}

impl Job {
    /// Begins a round in which this rank's gradients count with `weight`. Each `optimizer`, which is
    /// just a name, has a sequence of rounds of its own.
    pub fn round(&self, optimizer: &str, weight: f64) -> Result<Round> {
        self.state.monitor().check_running("a step")?;
        self.state.check_no_rows_are_lost()?;
        if !(0.0..=f32::MAX.into()).contains(&weight) {
            return Err(Error::invalid(format!(
                "a step's weight is {weight}, but must be finite and not negative"
            )));
        }
        Ok(Round {
            state: self.state.clone(),
            optimizer: optimizer.to_owned(),
            weight,
            gradients: Vec::new(),
            lookups: Vec::new(),
            is_unsent: Arc::default(),
            lockstep: self.state.is_alone_on_its_core.then(|| self.named(optimizer)),
        })
    }
}

impl Round {
    /// Has the round run on the caller's thread, where the plan allows that. It is then a collective
    /// of `job`, so all ranks must choose alike.
    pub(super) fn run_in_lockstep(&mut self, job: &Job) {
        self.lockstep = self.state.allows_lockstep.then(|| job.named(&self.optimizer));
    }

    pub(super) fn is_in_lockstep(&self) -> bool {
        self.lockstep.is_some()
    }

    /// Adds a gradient. A value in it that is not finite ends the job, unless the weight is 0.
    pub fn add(&mut self, gradient: RowGradient) -> Result<()> {
        self.check_trains(&gradient.table)?;
        if self.weight > 0.0 {
            self.gradients.push(gradient.check()?);
        }
        Ok(())
    }

    pub(super) fn check_trains(&self, table: &Table) -> Result<()> {
        table.check_owner(&self.state)?;
        table.optimizer_for_step().map(drop)
    }

    /// Asks for rows as they are after this round. Wait for them only once it has been sent.
    pub fn prefetch(&mut self, ids: PreparedIds) -> Result<Prefetch> {
        let (lookup, prefetch) =
            ids.start(&self.state, Arc::downgrade(&self.is_unsent), u64::MAX)?;
        self.lookups.push(lookup);
        Ok(prefetch)
    }

    /// Sends the round. The shards may apply it in the background, and every later prefetch sees that.
    pub fn send(mut self) -> Result<()> {
        if self.state.can_be_rescued {
            return self.hold()?.commit(Some(1.0));
        }
        self.start()?;
        let contribution = self.take_contribution();
        if let Some(group) = &self.lockstep {
            let sent = take_turn(group)?.send(contribution, self.lookups)?;
            return self.state.monitor().wait_or_fail(&sent);
        }
        *self.state.last_round.lock() = Some(self.state.client().send(contribution, self.lookups));
        Ok(())
    }

    /// Has the shards merge all ranks' gradients and hold them, and waits for their norm.
    pub fn hold(self) -> Result<HeldRound> {
        self.merge(false)
    }

    /// Like [`hold`](Self::hold), and [`HeldRound::norms`] then knows each table.
    pub fn hold_with_norms(self) -> Result<HeldRound> {
        self.merge(true)
    }

    fn merge(mut self, by_table: bool) -> Result<HeldRound> {
        self.start()?;
        let contribution = self.take_contribution();
        let held = match &self.lockstep {
            Some(group) => take_turn(group)?.hold(contribution, by_table)?,
            None => self.state.client().hold(contribution, by_table),
        };
        let norms = self.state.monitor().wait_or_fail(&held)?;
        Ok(HeldRound { round: self, norms })
    }

    fn start(&self) -> Result<()> {
        self.state.monitor().check_running("a step")?;
        self.state.wait_for_last_round()?;
        self.state.monitor().waits().start_round(&self.optimizer);
        Ok(())
    }

    fn take_contribution(&mut self) -> Contribution {
        let gradients = mem::take(&mut self.gradients);
        Contribution { optimizer: self.optimizer.clone(), weight: self.weight, gradients }
    }
}

impl HeldRound {
    /// The sum of squares of the merged gradient. It has the same bits on every rank.
    pub fn squared_norm(&self) -> f64 {
        self.norms.squares
    }

    /// Those of one table's merged gradient, after [`Round::hold_with_norms`].
    pub fn norms(&self, table: &Table) -> Option<Norms> {
        self.norms.tables.get(table.name()).copied().map(Norms::of)
    }

    /// [`Round::prefetch`].
    pub fn prefetch(&mut self, ids: PreparedIds) -> Result<Prefetch> {
        self.round.prefetch(ids)
    }

    /// Applies the gradient times `scale`, perhaps in the background, or drops it if there is none.
    pub fn commit(self, scale: Option<f32>) -> Result<()> {
        self.round.start()?;
        let Round { state, optimizer, lookups, lockstep, .. } = self.round;
        if let Some(group) = &lockstep {
            let sent = take_turn(group)?.commit(&optimizer, scale, lookups)?;
            return state.monitor().wait_or_fail(&sent);
        }
        *state.last_round.lock() = Some(state.client().commit(optimizer, scale, lookups));
        Ok(())
    }
}

type Incoming = Result<Option<Vec<Vec<u8>>>>;

/// Waits until a round that has just started may run on this thread.
fn take_turn(group: &Group) -> Result<LockstepRound<'_, impl FnMut(Vec<Rope>) -> Incoming>> {
    let monitor = group.state.monitor();
    let client = group.state.client();
    // A prefetch sees all of this round or none of it, and one from before it none.
    let rounds_before = monitor.waits().started().rounds - 1;
    let turn = monitor.wait_behind(rounds_before, &client.take_turn())?;
    Ok(client.in_lockstep(turn, |messages| match group.size() {
        1 => Ok(None),
        _ => group.run(|ops| ops.exchange_messages(messages)),
    }))
}

impl fmt::Debug for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Round({:?}, weight {})", self.optimizer, self.weight)
    }
}
