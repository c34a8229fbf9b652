//! Weights that every rank holds in full.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rowferry_collective::Tally;
use rowferry_kernels::{self as kernels, Adjustment, first_non_finite};
use rowferry_pserver::proto::Precision;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::job::{Group, Job, JobState, Pending};
use crate::optimizer::{Kind, Optimizer};
use crate::{Buffer, DType, Error, Result, wire};

/// Fewer weights are updated by every rank, which is quicker than passing them round.
const MIN_SLICED_WEIGHTS: usize = 4096;

/// Dense weights with their optimizer, equal on all ranks. Their gradient is one allreduce, so
/// pack many small arrays into one `Dense`.
///
/// ```
/// # let job = rowferry::Job::init()?;
/// let mut head = job.dense("head", &[1.0, 2.0], rowferry::Optimizer::sgd(0.25))?;
/// let mut step = job.step(1.0)?;
/// step.dense(&mut head, |weights, gradient| gradient.copy_from_slice(weights))?;
/// step.commit(2.5)?; // the loss, which is half the sum of the squares
/// assert_eq!(head.weights(), [0.75, 1.5]);
/// # job.finish()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
pub struct Dense {
    pub(crate) state: Arc<JobState>,
    group: Group,
    name: String,
    weights: Vec<f32>,
    /// Away while it is being reduced.
    gradient: Option<Buffer<f32>>,
    pub(crate) optimizer: Optimizer,
    first_moment: Vec<f32>,
    squares: Vec<f32>,
    /// If there is one, only this part of those two is current. The other ranks have the rest.
    own_slice: Option<Range<usize>>,
    pub(crate) steps: u64,
    wire: Precision,
}

/// The weights and the optimizer's state.
pub(crate) type Arrays<'a> = [Cow<'a, [f32]>; 3];

/// What one rank has of a variable at some step.
pub(crate) struct DenseCopy {
    arrays: [Vec<f32>; 3],
    own_slice: Option<Range<usize>>,
    steps: u64,
}

/// The mean gradient, with the ranks' total weight and their stop signal.
pub(crate) type Reduced = (Buffer<f32>, Tally);

/// A gradient on its way to the mean.
pub(crate) enum Reduction {
    Running(Pending<Reduced>),
    /// Shared memory has no latency to hide, and a thread of its own would only take turns with this one.
    Deferred {
        group: Group,
        gradient: Buffer<f32>,
        own: Tally,
        wire: DType,
    },
}

impl Reduction {
    pub(crate) fn finish(self) -> Result<Reduced> {
        match self {
            Reduction::Running(pending) => pending.wait(),
            Reduction::Deferred { group, mut gradient, own, wire } => {
                let total = group.run(|ops| ops.weighted_mean(&mut gradient, own, wire))?;
                Ok((gradient, total))
            }
        }
    }
}

impl Job {
    /// Declares dense weights, which start as rank 0's `initial`. This is a collective call.
    pub fn dense(&self, name: &str, initial: &[f32], optimizer: Optimizer) -> Result<Dense> {
        optimizer.check(name)?;
        optimizer.check_suits_dense(name)?;
        let group = self.named(name);
        let mut weights = initial.to_vec();
        let len = initial.len();
        let (first_moment, squares) = match optimizer.kind {
            Kind::Sgd | Kind::DecayingSgd | Kind::RowwiseAdagrad | Kind::Ftrl => Default::default(),
            Kind::Momentum => (vec![0.0; len], Vec::new()),
            Kind::Adagrad => (Vec::new(), vec![optimizer.initial_accumulator as f32; len]),
            Kind::Adam | Kind::DenseAdam | Kind::AdamW => (vec![0.0; len], vec![0.0; len]),
        };
        self.state.worker.plan.lock().add_dense(name, len)?;
        group.broadcast(&mut weights, 0)?;
        Ok(Dense {
            state: self.state.clone(),
            gradient: Some(group.buffer(len)?),
            group,
            name: name.to_owned(),
            weights,
            optimizer,
            first_moment,
            squares,
            own_slice: None,
            steps: 0,
            wire: Precision::F32,
        })
    }
}

impl Dense {
    /// The names of what [`gather`](Self::gather) returns.
    pub(crate) const ARRAYS: [&str; 3] = ["weights", "first_moment", "squares"];

    /// A collective call, since the ranks may each have a slice of the optimizer's state. Only
    /// rank 0 keeps the result.
    pub(crate) fn gather(&self) -> Result<Arrays<'_>> {
        let mut arrays: Arrays<'_> = [self.weights[..].into(), Cow::default(), Cow::default()];
        for (array, state) in arrays[1..].iter_mut().zip([&self.first_moment, &self.squares]) {
            let whole = self.gather_state(state)?;
            if self.group.rank() == 0 {
                *array = whole;
            }
        }
        Ok(arrays)
    }

    /// As this rank has them. In a job that can be rescued, that is whole.
    pub(crate) fn own_arrays(&self) -> Arrays<'_> {
        [&self.weights, &self.first_moment, &self.squares].map(|array| array[..].into())
    }

    fn gather_state<'a>(&self, state: &'a [f32]) -> Result<Cow<'a, [f32]>> {
        Ok(match self.own_slice.clone() {
            Some(own) if !state.is_empty() => self.group.allgather(&state[own])?.concat().into(),
            _ => state.into(),
        })
    }

    /// The lengths of the arrays.
    pub(crate) fn lengths(&self) -> [usize; 3] {
        [self.weights.len(), self.first_moment.len(), self.squares.len()]
    }

    pub(crate) fn arrays_mut(&mut self) -> [&mut [f32]; 3] {
        [&mut self.weights, &mut self.first_moment, &mut self.squares]
    }

    pub(crate) fn copy(&self) -> DenseCopy {
        let arrays = [&self.weights, &self.first_moment, &self.squares].map(Vec::clone);
        DenseCopy { arrays, own_slice: self.own_slice.clone(), steps: self.steps }
    }

    pub(crate) fn restore(&mut self, copy: &DenseCopy) {
        [self.weights, self.first_moment, self.squares] = copy.arrays.clone();
        self.own_slice = copy.own_slice.clone();
        self.steps = copy.steps;
    }

    /// Takes over rank 0's weights and optimizer state.
    pub(crate) fn copy_first_rank(&mut self) -> Result<()> {
        let group = self.group.clone();
        let mut steps = [self.steps as i64];
        group.broadcast(&mut steps, 0)?;
        self.steps = steps[0] as u64;
        self.own_slice = None;
        self.arrays_mut().into_iter().try_for_each(|values| group.broadcast(values, 0))
    }

    /// The name that it was declared with.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The weights after the last committed step.
    pub fn weights(&self) -> &[f32] {
        &self.weights
    }

    /// Changes the hyperparameters from the next step on. Do it on every rank.
    pub fn set_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        optimizer.check_successor(Some(&self.optimizer), &self.name)?;
        optimizer.check_suits_dense(&self.name)?;
        self.optimizer = optimizer;
        Ok(())
    }

    /// Sends gradients as `F16` or `BF16` from the next step on, or as `F32` again. That halves the
    /// traffic; sums are still taken in f32. Do it on every rank.
    pub fn set_wire(&mut self, wire: DType) -> Result<()> {
        self.wire = wire::precision(wire, &self.name)?;
        Ok(())
    }

    /// A hash of the name and the weights. Add digests, wrapping, to cover several variables.
    pub fn digest(&self) -> u128 {
        xxh3_128_with_seed(bytemuck::cast_slice(&self.weights), xxh3_64(self.name.as_bytes()))
    }

    /// Lets `backward` write this rank's gradient, checks it, and starts or defers its allreduce.
    pub(crate) fn reduce(
        &mut self,
        weight: f64,
        backward: impl FnOnce(&[f32], &mut [f32]),
    ) -> Result<Reduction> {
        let name = &self.name;
        let lost = || Error::invalid(format!("{name:?} is still part of a step that never ended"));
        let mut gradient = self.gradient.take().ok_or_else(lost)?;
        gradient.fill(0.0);
        backward(&self.weights, &mut gradient);
        if weight > 0.0 {
            if let Some(at) = first_non_finite(&gradient) {
                let what = format_args!("element {at} of the gradient of {name:?}");
                return Err(Error::non_finite(what, gradient[at]));
            }
            wire::check_range(&gradient, self.wire, name)?;
        }
        let wire = self.wire.dtype();
        // The name holds the hyperparameters, so ranks that would drift apart are caught.
        let group = self.group.named(&format!("{name}, {}", self.optimizer));
        let own = Tally { weight, flag: self.state.monitor().stop_signal() };
        if self.state.shares_memory {
            return Ok(Reduction::Deferred { group, gradient, own, wire });
        }
        Ok(Reduction::Running(group.start(move |ops| {
            let total = ops.weighted_mean(&mut gradient, own, wire)?;
            Ok((gradient, total))
        })))
    }

    /// Applies the mean gradient. Over shared memory, each rank does that for a slice of the weights.
    pub(crate) fn commit(&mut self, reduction: Reduction) -> Result<()> {
        let is_worth_slicing = self.group.size() > 1 && self.weights.len() >= MIN_SLICED_WEIGHTS;
        match reduction {
            Reduction::Deferred { group, mut gradient, own, wire: DType::F32 }
                if is_worth_slicing =>
            {
                let update = |slice: Range<usize>, mean: &mut [f32]| {
                    self.apply(slice.clone(), mean);
                    mean.copy_from_slice(&self.weights[slice]);
                };
                let (updated, total) =
                    group.run(|ops| ops.update_slices(&mut gradient, own, update))?;
                *self.state.carried_signal.lock() = Some(total.flag);
                if let Some(own) = updated {
                    self.weights[..own.start].copy_from_slice(&gradient[..own.start]);
                    self.weights[own.end..].copy_from_slice(&gradient[own.end..]);
                    self.own_slice = Some(own);
                }
                self.gradient = Some(gradient);
                Ok(())
            }
            reduction => self.update(reduction.finish()?, Some(1.0)),
        }
    }

    /// Applies the mean gradient times `scale`, unless there is no scale or no rank had any weight.
    pub(crate) fn update(
        &mut self,
        (mut gradient, total): Reduced,
        scale: Option<f32>,
    ) -> Result<()> {
        *self.state.carried_signal.lock() = Some(total.flag);
        if let Some(scale) = scale.filter(|_| total.weight > 0.0) {
            if self.own_slice.is_some() {
                self.first_moment = self.gather_state(&self.first_moment)?.into_owned();
                self.squares = self.gather_state(&self.squares)?.into_owned();
                self.own_slice = None;
            }
            if scale != 1.0 {
                kernels::scale(&mut gradient, scale);
            }
            self.apply(0..gradient.len(), &gradient);
        }
        self.gradient = Some(gradient);
        Ok(())
    }

    /// `gradient` is that of `slice`.
    fn apply(&mut self, slice: Range<usize>, gradient: &[f32]) {
        self.steps += 1;
        let Optimizer { kind, lr, eps, lr_decay, betas: (beta1, beta2), .. } = self.optimizer;
        let weights = &mut self.weights[slice.clone()];
        // An optimizer's state is empty if it has none.
        let first_moment = self.first_moment.get_mut(slice.clone()).unwrap_or_default();
        let squares = self.squares.get_mut(slice).unwrap_or_default();
        let eps = eps as f32;
        let executor = self.state.executor();
        let rules = rowferry_pserver::Optimizer::from(self.optimizer.on_rows());
        let mut gradient = Cow::from(gradient);
        if rules.coupled_decay() != 0.0 && !gradient.is_empty() {
            let adjustment = Adjustment { decay: rules.coupled_decay(), ..Adjustment::default() };
            adjustment.apply(weights, weights.len(), weights.len(), &[0], gradient.to_mut());
        }
        let gradient = &*gradient;
        match kind {
            Kind::RowwiseAdagrad | Kind::Ftrl => unreachable!("`Job::dense` refuses these"),
            Kind::Sgd | Kind::DecayingSgd => kernels::sgd(executor, weights, gradient, lr as f32),
            Kind::Momentum | Kind::DenseAdam | Kind::AdamW => {
                let rule = rules.at_step(self.steps).expect("only a frozen table has no rule");
                kernels::dense_step(executor, rule, [weights, first_moment, squares], gradient);
            }
            Kind::Adagrad => {
                let lr = lr / (1.0 + (self.steps - 1) as f64 * lr_decay);
                kernels::adagrad(executor, weights, squares, gradient, lr as f32, eps);
            }
            Kind::Adam => {
                let rule =
                    kernels::Adam { lr: lr as f32, beta1: beta1 as f32, beta2: beta2 as f32, eps };
                kernels::adam(executor, rule, self.steps, weights, first_moment, squares, gradient);
            }
        }
    }
}

impl fmt::Debug for Dense {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dense({:?}, {} weights)", self.name, self.weights.len())
    }
}
