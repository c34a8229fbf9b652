//! A shard's part in a dense collective: it folds, gathers or scatters what the workers bring.

use std::sync::Arc;

use rowferry_kernels::{Part, Reduction, reduce};
use rowferry_serialization::{DecodeError, Envelope, Shared};
use rowferry_tensor::{DType, ReduceOp};
use tonic::Status;

use crate::proto::{Combine, ExchangeRequest};

/// One worker's data for one round.
pub(crate) struct ExchangeInput {
    combine: Combine,
    share: f32,
    dtype: DType,
    bytes: Shared<u8>,
}

/// What a round leaves for the workers: one tensor from each, or one for all.
pub(crate) type Combined = Arc<[ExchangeInput]>;

fn malformed(error: DecodeError) -> Status {
    Status::invalid_argument(error.to_string())
}

impl ExchangeInput {
    pub(crate) fn check(request: ExchangeRequest) -> Result<Self, Status> {
        let combine = Combine::try_from(request.combine);
        let combine = combine.map_err(|error| Status::invalid_argument(error.to_string()))?;
        let data = request.data.unwrap_or_default();
        let dtype = data.layout().map_err(malformed)?.dtype();
        if combine == Combine::Weighted && !dtype.is_float() {
            return Err(Status::invalid_argument(format!("{dtype} has no weighted mean")));
        }
        let bytes = data.value_bytes().map_err(malformed)?;
        Ok(Self { combine, share: request.share, dtype, bytes })
    }

    /// What `check` makes this of.
    pub(crate) fn to_request(&self) -> Result<ExchangeRequest, Status> {
        let (shape, bytes) = ([self.bytes.len() / self.dtype.size()], 0..self.bytes.len());
        let data = Envelope::dense("", self.dtype, &shape, self.bytes.bytes(bytes));
        let data = Some(data.map_err(malformed)?);
        Ok(ExchangeRequest { seat: None, combine: self.combine.into(), share: self.share, data })
    }

    fn describe(&self) -> String {
        format!("{:?} of {} × {}", self.combine, self.bytes.len() / self.dtype.size(), self.dtype)
    }
}

pub(crate) fn combine(inputs: Vec<Vec<ExchangeInput>>) -> Result<Combined, Status> {
    let inputs: Vec<ExchangeInput> =
        inputs.into_iter().filter_map(|mut parts| parts.pop()).collect();
    let first @ &ExchangeInput { combine, dtype, .. } = &inputs[0];
    let differs = |other: &ExchangeInput| {
        (other.combine, other.dtype) != (combine, dtype)
            || (combine != Combine::Gather && other.bytes.len() != first.bytes.len())
    };
    if let Some(other) = inputs.iter().position(differs) {
        let first = first.describe();
        let second = inputs[other].describe();
        let why = format!("rank 0 sent {first}, but rank {other} sent {second}");
        return Err(Status::invalid_argument(why));
    }
    let shares: Vec<f32> = inputs.iter().map(|input| input.share).collect();
    let reduction = match combine {
        // Every collective starts by gathering what each rank says about it. Unless their weights
        // differ they all say the same, and the replies need not grow with the square of the ranks.
        Combine::Gather if inputs.iter().all(|other| *other.bytes == *first.bytes) => {
            return Ok(inputs.into_iter().take(1).collect());
        }
        Combine::Gather | Combine::Scatter => return Ok(inputs.into()),
        Combine::Sum => Reduction::Plain(ReduceOp::Sum),
        Combine::Mean => Reduction::Plain(ReduceOp::Mean),
        Combine::Min => Reduction::Plain(ReduceOp::Min),
        Combine::Max => Reduction::Plain(ReduceOp::Max),
        Combine::Product => Reduction::Plain(ReduceOp::Product),
        Combine::Weighted => Reduction::Weighted(&shares),
    };
    let mut folded = vec![0; first.bytes.len()];
    let parts = inputs.iter().map(|input| Part::Read(&input.bytes));
    reduce(dtype, reduction, &mut parts.chain([Part::Write(&mut folded)]).collect::<Vec<_>>());
    Ok(Arc::new([ExchangeInput { bytes: folded.into(), ..*first }]))
}

/// The reply for one worker.
pub(crate) fn answer(combined: &Combined, worker: usize) -> Result<Vec<Envelope>, Status> {
    let answer = |input: &ExchangeInput| {
        let size = input.dtype.size();
        let all = input.bytes.len() / input.dtype.size();
        let (start, len) = match input.combine {
            Combine::Scatter => (all / combined.len() * worker, all / combined.len()),
            _ => (0, all),
        };
        let bytes = input.bytes.bytes(start * size..(start + len) * size);
        Envelope::dense("", input.dtype, &[len], bytes).map_err(malformed)
    };
    combined.iter().map(answer).collect()
}
