//! Requests become checked values here, or are refused whole.

use std::sync::Arc;

use rowferry_kernels::{Adjustment, Executor, first_beyond, largest_magnitude};
use rowferry_serialization::{DecodeError, Envelope, Shared};
use rowferry_table::Rule;
use rowferry_timeline::{Track, span};
use tonic::Status;

use super::bags::Bags;
use super::entry::Entry;
use super::tables::Catalog;
use crate::limits;
use crate::proto::{Lookup, Optimizer, Precision, SendRequest, SetRequest, Update};
use crate::protocol::{check_optimizer, precision};

fn refuse(entry: &Entry, why: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("table {:?}: {why}", entry.name()))
}

/// The table that `ids` is named after, and the ids.
pub(crate) fn check_ids(
    catalog: &Catalog,
    ids: &Envelope,
) -> Result<(Arc<Entry>, Shared<i64>), Status> {
    let entry = catalog.find(ids.name())?;
    let ids = ids.values().map_err(|error| refuse(&entry, error))?;
    entry.check_ids(bytemuck::cast_slice(&ids))?;
    Ok((entry, ids))
}

pub(crate) fn check_reply_fits(bytes: usize) -> Result<(), Status> {
    if bytes > limits::MESSAGE_BYTES {
        return Err(Status::out_of_range(format!(
            "the rows would take {bytes} bytes, and a reply holds {}; ask for fewer at a time",
            limits::MESSAGE_BYTES
        )));
    }
    Ok(())
}

/// A look-up of ids that this shard owns.
pub(crate) struct Read {
    entry: Arc<Entry>,
    ids: Shared<i64>,
    precision: Precision,
}

impl Read {
    pub(crate) fn check_all(catalog: &Catalog, lookups: &[Lookup]) -> Result<Vec<Self>, Status> {
        let reads = lookups.iter().map(|lookup| Self::check(catalog, lookup));
        let reads: Vec<Self> = reads.collect::<Result<_, _>>()?;
        check_reply_fits(reads.iter().map(Self::values).sum::<usize>() * size_of::<f32>())?;
        Ok(reads)
    }

    fn check(catalog: &Catalog, lookup: &Lookup) -> Result<Self, Status> {
        let (entry, ids) = check_ids(catalog, &lookup.ids.clone().unwrap_or_default())?;
        let precision =
            Precision::try_from(lookup.precision).map_err(|error| refuse(&entry, error))?;
        Ok(Self { entry, ids, precision })
    }

    pub(crate) fn values(&self) -> usize {
        self.ids.len() * self.entry.spec.width
    }

    pub(crate) fn answer(&self, worker: u32) -> Result<Envelope, Status> {
        let spec = &self.entry.spec;
        let _span = span(Track::Shard, format_args!("read {}", spec.name));
        let values = self.entry.read()?.read_for(worker, bytemuck::cast_slice(&self.ids));
        let values = values.map_err(|why| self.entry.failed(why))?;
        if self.precision == Precision::F16
            && let Some(at) = first_beyond(&values, rowferry_tensor::f16::MAX.to_f32())
        {
            let why = format!("it holds {}, which f16 cannot; read it as bf16 or f32", values[at]);
            return Err(refuse(&self.entry, why));
        }
        let shape = [self.ids.len(), spec.width];
        Envelope::dense(
            &spec.name,
            self.precision.dtype(),
            &shape,
            self.precision.encode(values.into()),
        )
        .map_err(|error| Status::internal(error.to_string()))
    }
}

enum Values {
    Rows(Shared<f32>),
    Bags(Bags),
}

/// Finite gradients of the right width, for ids that this shard owns.
pub(crate) struct RowGradients {
    pub entry: Arc<Entry>,
    pub optimizer: Optimizer,
    pub adjustment: Adjustment,
    pub ids: Shared<u64>,
    values: Values,
    /// No sum of some of the rows has a larger value, but for rounding.
    pub bound: f32,
    /// Whether it is known that no id repeats.
    pub is_distinct: bool,
}

impl RowGradients {
    /// Whether applying them visits every row.
    pub(crate) fn sweeps(&self) -> bool {
        sweeps(self.optimizer, self.adjustment)
    }

    /// One row for each of the ids.
    pub(crate) fn rows(&self, executor: &Executor) -> Shared<f32> {
        match &self.values {
            Values::Rows(rows) => rows.clone(),
            Values::Bags(bags) => bags.merge(executor, self.entry.spec.width).into(),
        }
    }

    fn check(catalog: &Catalog, update: Update) -> Result<Self, Status> {
        let gradient = update.gradient.unwrap_or_default();
        let entry = catalog.find(gradient.name())?;
        let optimizer = update.optimizer.unwrap_or_default();
        let declared = entry.spec.rule;
        let sent = optimizer.rule();
        if declared == Rule::None {
            return Err(refuse(&entry, "it is frozen, and takes no gradients"));
        }
        if Rule::from(sent) != declared {
            let why = format!("it is trained by {}, not by {}", declared.label(), sent.label());
            return Err(refuse(&entry, why));
        }
        check_optimizer(&optimizer).map_err(|why| refuse(&entry, why))?;
        let width = entry.spec.width;
        let (ids, values, bound) = match update.bags {
            None => {
                let (ids, rows, largest) =
                    check_rows(&entry, &gradient, width, sent.largest_gradient())?;
                let bound = largest * ids.len() as f32;
                (ids, Values::Rows(rows), bound)
            }
            Some(lists) => {
                let bags =
                    Bags::check(&gradient, lists, width).map_err(|why| refuse(&entry, why))?;
                entry.check_ids(&bags.ids)?;
                let bound = bags.bound();
                if !bound.is_finite() {
                    return Err(refuse(&entry, "its bags' gradient is too large, or not finite"));
                }
                (bags.ids.clone(), Values::Bags(bags), bound)
            }
        };
        let Update { l1, l2, limit, .. } = update;
        if first_beyond(&[l1, l2], sent.largest_gradient()).is_some() {
            return Err(refuse(&entry, format!("its penalties are {l1:?} and {l2:?}")));
        }
        if let Some(limit) = limit.filter(|limit| limit.is_nan() || *limit < 0.0) {
            return Err(refuse(&entry, format!("its limit is {limit}, but must not be negative")));
        }
        let adjustment = Adjustment { l1, l2, limit, decay: 0.0 };
        Ok(Self {
            entry,
            optimizer,
            adjustment,
            ids,
            values,
            bound,
            is_distinct: gradient.has_distinct_ids(),
        })
    }
}

pub(crate) fn sweeps(optimizer: Optimizer, adjustment: Adjustment) -> bool {
    adjustment.has_penalty() || rowferry_table::Optimizer::from(optimizer).needs_sweep()
}

/// The ids, their values, and the largest magnitude among those.
fn check_rows(
    entry: &Entry,
    rows: &Envelope,
    width: usize,
    limit: f32,
) -> Result<(Shared<u64>, Shared<f32>, f32), Status> {
    let malformed = |error: DecodeError| refuse(entry, error);
    let layout = rows.layout().map_err(malformed)?;
    if !layout.is_rows() || layout.shape().get(1..) != Some(&[width]) {
        let shape = layout.shape();
        let why = format!(
            "expected rows of width {width} with their ids, but got a tensor of shape {shape:?}"
        );
        return Err(refuse(entry, why));
    }
    let ids = rows.ids().map_err(malformed)?;
    entry.check_ids(&ids)?;
    let values = precision::floats(rows).map_err(malformed)?;
    let largest = largest_magnitude(&values);
    if let Some(at) = first_beyond(&[largest], limit).and_then(|_| first_beyond(&values, limit)) {
        let id = ids[at / width];
        return Err(refuse(entry, format!("a value for id {id} is {:?}", values[at])));
    }
    Ok((ids, values, largest))
}

/// Finite weights or optimizer state, for ids that this shard owns.
pub(crate) struct Assignment {
    pub entry: Arc<Entry>,
    pub ids: Shared<u64>,
    pub values: Shared<f32>,
    pub width: usize,
    pub is_state: bool,
    pub is_initial: bool,
    pub keeps_state: bool,
    pub steps: Option<u64>,
}

impl Assignment {
    pub(crate) fn check(catalog: &Catalog, request: SetRequest) -> Result<Self, Status> {
        let SetRequest { rows, is_state, is_initial, keeps_state, steps, .. } = request;
        let rows = rows.unwrap_or_default();
        let entry = catalog.find(rows.name())?;
        let width = if is_state { entry.spec.state_width() } else { entry.spec.width };
        if width == 0 {
            return Err(refuse(&entry, "its optimizer keeps no state"));
        }
        if let Some(steps) = steps.filter(|&steps| steps > i64::MAX as u64) {
            return Err(refuse(&entry, format!("it cannot have taken {steps} steps")));
        }
        let (ids, values, _) = check_rows(&entry, &rows, width, f32::MAX)?;
        let columns = match entry.spec.rule {
            Rule::SparseAdam | Rule::Adam => entry.spec.width..width,
            _ => 0..entry.spec.accumulators(),
        };
        let mut squares = values.chunks(width).flat_map(|row| &row[columns.clone()]);
        if is_state && squares.any(|&sum| sum < 0.0) {
            return Err(refuse(&entry, "a sum of squares in its optimizer's state is negative"));
        }
        Ok(Self { entry, ids, values, width, is_state, is_initial, keeps_state, steps })
    }
}

/// What a worker wants a round to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    Apply,
    Hold,
    /// Apply the held gradients, times this.
    Commit(f32),
    Drop,
}

/// One part of a worker's send, or its decision on the gradients that are held.
pub(crate) struct SendPart {
    pub action: Action,
    pub weight: f64,
    pub gradients: Vec<RowGradients>,
}

impl SendPart {
    pub(crate) fn check(catalog: &Catalog, request: SendRequest) -> Result<Self, Status> {
        let weight = request.weight;
        if !(0.0..=f32::MAX.into()).contains(&weight) {
            return Err(Status::invalid_argument(format!(
                "the weight is {weight}, but must be finite and not negative"
            )));
        }
        let action = if request.hold { Action::Hold } else { Action::Apply };
        let gradients =
            request.updates.into_iter().map(|update| RowGradients::check(catalog, update));
        Ok(Self { action, weight, gradients: gradients.collect::<Result<_, _>>()? })
    }

    pub(crate) fn decision(scale: Option<f32>) -> Result<Self, Status> {
        if let Some(scale) = scale.filter(|scale| !scale.is_finite()) {
            return Err(Status::invalid_argument(format!(
                "the scale is {scale}, but must be finite"
            )));
        }
        let action = scale.map_or(Action::Drop, Action::Commit);
        Ok(Self { action, weight: 0.0, gradients: Vec::new() })
    }
}
