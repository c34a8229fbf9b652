//! The operations of a backend, on MPI.

use std::ops::DivAssign;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};
use rowferry_kernels::{Part, reduce, scale};
use rowferry_tensor::{DType, ReduceOp};

use super::binding::Group;
use super::opening::Opening;
use super::session::Mpi;
use super::transfer;
use crate::buffer::Region;
use crate::{Backend, CollectiveError, Fold, Result, SharedMemory, Signature, WaitPolicy};

const TRANSFER: &str = "an MPI transfer";

/// Collectives through MPI. With shared memory for each host, a sum crosses the network once a
/// host and not once a rank.
pub struct MpiBackend {
    mpi: Mpi,
    opening: Opening,
    host: Option<Host>,
    wait_policy: WaitPolicy,
}

/// The ranks that share memory with this one.
pub struct Host {
    /// Theirs.
    pub memory: SharedMemory,
    /// The ranks of every host, all in order.
    pub all_hosts: Vec<Vec<usize>>,
}

impl MpiBackend {
    /// Either all ranks pass a `host`, or none does.
    pub fn new(mut mpi: Mpi, host: Option<Host>, wait_policy: WaitPolicy) -> Result<Self> {
        mpi.watchdog.set_cancellation(wait_policy.cancellation.clone());
        if let Some(host) = &host {
            let is_leader = host.memory.rank() == 0;
            mpi.guarded("grouping the ranks by host", |binding| binding.split_leaders(is_leader))?;
        }
        Ok(Self { opening: Opening::new(mpi.rank(), mpi.size()), mpi, host, wait_policy })
    }

    fn open(&mut self, call: &Signature, data: &[u8]) -> Result<Vec<Signature>> {
        self.mpi.check_thread()?;
        self.mpi.run(|binding| self.opening.run(binding, &self.wait_policy, call, data))
    }

    fn sum(&mut self, call: &Signature, data: &mut [u8]) -> Result<()> {
        let dtype = call.wire_dtype();
        let Some(host) = &mut self.host else {
            return self
                .mpi
                .guarded(TRANSFER, |binding| transfer::sum(binding, Group::All, dtype, data));
        };
        host.reduce(call, &Fold::Plain(ReduceOp::Sum), data, |data| {
            self.mpi
                .guarded(TRANSFER, |binding| transfer::sum(binding, Group::Leaders, dtype, data))
        })
    }
}

impl Host {
    /// Folds within the host, lets its first rank go on `between_hosts`, and shares the result.
    fn reduce(
        &mut self,
        call: &Signature,
        fold: &Fold,
        data: &mut [u8],
        between_hosts: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<()> {
        self.memory.reduce(call, fold, data).map_err(without_ranks)?;
        if self.memory.rank() == 0 {
            between_hosts(data)?;
        }
        self.memory.broadcast(call, 0, data).map_err(without_ranks)
    }

    /// The weighted mean of 16-bit floats. A host sends the mean of its own ranks, since a part of
    /// the whole mean could be too small for f16.
    fn mean_of_halves(
        &mut self,
        mpi: &mut Mpi,
        call: &Signature,
        shares: &[f32],
        data: &mut [u8],
    ) -> Result<()> {
        let weights = |ranks: &[usize]| ranks.iter().map(|&rank| shares[rank].into()).collect();
        let weights: Vec<Vec<f64>> = self.all_hosts.iter().map(|ranks| weights(ranks)).collect();
        let own = self.all_hosts.iter().position(|ranks| ranks.contains(&mpi.rank()));
        let within = Fold::weighted(&weights[own.expect("every rank has a host")]);
        let between = Fold::weighted(&Vec::from_iter(weights.iter().map(|it| it.iter().sum())));
        let dtype = call.wire_dtype();
        self.reduce(call, &within, data, |data| {
            mpi.guarded(TRANSFER, |binding| {
                let hosts = weights.len();
                let reduction = between.reduction();
                transfer::reduce_by_exchange(binding, Group::Leaders, hosts, dtype, reduction, data)
            })
        })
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
        self.open(call, &[])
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
            Fold::Weighted { shares, .. } if let Some(host) = &mut self.host => {
                host.mean_of_halves(&mut self.mpi, call, shares, data)
            }
            _ => self.mpi.guarded(TRANSFER, |binding| {
                transfer::reduce_by_exchange(
                    binding,
                    Group::All,
                    ranks,
                    dtype,
                    fold.reduction(),
                    data,
                )
            }),
        }
    }

    fn allreduce(&mut self, call: &Signature, data: &mut [u8]) -> Result<Fold> {
        // A sum of three floats depends on their order, which stays MPI's at every length.
        let is_ordered = self.mpi.size() > 2
            && matches!(call.wire_dtype(), DType::F32 | DType::F64)
            && matches!(call.op(), None | Some(ReduceOp::Sum | ReduceOp::Mean));
        if is_ordered || !self.opening.can_carry(data) {
            return self.agree_then_reduce(call, data);
        }
        let fold = Fold::agreed(&self.open(call, data)?);
        let inputs = (0..self.mpi.size()).map(|rank| Part::Read(self.opening.data_of(rank)));
        let mut parts: Vec<Part<'_>> = inputs.chain([Part::Write(data)]).collect();
        reduce(call.wire_dtype(), fold.reduction(), &mut parts);
        Ok(fold)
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
        host.memory.allocate(call, bytes)
    }

    fn runs_on_any_thread(&self) -> bool {
        self.mpi.allows_any_thread()
    }

    fn leave(&mut self) -> Result<()> {
        self.mpi.leave()
    }
}
