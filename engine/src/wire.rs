//! The types that f32 values may travel as.

use rowferry_pserver::proto::Precision;

use crate::{DType, Error, ErrorKind, Result, bf16, f16};

/// Refuses a type that the values of the variable `name` cannot travel as.
pub(crate) fn precision(wire: DType, name: &str) -> Result<Precision> {
    let known = [Precision::F32, Precision::F16, Precision::Bf16];
    let refusal =
        || Error::invalid(format!("{name:?} can travel as f32, f16 or bf16, but not as {wire}"));
    known.into_iter().find(|precision| precision.dtype() == wire).ok_or_else(refusal)
}

/// Refuses a finite gradient that would arrive as infinity.
pub(crate) fn check_range(gradient: &[f32], wire: Precision, name: &str) -> Result<()> {
    let largest = match wire {
        Precision::F32 => return Ok(()),
        Precision::F16 => f16::MAX.to_f32(),
        Precision::Bf16 => bf16::MAX.to_f32(),
    };
    if gradient.iter().fold(false, |overflows, value| overflows | (value.abs() > largest)) {
        let why = format!("the gradient of {name:?} overflows {}; send it as f32", wire.dtype());
        return Err(Error::new(ErrorKind::NonFinite, why));
    }
    Ok(())
}
