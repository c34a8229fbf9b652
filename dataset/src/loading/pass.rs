//! One reading of some files by all workers.
//!
//! A worker whose share starts inside plain text takes the next line for a row's start. That is
//! wrong inside a quoted cell, which shows when the worker before it stops elsewhere. It then reads
//! its share again, from there.

use super::readers::Readers;
use super::share::{Share, Summary, Totals, Written, parts};
use super::survey::Survey;
use crate::columns::{Columns, Purpose};
use crate::error::{DataError, Problem};
use crate::files::{Input, SkippedRows};
use crate::scratch::{Extent, RowFiles};

pub(super) struct Pass {
    pub(super) totals: Totals,
    /// Their rows count from 0.
    pub(super) extents: Vec<Extent>,
    pub(super) skipped: SkippedRows,
    /// This worker's.
    pub(super) written: Written,
    /// On rank 0, what all workers of its host have seen.
    pub(super) survey: Option<Survey>,
    /// If so, rows are missing.
    pub(super) has_misfit: bool,
}

/// What the shares of all hosts call for.
#[derive(Default)]
struct Verdict {
    /// The first worker whose error is real.
    failed: Option<usize>,
    /// Workers that must read again, each with its true start.
    restarts: Vec<(usize, u64)>,
}

impl Verdict {
    fn of(hosts: &[Vec<usize>], summaries: &[Summary]) -> Verdict {
        let mut verdict = Verdict::default();
        for host in hosts {
            let mut is_certain = true;
            let mut expected = None;
            for &rank in host {
                let summary = &summaries[rank];
                if let (Some(start), Some(expected)) = (summary.start, expected)
                    && start != expected
                {
                    verdict.restarts.push((rank, expected));
                    is_certain = false;
                }
                if summary.has_failed && is_certain {
                    verdict.failed = verdict.failed.or(Some(rank));
                }
                expected = summary.stop.map(|stop| stop.byte);
            }
        }
        verdict
    }
}

/// Writes after what `own` has `written`. With a `survey`, the types of `columns` are guesses.
pub(super) fn read(
    readers: &Readers,
    own: &RowFiles,
    written: Written,
    inputs: &[Input],
    columns: &Columns,
    purpose: Purpose,
    survey: Option<&Survey>,
) -> Result<Pass, DataError> {
    let host = readers.host();
    let mut parts = parts(inputs, readers.place(), host.len());
    let new_share = || Share::new(readers, own, written, columns, survey.cloned());
    let mut share = new_share();
    share.read(&parts, purpose);
    let (summaries, failed) = loop {
        readers.wait(share.failure.is_some())?;
        let summaries = readers.gather(&share.summary)?;
        let Verdict { failed, restarts } = Verdict::of(&readers.hosts, &summaries);
        if failed.is_some() || restarts.is_empty() {
            break (summaries, failed);
        }
        if let Some(&(_, start)) = restarts.iter().find(|(rank, _)| *rank == readers.rank()) {
            parts[0].1.start = Some(start);
            share = new_share();
            share.read(&parts, purpose);
        }
    };

    let mut lines_before = 0;
    for summary in host[..readers.place()].iter().map(|&rank| &summaries[rank]) {
        let lines = summary.stop.map_or(0, |stop| stop.lines);
        lines_before = if summary.is_within_a_file { lines_before + lines } else { lines };
    }
    let own_skipped = share.place_errors(lines_before);
    if let Some(rank) = failed {
        readers.on_rank(rank, || share.failure.take().map_or(Ok(()), Err))?;
    }
    let totals_of = |host: &[usize]| {
        let mut totals = Totals::default();
        for &rank in host {
            totals.append(&summaries[rank].totals);
        }
        totals
    };
    let totals = totals_of(host);
    if readers.hosts.iter().any(|other| totals_of(other).hash != totals.hash) {
        return Err(Problem::HostsDiffer.into());
    }

    let mut skipped = SkippedRows::default();
    for more in readers.gather_from(host, &own_skipped)? {
        skipped.append(more);
    }
    let later = if readers.rank() == 0 { &host[1..] } else { &[] };
    let later = readers.gather_from(later, &share.survey)?;
    if let Some(survey) = &mut share.survey {
        for later in later.into_iter().flatten() {
            survey.merge(later);
        }
    }
    let mut extents = Vec::new();
    let mut rows = 0..0;
    for (writer, summary) in host.iter().map(|&rank| &summaries[rank]).enumerate() {
        rows = rows.end..rows.end + summary.totals.rows;
        extents.push(Extent { rows: rows.clone(), writer, first_word: summary.before.records });
    }
    let has_misfit = summaries.iter().any(|summary| summary.has_misfit);
    Ok(Pass { totals, extents, skipped, written: share.written, survey: share.survey, has_misfit })
}
