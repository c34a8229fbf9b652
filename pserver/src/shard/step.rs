//! The end of a round: sum the workers' gradients in rank order, then update each row once.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rowferry_kernels::{Deduper, first_non_finite, scatter_add, shares};
use rowferry_serialization::Shared;
use tonic::Status;

use super::catalog::Entry;
use super::requests::{Delivery, RowGradients};
use crate::proto::Optimizer;

thread_local!(static DEDUPER: RefCell<Deduper> = RefCell::default());

/// What one rank sent for one table, and the share that it has in the mean.
struct Term {
    rank: usize,
    share: f32,
    gradients: RowGradients,
}

/// One table's gradient, in blocks among which no id repeats.
struct Merged {
    entry: Arc<Entry>,
    optimizer: Optimizer,
    blocks: Vec<(Shared<u64>, Shared<f32>)>,
}

/// Applies one round. `sends` holds each worker's parts, in rank order.
pub(super) fn apply(sends: Vec<Vec<Delivery>>) -> Result<(), Status> {
    let merged: Vec<Merged> = terms_by_table(sends).map(merge).collect::<Result<_, _>>()?;
    for Merged { entry, optimizer, blocks } in merged {
        let mut table = entry.table.write();
        table.begin_step();
        for (ids, values) in blocks {
            table.update(&optimizer, &ids, &values).map_err(|error| {
                let name = entry.spec.name();
                Status::resource_exhausted(format!("table {name:?} cannot grow: {error}"))
            })?;
        }
    }
    Ok(())
}

fn terms_by_table(sends: Vec<Vec<Delivery>>) -> impl Iterator<Item = Vec<Term>> {
    let weight = |parts: &Vec<Delivery>| parts.last().map_or(0.0, |last| last.weight);
    let shares = shares(&sends.iter().map(weight).collect::<Vec<_>>());
    let mut tables: BTreeMap<String, Vec<Term>> = BTreeMap::new();
    for (rank, (parts, share)) in sends.into_iter().zip(shares).enumerate() {
        for gradients in parts.into_iter().flat_map(|part| part.gradients).filter(|_| share > 0.0) {
            let name = gradients.entry.spec.name().to_owned();
            tables.entry(name).or_default().push(Term { rank, share, gradients });
        }
    }
    tables.into_values()
}

fn merge(terms: Vec<Term>) -> Result<Merged, Status> {
    let first = &terms[0];
    let (entry, optimizer) = (first.gradients.entry.clone(), first.gradients.optimizer);
    if let Some(other) = terms.iter().find(|term| term.gradients.optimizer != optimizer) {
        return Err(Status::invalid_argument(format!(
            "table {:?}: rank {} sent {optimizer:?}, but rank {} sent {:?}; all ranks must use the \
             same hyperparameters",
            entry.spec.name(),
            first.rank,
            other.rank,
            other.gradients.optimizer
        )));
    }
    let ids = terms.iter().map(|term| &term.gradients.ids[..]).collect::<Vec<_>>().concat();
    let (mut distinct, mut index) = (Vec::new(), Vec::new());
    DEDUPER.with_borrow_mut(|deduper| deduper.dedupe(&ids, &mut distinct, &mut index));

    if distinct.len() == ids.len() && terms.iter().all(|term| term.share == 1.0) {
        let blocks = terms.into_iter().map(|term| (term.gradients.ids, term.gradients.values));
        return Ok(Merged { entry, optimizer, blocks: blocks.collect() });
    }
    let width = entry.spec.width;
    let mut sums = vec![0.0; distinct.len() * width];
    let mut index = &index[..];
    for Term { share, gradients, .. } in terms {
        let (own, rest) = index.split_at(gradients.ids.len());
        scatter_add(&gradients.values, width, own, share, &mut sums);
        index = rest;
    }
    if let Some(at) = first_non_finite(&sums) {
        let (name, id, sum) = (entry.spec.name(), distinct[at / width], sums[at]);
        return Err(Status::invalid_argument(format!(
            "table {name:?}: the gradients of id {id} add up to {sum}"
        )));
    }
    Ok(Merged { entry, optimizer, blocks: vec![(distinct.into(), sums.into())] })
}
