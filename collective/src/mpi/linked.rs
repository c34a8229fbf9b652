//! Any MPI, linked at build time through the `mpi` crate.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use ::mpi::Threading;
use ::mpi::collective::SystemOperation;
use ::mpi::environment::{self, Universe};
use ::mpi::request::StaticScope;
use ::mpi::topology::{Color, SimpleCommunicator};
use ::mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use bytemuck::{Pod, cast_slice_mut};
use rowferry_tensor::DType;

use super::binding::{Binding, Group, Lifecycle};
use crate::{CollectiveError, Result};

/// Dropping any of these is a collective call, which a failed job must not make.
#[derive(Default)]
pub(super) struct Linked(ManuallyDrop<Handles>);

/// In the order in which they must be freed.
#[derive(Default)]
struct Handles {
    leaders: Option<SimpleCommunicator>,
    world: Option<SimpleCommunicator>,
    universe: Option<Universe>,
}

// SAFETY: handles are valid on any thread, and the session makes each call on a thread that MPI's
// threading level allows.
unsafe impl Send for Linked {}

impl Linked {
    fn world(&self) -> &SimpleCommunicator {
        self.0.world.as_ref().expect("a session joins before it calls")
    }
}

/// The crate has no reduction in place.
fn sum<T: Pod + Equivalence>(ranks: &SimpleCommunicator, data: &mut [u8]) {
    let sums: &mut [T] = cast_slice_mut(data);
    let terms = sums.to_vec();
    ranks.all_reduce_into(&terms[..], sums, SystemOperation::sum());
}

impl Binding for Linked {
    fn version(&self) -> String {
        environment::library_version().unwrap_or_default()
    }

    fn state(&self) -> Lifecycle {
        if environment::is_finalized() {
            Lifecycle::Finalized
        } else if environment::is_initialized() {
            Lifecycle::Running {
                allows_any_thread: environment::threading_support() == Threading::Multiple,
            }
        } else {
            Lifecycle::NotStarted
        }
    }

    fn initialize(&mut self) -> Result<()> {
        let started = ::mpi::initialize_with_threading(Threading::Funneled);
        let refusal = || CollectiveError::transport("MPI was started twice at once");
        self.0.universe = Some(started.ok_or_else(refusal)?.0);
        Ok(())
    }

    fn join(&mut self) -> Result<(usize, usize)> {
        let world = self.0.world.insert(SimpleCommunicator::world().duplicate());
        Ok((world.rank() as usize, world.size() as usize))
    }

    fn split_leaders(&mut self, is_leader: bool) -> Result<()> {
        let color = if is_leader { Color::with_value(0) } else { Color::undefined() };
        self.0.leaders = self.world().split_by_color(color);
        Ok(())
    }

    fn allgather_polling(
        &mut self,
        data: &[u8],
        pause: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<u8>> {
        // MPI keeps using the buffers of an abandoned call, so they are freed only once it is done.
        let gathered = vec![0u8; data.len() * self.world().size() as usize];
        let mut buffers = ManuallyDrop::new((data.to_vec(), gathered));
        let input = &raw const buffers.0[..];
        let output = &raw mut buffers.1[..];
        // SAFETY: the buffers never move, and are freed only after the request is done with them.
        let mut request =
            unsafe { self.world().immediate_all_gather_into(StaticScope, &*input, &mut *output) };
        while let Err(unfinished) = request.test() {
            if let Err(error) = pause() {
                std::mem::forget(unfinished);
                return Err(error);
            }
            request = unfinished;
        }
        Ok(ManuallyDrop::into_inner(buffers).1)
    }

    fn sum(&mut self, group: Group, dtype: DType, data: &mut [u8]) -> Result<()> {
        let ranks = if group == Group::All { &self.0.world } else { &self.0.leaders };
        let Some(ranks) = ranks else { return Ok(()) };
        match dtype {
            DType::F32 => sum::<f32>(ranks, data),
            DType::F64 => sum::<f64>(ranks, data),
            DType::I32 => sum::<i32>(ranks, data),
            DType::I64 => sum::<i64>(ranks, data),
            other => unreachable!("MPI cannot sum {other}"),
        }
        Ok(())
    }

    fn broadcast(&mut self, root: usize, data: &mut [u8]) -> Result<()> {
        self.world().process_at_rank(root as i32).broadcast_into(data);
        Ok(())
    }

    fn allgather(&mut self, data: &[u8], output: &mut [u8]) -> Result<()> {
        self.world().all_gather_into(data, output);
        Ok(())
    }

    fn all_to_all(&mut self, data: &[u8], output: &mut [u8]) -> Result<()> {
        self.world().all_to_all_into(data, output);
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        drop(std::mem::take(&mut *self.0));
        Ok(())
    }
}
