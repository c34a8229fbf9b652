//! The operations of a backend, on MPI.

use std::ops::DivAssign;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};
use rowferry_kernels::scale;
use rowferry_tensor::{DType, ReduceOp};

use super::binding::Group;
use super::session::{self, Mpi};
use super::transfer;
use crate::buffer::Region;
use crate::{Backend, CollectiveError, Fold, Result, SharedMemory, Signature, WaitPolicy};

const TRANSFER: &str = "an MPI transfer";

/// Collectives through MPI. With shared memory for each host, a sum crosses the network once a
/// host and not once a rank.
pub struct MpiBackend {
    mpi: Mpi,
    host: Option<SharedMemory>,
    wait_policy: WaitPolicy,
}

impl MpiBackend {
    /// `host` joins the ranks of this host. Either all ranks pass one, or none does.
    pub fn new(mut mpi: Mpi, host: Option<SharedMemory>, wait_policy: WaitPolicy) -> Result<Self> {
        mpi.watchdog.set_cancellation(wait_policy.cancellation.clone());
        if let Some(host) = &host {
            let is_leader = host.rank() == 0;
            mpi.guarded("grouping the ranks by host", |binding| binding.split_leaders(is_leader))?;
        }
        Ok(Self { mpi, host, wait_policy })
    }

    fn sum(&mut self, call: &Signature, data: &mut [u8]) -> Result<()> {
        let dtype = call.wire_dtype();
        let Some(host) = &mut self.host else {
            return self
                .mpi
                .guarded(TRANSFER, |binding| transfer::sum(binding, Group::All, dtype, data));
        };
        host.reduce(call, &Fold::Plain(ReduceOp::Sum), data).map_err(without_ranks)?;
        if host.rank() == 0 {
            self.mpi
                .guarded(TRANSFER, |binding| transfer::sum(binding, Group::Leaders, dtype, data))?;
        }
        host.broadcast(call, 0, data).map_err(without_ranks)
    }
}

/// A host's shared memory numbers its ranks in its own way, so it must not name any.
fn without_ranks(mut error: CollectiveError) -> CollectiveError {
    if let CollectiveError::Stalled { missing, .. } = &mut error {
        missing.clear();
    }
    error
}

fn mpi_can_sum(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64 | DType::I32 | DType::I64)
}

fn divide(dtype: DType, data: &mut [u8], ranks: usize) {
    fn by<T: Pod + DivAssign>(data: &mut [u8], divisor: T) {
        for value in cast_slice_mut::<u8, T>(data) {
            *value /= divisor;
        }
    }
    match dtype {
        DType::F32 => by(data, ranks as f32),
        DType::F64 => by(data, ranks as f64),
        DType::I32 => by(data, ranks as i32),
        DType::I64 => by(data, ranks as i64),
        other => unreachable!("MPI cannot sum {other}"),
    }
}

impl Backend for MpiBackend {
    fn agree(&mut self, call: &Signature) -> Result<Vec<Signature>> {
        self.mpi.check_thread()?;
        self.mpi.run(|binding| transfer::agree(binding, &self.wait_policy, call))
    }

    fn reduce(&mut self, call: &Signature, fold: &Fold, data: &mut [u8]) -> Result<()> {
        let dtype = call.wire_dtype();
        let ranks = self.mpi.size();
        match fold {
            Fold::Plain(ReduceOp::Sum) if mpi_can_sum(dtype) => self.sum(call, data),
            Fold::Plain(ReduceOp::Mean) if mpi_can_sum(dtype) => {
                self.sum(call, data)?;
                divide(dtype, data, ranks);
                Ok(())
            }
            Fold::Weighted { shares, .. } if dtype == DType::F32 => {
                match shares[self.mpi.rank()] {
                    0.0 => data.fill(0),
                    share => scale(cast_slice_mut(data), share),
                }
                self.sum(call, data)
            }
            _ => self.mpi.guarded(TRANSFER, |binding| {
                transfer::reduce_by_exchange(binding, ranks, dtype, fold, data)
            }),
        }
    }

    fn allreduce(&mut self, call: &Signature, data: &mut [u8]) -> Result<Fold> {
        // Going to MPI's thread for both halves at once saves two hand-overs.
        session::on_thread(self.mpi.thread().as_deref(), || self.agree_then_reduce(call, data))
    }

    fn broadcast(&mut self, _: &Signature, root: usize, data: &mut [u8]) -> Result<()> {
        self.mpi.guarded(TRANSFER, |binding| transfer::broadcast(binding, root, data))
    }

    fn allgather(&mut self, _: &Signature, data: &[u8], outputs: &mut [&mut [u8]]) -> Result<()> {
        self.mpi.guarded(TRANSFER, |binding| transfer::allgather(binding, data, outputs))
    }

    fn all_to_all(&mut self, _: &Signature, data: &[u8], output: &mut [u8]) -> Result<()> {
        let ranks = self.mpi.size();
        self.mpi.guarded(TRANSFER, |binding| transfer::all_to_all(binding, ranks, data, output))
    }

    fn allocate(&mut self, call: &Signature, bytes: usize) -> Result<Option<Arc<Region>>> {
        let Some(host) = &mut self.host else { return Ok(None) };
        host.allocate(call, bytes)
    }

    fn runs_on_any_thread(&self) -> bool {
        self.mpi.thread().is_some()
    }

    fn leave(&mut self) -> Result<()> {
        self.mpi.leave()
    }
}
