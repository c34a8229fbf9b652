//! Collectives on a tensor whose type is known only by its name.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rowferry::{ReduceOp, bf16, f16};

use crate::memory::Memory;
use crate::rank::{Rank, invalid};

/// Evaluates `$body` with `$T` as the type called `$dtype`.
macro_rules! with_type {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_type!($dtype, $T => $body; f32 f64 f16 bf16 i32 i64)
    };
    ($dtype:expr, $T:ident => $body:expr; $($known:ident)*) => {
        match $dtype {
            $(stringify!($known) => {
                type $T = $known;
                $body
            })*
            other => Err(invalid(format!("a collective cannot carry {other}"))),
        }
    };
}

pub(crate) fn reduce_op(name: &str) -> PyResult<ReduceOp> {
    let op = ReduceOp::ALL.iter().find(|op| op.to_string() == name).copied();
    op.ok_or_else(|| invalid(format!("op is {name:?}; choose sum, mean, min, max or product")))
}

pub(crate) struct Call<'a, 'py> {
    pub py: Python<'py>,
    pub rank: &'a Rank,
    pub name: &'a str,
    pub data: Memory,
    pub dtype: &'a str,
}

impl<'py> Call<'_, 'py> {
    pub(crate) fn allreduce(self, op: &str) -> PyResult<()> {
        let Self { py, rank, name, mut data, dtype } = self;
        let op = reduce_op(op)?;
        with_type!(dtype, T => {
            let values = data.values_mut::<T>()?;
            rank.call(py, |job| job.named(name).allreduce(values, op))
        })
    }

    pub(crate) fn broadcast(self, root: usize) -> PyResult<()> {
        let Self { py, rank, name, mut data, dtype } = self;
        with_type!(dtype, T => {
            let values = data.values_mut::<T>()?;
            rank.call(py, |job| job.named(name).broadcast(values, root))
        })
    }

    pub(crate) fn allgather(self) -> PyResult<Vec<Bound<'py, PyByteArray>>> {
        let Self { py, rank, name, data, dtype } = self;
        with_type!(dtype, T => {
            let values = data.values::<T>()?;
            let parts = rank.call(py, |job| job.named(name).allgather(values))?;
            Ok(parts.into_iter().map(|part| PyByteArray::new(py, bytemuck::cast_slice(&part))).collect())
        })
    }

    pub(crate) fn all_to_all(self, mut out: Memory) -> PyResult<()> {
        let Self { py, rank, name, data, dtype } = self;
        with_type!(dtype, T => {
            let values = data.values::<T>()?;
            let out = out.values_mut::<T>()?;
            rank.call(py, |job| job.named(name).all_to_all(values).map(|all| out.copy_from_slice(&all)))
        })
    }
}
