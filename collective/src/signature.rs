//! What a rank says about a call before any data is trusted, and the comparison between ranks.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use rowferry_kernels::{Reduction, shares};
use rowferry_tensor::{DType, ReduceOp};
use xxhash_rust::xxh3::xxh3_64;

use crate::{CollectiveError, Result};

/// The kinds of collective call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Barrier,
    Allocate,
    Allreduce,
    WeightedMean,
    ReduceScatter,
    Broadcast,
    Allgather,
    GatherVariables,
    AllToAll,
    Messages,
    SlicedUpdate,
}

const KIND_NAMES: [&str; 11] = [
    "barrier",
    "allocation",
    "allreduce",
    "gradient allreduce",
    "reduce-scatter",
    "broadcast",
    "allgather",
    "allgather of variables",
    "all-to-all",
    "exchange of rows",
    "gradient allreduce and update",
];

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(KIND_NAMES[*self as usize])
    }
}

/// Codes count from 1, so that 0 can mean that a call has no such argument.
fn code<T: PartialEq>(all: &[T], value: T) -> u8 {
    all.iter().position(|known| *known == value).map_or(0, |position| position as u8 + 1)
}

fn decode<T: Copy>(all: &[T], code: u8) -> Option<T> {
    all.get(usize::from(code).checked_sub(1)?).copied()
}

/// A fixed-size description of one rank's call. Any bytes are a valid signature.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Signature {
    sequence: u64,
    /// In elements.
    len: u64,
    name_hash: u64,
    root: u32,
    kind: u8,
    op: u8,
    dtype: u8,
    wire: u8,
    weight: f64,
    /// Free to differ between ranks. A weighted mean finds the largest.
    flag: i64,
    /// Private to the backend, and free to differ between ranks.
    pub(crate) backend_data: [u64; 2],
    /// The start of the name, for messages.
    name: [u8; 64],
}

impl Signature {
    pub(crate) fn new(sequence: u64, kind: Kind, name: &str) -> Self {
        let mut signature = Self { sequence, kind: kind as u8, ..Self::zeroed() };
        if !name.is_empty() {
            let shown = name.len().min(signature.name.len());
            signature.name[..shown].copy_from_slice(&name.as_bytes()[..shown]);
            signature.name_hash = xxh3_64(name.as_bytes());
        }
        signature
    }

    pub(crate) fn of(self, dtype: DType, len: usize) -> Self {
        Self { dtype: code(DType::ALL, dtype), len: len as u64, ..self }
    }

    pub(crate) fn of_bytes(self, len: usize) -> Self {
        Self { len: len as u64, ..self }
    }

    pub(crate) fn with_op(self, op: ReduceOp) -> Self {
        Self { op: code(ReduceOp::ALL, op), ..self }
    }

    pub(crate) fn with_root(self, root: usize) -> Self {
        Self { root: root.try_into().unwrap_or(u32::MAX), ..self }
    }

    pub(crate) fn with_weight(self, weight: f64, flag: i32) -> Self {
        Self { weight, flag: flag.into(), ..self }
    }

    pub(crate) fn with_wire(self, wire: DType) -> Self {
        Self { wire: code(DType::ALL, wire), ..self }
    }

    pub(crate) fn with_backend_data(self, backend_data: [u64; 2]) -> Self {
        Self { backend_data, ..self }
    }

    /// The call's place among all collectives of the job, from 1.
    pub fn sequence(&self) -> u64 {
        self.sequence
    }

    /// The type of the elements that the backend moves.
    pub fn wire_dtype(&self) -> DType {
        let code = if self.wire == 0 { self.dtype } else { self.wire };
        decode(DType::ALL, code).unwrap_or(DType::Bool)
    }

    /// Absent for a weighted mean.
    pub(crate) fn op(&self) -> Option<ReduceOp> {
        decode(ReduceOp::ALL, self.op)
    }

    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    fn is(&self, kind: Kind) -> bool {
        self.kind == kind as u8
    }

    fn matches(&self, other: &Self) -> bool {
        let shared = |s: &Self| (s.sequence, s.name_hash, s.root, s.kind, s.op, s.dtype, s.wire);
        let lengths_may_differ = self.is(Kind::Allgather) || self.is(Kind::GatherVariables);
        shared(self) == shared(other) && (self.len == other.len || lengths_may_differ)
    }

    /// Checks every rank's signature against rank 0's, so that all ranks report the same pair.
    pub fn compare(ranks: &[Self]) -> Result<()> {
        let Some(other) = ranks.iter().position(|rank| !rank.matches(&ranks[0])) else {
            return Ok(());
        };
        Err(CollectiveError::Mismatch {
            first_rank: 0,
            first: ranks[0].to_string(),
            second_rank: other,
            second: ranks[other].to_string(),
        })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(KIND_NAMES.get(usize::from(self.kind)).unwrap_or(&"an unknown collective"))?;
        if let Some(op) = self.op() {
            write!(f, " ({op})")?;
        }
        if self.name_hash != 0 {
            let name = String::from_utf8_lossy(&self.name);
            write!(f, " `{}`", name.trim_end_matches('\0').escape_debug())?;
        }
        if let Some(dtype) = decode(DType::ALL, self.dtype) {
            write!(f, " of {} × {dtype}", self.len)?;
        }
        if let Some(wire) = decode(DType::ALL, self.wire) {
            write!(f, " sent as {wire}")?;
        }
        if self.is(Kind::Broadcast) {
            write!(f, " from rank {}", self.root)?;
        }
        write!(f, " (collective {})", self.sequence)
    }
}

/// How the ranks' buffers become one, once their signatures are known.
#[derive(Clone, Debug)]
pub enum Fold {
    /// Every rank counts alike.
    Plain(ReduceOp),
    /// Each rank's values count by its share of the total weight.
    #[allow(missing_docs)]
    Weighted { shares: Vec<f32>, total: f64, flag: i32 },
}

impl Fold {
    /// The fold that these matching signatures ask for.
    pub fn agreed(ranks: &[Signature]) -> Self {
        if let Some(op) = ranks[0].op() {
            return Self::Plain(op);
        }
        let weights: Vec<f64> = ranks.iter().map(|rank| rank.weight).collect();
        let flag = ranks.iter().map(|rank| rank.flag as i32).max().unwrap_or(0);
        Self::Weighted { shares: shares(&weights), total: weights.iter().sum(), flag }
    }

    pub(crate) fn weighted(weights: &[f64]) -> Self {
        Self::Weighted { shares: shares(weights), total: weights.iter().sum(), flag: 0 }
    }

    /// The same, as the reduce kernel takes it.
    pub fn reduction(&self) -> Reduction<'_> {
        match self {
            Self::Plain(op) => Reduction::Plain(*op),
            Self::Weighted { shares, .. } => Reduction::Weighted(shares),
        }
    }
}
