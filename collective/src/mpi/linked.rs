//! Any MPI, linked at build time through the `mpi` crate.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;

use ::mpi::Threading;
use ::mpi::collective::SystemOperation;
use ::mpi::environment::{self, Universe};
use ::mpi::point_to_point::Status;
use ::mpi::request::{Request, StaticScope};
use ::mpi::topology::{Color, SimpleCommunicator};
use ::mpi::traits::{
    Communicator, CommunicatorCollectives, Destination, Equivalence, Root, Source,
};
use bytemuck::{Pod, cast_slice_mut};
use rowferry_tensor::DType;

use super::binding::{Binding, EAGER_WORDS, Group, Lifecycle, Relay};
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

    fn ranks_of(&self, group: Group) -> &SimpleCommunicator {
        match group {
            Group::All => self.world(),
            Group::Leaders => self.0.leaders.as_ref().expect("only a leader calls the leaders"),
        }
    }
}

/// The crate panics if a request is dropped before it is done, so one that is abandoned leaks.
fn poll(
    mut request: ManuallyDrop<Request<'static, [u64]>>,
    pause: &mut dyn FnMut() -> Result<()>,
) -> Result<Status> {
    loop {
        match ManuallyDrop::into_inner(request).test() {
            Ok(status) => return Ok(status),
            Err(unfinished) => request = ManuallyDrop::new(unfinished),
        }
        pause()?;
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

    fn initialize(&mut self) -> Result<bool> {
        let started = ::mpi::initialize_with_threading(Threading::Serialized);
        let refusal = || CollectiveError::transport("MPI was started twice at once");
        let (universe, provided) = started.ok_or_else(refusal)?;
        self.0.universe = Some(universe);
        Ok(provided >= Threading::Serialized)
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

    fn relay_polling(
        &mut self,
        relay: Relay,
        scratch: &mut Vec<u64>,
        pause: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let mut lent = ManuallyDrop::new(std::mem::take(scratch));
        let words = &raw mut lent[..];
        // SAFETY: the words never move, and are used again only after all requests are done with them.
        let (known, free) = unsafe { &mut *words }.split_at_mut(relay.first_free_word);
        let known: &'static [u64] = known;
        let receiver = self.world().process_at_rank(relay.receiver as i32);
        let send = |words| ManuallyDrop::new(receiver.immediate_send(StaticScope, &known[words]));
        let sending: Vec<_> = relay.messages().map(send).collect();
        let sender = self.world().process_at_rank(relay.sender as i32);
        for room in free.chunks_mut(EAGER_WORDS) {
            let len = room.len();
            let receiving = ManuallyDrop::new(sender.immediate_receive_into(StaticScope, room));
            if (poll(receiving, pause)?.count(u64::equivalent_datatype()) as usize) < len {
                break;
            }
        }
        for request in sending {
            poll(request, pause)?;
        }
        *scratch = ManuallyDrop::into_inner(lent);
        Ok(())
    }

    fn sum(&mut self, group: Group, dtype: DType, data: &mut [u8]) -> Result<()> {
        let ranks = self.ranks_of(group);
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

    fn allgather(&mut self, group: Group, data: &[u8], output: &mut [u8]) -> Result<()> {
        self.ranks_of(group).all_gather_into(data, output);
        Ok(())
    }

    fn all_to_all(&mut self, group: Group, data: &[u8], output: &mut [u8]) -> Result<()> {
        self.ranks_of(group).all_to_all_into(data, output);
        Ok(())
    }

    fn leave(&mut self) -> Result<()> {
        drop(std::mem::take(&mut *self.0));
        Ok(())
    }
}
