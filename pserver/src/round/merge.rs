//! Sums the workers' gradients in rank order, into one row for each id.

use std::collections::BTreeMap;
use std::sync::Arc;

use rowferry_kernels::{Adjustment, Executor, dedupe, first_beyond, scatter_add, shares};
use rowferry_serialization::Shared;
use rowferry_timeline::{Track, span};
use tonic::Status;

use crate::catalog::Entry;
use crate::catalog::requests::{RowGradients, SendPart, sweeps};
use crate::proto::Optimizer;

/// Rounding makes no sum this many times its exact bound.
const ROUNDING_MARGIN: f32 = 16.0;

/// What one rank sent for one table, and the share that it has in the mean.
struct Term {
    rank: usize,
    share: f32,
    gradients: RowGradients,
}

/// One table's gradient, in blocks among which no id repeats.
#[derive(Clone)]
pub(crate) struct Merged {
    pub entry: Arc<Entry>,
    pub optimizer: Optimizer,
    pub adjustment: Adjustment,
    pub blocks: Vec<(Shared<u64>, Shared<f32>)>,
}

impl Merged {
    pub(crate) fn pieces(&self) -> impl Iterator<Item = (&[u64], &[f32])> + Clone {
        self.blocks.iter().map(|(ids, values)| (&**ids, &**values))
    }

    /// Whether applying it visits every row.
    pub(crate) fn sweeps(&self) -> bool {
        sweeps(self.optimizer, self.adjustment)
    }

    /// Refuses a gradient that finite terms have made infinite.
    pub(crate) fn checked(self) -> Result<Self, Status> {
        let name = self.entry.name();
        let Adjustment { l1, l2, .. } = self.adjustment;
        if first_beyond(&[l1, l2], self.optimizer.rule().largest_gradient()).is_some() {
            let why = format!("table {name:?}: its penalties add up to {l1:?} and {l2:?}");
            return Err(Status::invalid_argument(why));
        }
        for (ids, values) in self.pieces() {
            if let Some(at) = first_beyond(values, self.optimizer.rule().largest_gradient()) {
                let id = ids[at / self.entry.spec.width];
                let sum = values[at];
                let why = format!("table {name:?}: the gradients of id {id} add up to {sum:?}");
                return Err(Status::invalid_argument(why));
            }
        }
        Ok(self)
    }
}

/// All that the ranks have sent for one table.
pub(crate) struct Unmerged {
    pub entry: Arc<Entry>,
    optimizer: Optimizer,
    adjustment: Adjustment,
    terms: Vec<Term>,
}

/// The terms of each table, in the order of their names. `sends` is each worker's parts.
pub(crate) fn by_table(sends: Vec<Vec<SendPart>>) -> Result<Vec<Unmerged>, Status> {
    let weight = |parts: &Vec<SendPart>| parts.last().map_or(0.0, |last| last.weight);
    let shares = shares(&sends.iter().map(weight).collect::<Vec<_>>());
    let mut tables: BTreeMap<String, Vec<Term>> = BTreeMap::new();
    for (rank, (parts, share)) in sends.into_iter().zip(shares).enumerate() {
        for gradients in parts.into_iter().flat_map(|part| part.gradients).filter(|_| share > 0.0) {
            let name = gradients.entry.name().to_owned();
            tables.entry(name).or_default().push(Term { rank, share, gradients });
        }
    }
    tables.into_values().map(Unmerged::new).collect()
}

impl Unmerged {
    fn new(terms: Vec<Term>) -> Result<Self, Status> {
        let first = &terms[0];
        let entry = first.gradients.entry.clone();
        let optimizer = first.gradients.optimizer;
        if let Some(other) = terms.iter().find(|term| term.gradients.optimizer != optimizer) {
            return Err(Status::invalid_argument(format!(
                "table {:?}: rank {} sent {optimizer:?}, but rank {} sent {:?}; all ranks must use \
                 the same hyperparameters",
                entry.name(),
                first.rank,
                other.rank,
                other.gradients.optimizer
            )));
        }
        let mut adjustment = Adjustment::default();
        for Term { share, gradients, .. } in &terms {
            let own = gradients.adjustment;
            adjustment.l1 += share * own.l1;
            adjustment.l2 += share * own.l2;
            adjustment.limit = adjustment.limit.into_iter().chain(own.limit).reduce(f32::min);
        }
        Ok(Self { entry, optimizer, adjustment, terms })
    }

    /// Whether it is certain, before the merge, that nothing will refuse the result.
    pub(crate) fn is_safe(&self) -> bool {
        let bound: f32 = self.terms.iter().map(|term| term.gradients.bound).sum();
        bound < self.optimizer.rule().largest_gradient() / ROUNDING_MARGIN
            && !sweeps(self.optimizer, self.adjustment)
            && !self.entry.may_refuse
    }

    pub(crate) fn merge(self, executor: &Executor) -> Result<Merged, Status> {
        let _span = span(Track::Shard, format_args!("merge {}", self.entry.name()));
        let is_safe = self.is_safe();
        let Self { entry, optimizer, adjustment, terms } = self;
        let blocks = sum(&terms, entry.spec.width, executor);
        let merged = Merged { entry, optimizer, adjustment, blocks };
        if is_safe { Ok(merged) } else { merged.checked() }
    }
}

fn sum(terms: &[Term], width: usize, executor: &Executor) -> Vec<(Shared<u64>, Shared<f32>)> {
    let is_whole = terms.iter().all(|term| term.share == 1.0);
    let as_they_are = || {
        terms
            .iter()
            .map(|term| (term.gradients.ids.clone(), term.gradients.rows(executor)))
            .collect()
    };
    if is_whole && terms.len() == 1 && terms[0].gradients.is_distinct {
        return as_they_are();
    }
    let ids = terms.iter().map(|term| &term.gradients.ids[..]).collect::<Vec<_>>().concat();
    let (distinct, index) = dedupe(&ids);
    if is_whole && distinct.len() == ids.len() {
        return as_they_are();
    }
    let mut sums = executor.zeros(distinct.len(), width);
    let mut index = &index[..];
    for Term { share, gradients, .. } in terms {
        let (own, rest) = index.split_at(gradients.ids.len());
        let add = |values: &[f32], index: &[u32], sums: &mut [f32]| {
            scatter_add(values, width, index, *share, sums)
        };
        executor.by_target((&gradients.rows(executor), width), own, (&mut sums, width), add);
        index = rest;
    }
    vec![(distinct.into(), sums.into())]
}
