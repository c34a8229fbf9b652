//! Which job may change a table, and whose its rows are. No I/O, and time is an argument.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::lease::Lease;

/// The job that made a table's rows what they are, and the run of checkpoints that it is part of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Owner {
    pub job: u64,
    pub run: u64,
    /// The job has loaded a checkpoint of that run, and saved none. It may be a restart of the run,
    /// or may only begin from its model.
    pub is_borrowed: bool,
    /// The rows are only those that a model starts from.
    pub is_initial: bool,
}

impl Owner {
    pub(crate) fn new(job: u64, run: u64) -> Self {
        Self { job, run, ..Self::default() }
    }
}

/// Why a job may not have a table.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("is in use by {0}; wait for that job to end, or use another table")]
    MaybeHeld(String),
    #[error("is no longer this job's: {0}")]
    Ended(String),
}

#[derive(Default)]
pub(crate) struct Ownership {
    holder: Option<Arc<Lease>>,
    /// The jobs that read a frozen table, and count on its rows to stay.
    readers: Vec<Arc<Lease>>,
    /// Earlier holders that went silent. Each may go on for as long as the rows are as it left them.
    expired: Vec<Arc<Lease>>,
    pub owner: Option<Owner>,
}

fn is_same(user: &Arc<Lease>, job: Option<&Arc<Lease>>) -> bool {
    job.is_some_and(|job| Arc::ptr_eq(user, job))
}

impl Ownership {
    /// A live job other than `job` that holds or reads the table.
    pub(crate) fn other_user(&self, job: Option<&Arc<Lease>>, now: Instant) -> Option<Arc<Lease>> {
        let mut users = self.holder.iter().chain(&self.readers);
        users.find(|user| !is_same(user, job) && user.is_live(now)).cloned()
    }

    /// Any number of jobs may read a frozen table, which nobody can change while another does.
    pub(crate) fn share(&mut self, job: &Arc<Lease>) {
        self.readers.retain(|reader| !Arc::ptr_eq(reader, job) && reader.end_reason().is_none());
        self.readers.push(job.clone());
    }

    /// Gives the table to `job`, or with none, makes sure that no live job has it.
    pub(crate) fn take(&mut self, job: Option<&Arc<Lease>>, now: Instant) -> Result<(), Refusal> {
        if let Some(why) = job.and_then(|job| job.end_reason()) {
            return Err(Refusal::Ended(why.to_owned()));
        }
        if let Some(other) = self.other_user(job, now) {
            return Err(Refusal::MaybeHeld(other.name.clone()));
        }
        if let Some(earlier) = std::mem::replace(&mut self.holder, job.cloned()) {
            self.expired.push(earlier);
        }
        self.expired.retain(|earlier| !is_same(earlier, job) && earlier.end_reason().is_none());
        Ok(())
    }

    /// Like `take`, for a change of rows. That ends the jobs that held the table before.
    pub(crate) fn change(
        &mut self,
        table: &str,
        job: Option<&Arc<Lease>>,
        now: Instant,
    ) -> Result<(), Refusal> {
        self.take(job, now)?;
        self.expired.extend(self.readers.extract_if(.., |reader| !is_same(reader, job)));
        for earlier in self.expired.drain(..) {
            let successor = job.map_or("another client", |job| &job.name);
            earlier.end(format!(
                "this job was silent for {:.0?}, and {successor} has changed table {table:?} \
                 meanwhile; resume from a checkpoint, with another table",
                earlier.silence(now)
            ));
        }
        Ok(())
    }

    /// Makes the rows `job`'s. Unless they were already, they begin a run of its own.
    pub(crate) fn adopt(&mut self, job: u64) -> &mut Owner {
        self.owner.take_if(|owner| owner.job != job);
        self.owner.get_or_insert(Owner::new(job, job))
    }

    /// A job that finishes without having saved to the run that it loaded was no restart of it.
    pub(crate) fn note_finished(&mut self, job: u64) {
        if self.owner.is_some_and(|owner| owner.job == job && owner.is_borrowed) {
            self.owner = Some(Owner::new(job, job));
        }
    }

    /// Whether that job, as a part of that run, loses nobody's work if it replaces the rows.
    pub(crate) fn may_replace(&self, Owner { job, run, .. }: Owner) -> bool {
        self.owner.is_some_and(|owner| owner.job == job || owner.run == run || owner.is_initial)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rowferry_kernels::mix64;

    use super::*;
    use crate::proto::Caller;

    const TTL: Duration = Duration::from_secs(10);

    fn lease(job: u64, now: Instant) -> Arc<Lease> {
        Arc::new(Lease::new(Caller { job, incarnation: 0 }, format!("job {job}"), TTL, now))
    }

    #[test]
    fn a_hold_lasts_while_its_job_calls_and_ends_with_the_job() {
        let start = Instant::now();
        let mut table = Ownership::default();
        let first = lease(1, start);
        let second = lease(2, start);
        table.take(Some(&first), start).unwrap();
        first.renew(start + TTL / 2);
        for other in [Some(&second), None] {
            assert_eq!(table.take(other, start + TTL), Err(Refusal::MaybeHeld("job 1".to_owned())));
        }
        first.end("it left");
        table.take(Some(&second), start + TTL).unwrap();
    }

    #[test]
    fn a_silent_job_goes_on_only_if_its_rows_are_untouched() {
        for is_touched in [false, true] {
            let start = Instant::now();
            let mut table = Ownership::default();
            let silent = lease(1, start);
            let other = lease(2, start + TTL);
            let later = start + TTL;
            table.change("w", Some(&silent), start).unwrap();
            table.take(Some(&other), later).unwrap();
            if is_touched {
                table.change("w", Some(&other), later).unwrap();
            }
            other.end("it left");
            silent.renew(later);
            let outcome = table.change("w", Some(&silent), later).map_err(|why| why.to_string());
            assert_eq!(outcome.is_err_and(|why| why.contains("job 2 has changed")), is_touched);
        }
    }

    #[test]
    fn no_job_ever_changes_rows_that_another_changed_since_it_took_them() {
        let mut handovers = 0;
        for seed in 0..200 {
            let mut now = Instant::now();
            let mut table = Ownership::default();
            let jobs = [0, 1, 2, 3].map(|job| lease(job, now));
            // The number of changes that each job knows of, once it has had the table.
            let mut changes = 0;
            let mut known = [None; 4];
            for bits in (0..60).map(|draw| mix64(seed << 8 | draw)) {
                let job = bits as usize % jobs.len();
                now += TTL / 4 * (bits >> 8 & 3) as u32;
                jobs[job].renew(now);
                if bits >> 16 & 1 == 0 {
                    if table.take(Some(&jobs[job]), now).is_ok() {
                        known[job].get_or_insert(changes);
                    }
                } else if table.change("w", Some(&jobs[job]), now).is_ok() {
                    assert!(known[job].is_none_or(|known| known == changes), "seed {seed}");
                    changes += 1;
                    known[job] = Some(changes);
                }
            }
            handovers += jobs.iter().filter(|job| job.end_reason().is_some()).count();
        }
        assert!(handovers > 200, "{handovers}");
    }
}
