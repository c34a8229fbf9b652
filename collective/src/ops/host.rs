//! The collectives on host memory, each made from a backend's operations on bytes.

use std::cell::OnceCell;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut, zeroed_vec};
use prost::Message;
use rowferry_kernels::{Part, Reduction, narrow, reduce, widen};
use rowferry_serialization::{Envelope, Rope, bytes_of};
use rowferry_tensor::{DType, Number, ReduceOp, Variable};
use rowferry_timeline::{Span, Track, span};

use crate::signature::Kind;
use crate::{Backend, Buffer, CollectiveError, Fold, Result, Signature};

/// What a rank adds to its gradient, or what all have added together.
#[derive(Clone, Copy)]
pub struct Tally {
    /// These are summed.
    pub weight: f64,
    /// Of these the largest counts. It spares a collective of its own.
    pub flag: i32,
}

impl Tally {
    fn of(fold: &Fold) -> Self {
        match *fold {
            Fold::Weighted { total, flag, .. } => Self { weight: total, flag },
            Fold::Plain(_) => unreachable!("a gradient's signature has no operation"),
        }
    }
}

/// Makes one collective call, at its place in the communicator's order.
pub struct Collectives<'a> {
    pub(super) backend: &'a mut (dyn Backend + 'static),
    rank: usize,
    pub(super) size: usize,
    sequence: u64,
    pub(super) name: &'a str,
    /// Begins once the call is known, and ends when it returns.
    span: OnceCell<Span>,
}

impl<'a> Collectives<'a> {
    pub(crate) fn new(
        backend: &'a mut (dyn Backend + 'static),
        rank: usize,
        size: usize,
        sequence: u64,
    ) -> Self {
        Self { backend, rank, size, sequence, name: "", span: OnceCell::new() }
    }

    /// Gives the call a name, which must be equal on all ranks.
    pub fn named(self, name: &'a str) -> Self {
        Self { name, ..self }
    }

    pub(super) fn begin(&self, kind: Kind, name: &str) -> Signature {
        let gap = if self.name.is_empty() { "" } else { ": " };
        self.span
            .get_or_init(|| span(Track::Collectives, format_args!("{kind}{gap}{}", self.name)));
        Signature::new(self.sequence, kind, name)
    }

    fn signature<T: Number>(&self, kind: Kind, len: usize) -> Signature {
        self.begin(kind, self.name).of(T::DTYPE, len)
    }

    /// Returns once every rank has arrived.
    pub fn barrier(self) -> Result<()> {
        let call = self.begin(Kind::Barrier, self.name);
        self.backend.agree(&call).map(drop)
    }

    /// Allocates a buffer of `len` zeros on every rank.
    pub fn allocate<T: Number>(self, len: usize) -> Result<Buffer<T>> {
        let call = self.signature::<T>(Kind::Allocate, len);
        self.backend.agree(&call)?;
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= isize::MAX as usize);
        let bytes = bytes.ok_or_else(|| invalid(&call, "that is more than any memory holds"))?;
        Ok(Buffer::new(self.backend.allocate(&call, bytes)?, len))
    }

    /// Replaces `data` with `op` over all ranks' data.
    pub fn allreduce<T: Number>(self, data: &mut [T], op: ReduceOp) -> Result<()> {
        let call = self.signature::<T>(Kind::Allreduce, data.len()).with_op(op);
        self.backend.allreduce(&call, cast_slice_mut(data)).map(drop)
    }

    /// Replaces `gradient` with Σ wᵣgᵣ / Σ wᵣ and returns all ranks' tally. A rank of weight 0 is skipped.
    /// The values travel as `wire`, which is f32, f16 or bf16.
    pub fn weighted_mean(self, gradient: &mut [f32], own: Tally, wire: DType) -> Result<Tally> {
        let call = self
            .signature::<f32>(Kind::WeightedMean, gradient.len())
            .with_weight(own.weight, own.flag);
        let fold = if wire == DType::F32 {
            self.backend.allreduce(&call, cast_slice_mut(gradient))?
        } else {
            let mut halves = vec![0u16; gradient.len()];
            narrow(wire, gradient, cast_slice_mut(&mut halves));
            let fold =
                self.backend.allreduce(&call.with_wire(wire), cast_slice_mut(&mut halves))?;
            widen(wire, cast_slice(&halves), gradient);
            fold
        };
        Ok(Tally::of(&fold))
    }

    /// Has `update` replace the weighted mean of this rank's slice of `gradient`, and fills
    /// `gradient` with all ranks' results. Returns that slice, or nothing if no rank had any weight,
    /// and all ranks' tally. Only shared memory can do it.
    pub fn update_slices(
        self,
        gradient: &mut Buffer<f32>,
        own: Tally,
        mut update: impl FnMut(Range<usize>, &mut [f32]),
    ) -> Result<(Option<Range<usize>>, Tally)> {
        let call = self
            .signature::<f32>(Kind::SlicedUpdate, gradient.len())
            .with_weight(own.weight, own.flag);
        let mut updated = None;
        let mut update_slice = |fold: &Fold, bytes: Range<usize>, mean: &mut [u8]| {
            if Tally::of(fold).weight > 0.0 {
                let slice = bytes.start / size_of::<f32>()..bytes.end / size_of::<f32>();
                update(updated.insert(slice).clone(), cast_slice_mut(mean));
            }
        };
        let fold =
            self.backend.update_slices(&call, cast_slice_mut(gradient), &mut update_slice)?;
        Ok((updated, Tally::of(&fold)))
    }

    /// Replaces `data` with the root's.
    pub fn broadcast<T: Number>(mut self, data: &mut [T], root: usize) -> Result<()> {
        let call = self.signature::<T>(Kind::Broadcast, data.len()).with_root(root);
        self.agree_on_root(&call, root)?;
        self.backend.broadcast(&call, root, cast_slice_mut(data))
    }

    pub(super) fn agree_on_root(&mut self, call: &Signature, root: usize) -> Result<()> {
        self.backend.agree(call)?;
        if root >= self.size {
            return Err(invalid(call, &format!("the job has ranks 0 to {}", self.size - 1)));
        }
        Ok(())
    }

    /// Returns every rank's data, in rank order. The lengths may differ.
    pub fn allgather<T: Number>(self, data: &[T]) -> Result<Vec<Vec<T>>> {
        let call = self.signature::<T>(Kind::Allgather, data.len());
        self.gather(&call, data)
    }

    /// Returns every rank's variable, in rank order. Kinds, types and shapes may differ.
    pub fn allgather_variables(self, variable: Variable) -> Result<Vec<Variable>> {
        let encoded = Envelope::new("", variable).encode_to_vec();
        let call = self.begin(Kind::GatherVariables, self.name).of_bytes(encoded.len());
        let decode = |encoded: Vec<u8>| {
            let envelope =
                Envelope::decode(bytes_of(encoded)).map_err(|error| error.to_string())?;
            envelope.to_variable().map_err(|error| error.to_string())
        };
        let variables = self.gather(&call, &encoded)?.into_iter().map(decode);
        variables.collect::<Result<_, String>>().map_err(|why| invalid(&call, &why))
    }

    fn gather<T: Pod>(self, call: &Signature, data: &[T]) -> Result<Vec<Vec<T>>> {
        let ranks = self.backend.agree(call)?;
        let mut gathered: Vec<Vec<T>> = ranks.iter().map(|rank| zeroed_vec(rank.len())).collect();
        let mut outputs: Vec<_> = gathered.iter_mut().map(|part| cast_slice_mut(part)).collect();
        self.backend.allgather(call, cast_slice(data), &mut outputs)?;
        Ok(gathered)
    }

    /// Sends the `r`-th of `size` equal parts to rank `r`, and returns the parts received.
    pub fn all_to_all<T: Number>(mut self, data: &[T]) -> Result<Vec<T>> {
        self.exchange_parts(&self.signature::<T>(Kind::AllToAll, data.len()), data)
    }

    /// Sends `outgoing[r]` to each other rank `r`, and returns what each has sent to this one, or
    /// `None` if no rank sent anything. Only shared memory can do it.
    pub fn exchange_messages(self, outgoing: Vec<Rope>) -> Result<Option<Vec<Vec<u8>>>> {
        let call = self.begin(Kind::Messages, self.name);
        self.backend.exchange_messages(&call, outgoing)
    }

    /// Returns this rank's part, of `size` equal ones, of `op` over all ranks' data.
    pub fn reduce_scatter<T: Number>(mut self, data: &[T], op: ReduceOp) -> Result<Vec<T>> {
        let call = self.signature::<T>(Kind::ReduceScatter, data.len()).with_op(op);
        let received = self.exchange_parts(&call, data)?;
        let mut reduced: Vec<T> = zeroed_vec(data.len() / self.size);
        if !reduced.is_empty() {
            let inputs = received.chunks(reduced.len()).map(|part| Part::Read(cast_slice(part)));
            let mut parts: Vec<Part<'_>> = inputs.collect();
            parts.push(Part::Write(cast_slice_mut(&mut reduced)));
            reduce(T::DTYPE, Reduction::Plain(op), &mut parts);
        }
        Ok(reduced)
    }

    pub(super) fn agree_on_parts(&mut self, call: &Signature) -> Result<()> {
        self.backend.agree(call)?;
        if !call.len().is_multiple_of(self.size) {
            let why = format!(
                "rank {} cannot cut that into {} equal parts; pad the data",
                self.rank, self.size
            );
            return Err(invalid(call, &why));
        }
        Ok(())
    }

    fn exchange_parts<T: Number>(&mut self, call: &Signature, data: &[T]) -> Result<Vec<T>> {
        self.agree_on_parts(call)?;
        let mut received = zeroed_vec(data.len());
        self.backend.all_to_all(call, cast_slice(data), cast_slice_mut(&mut received))?;
        Ok(received)
    }
}

fn invalid(call: &Signature, why: &str) -> CollectiveError {
    CollectiveError::Invalid(format!("{call}: {why}"))
}
