//! The weights in a full checkpoint and its increments, in the order of their ids and in bounded memory.
//!
//! Every group of every file is a sorted run. A page takes from all runs up to one id, and the last
//! layer that names an id decides.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rowferry_kernels::{read_caught_up, scale};

use super::read::{Source, named, read};
use crate::history::History;
use crate::placement::PARTITIONS;
use crate::spec::Spec;

/// About the values in the records of one page.
const PAGE_VALUES: usize = 1 << 22;

/// Yields ids and their weights. The files must have been verified.
pub struct SortedRows {
    spec: Spec,
    sources: Vec<(Source, File)>,
    /// In the order in which they apply.
    runs: Vec<Run>,
    history: History,
    steps: u64,
    page_rows: usize,
    /// If ids with no record are wanted too, the next one.
    next_id: Option<u64>,
}

/// What is left of one group's records, or of its removed ids.
struct Run {
    source: usize,
    left: u64,
    ids: u64,
    /// Where the values and the touched steps are. Removed ids have none.
    records: Option<(u64, u64)>,
    /// The next ids.
    ahead: Vec<u64>,
}

impl SortedRows {
    /// `layers` have no counts. With `wants_all`, a table with a height also gives its untrained rows.
    pub fn new(
        spec: Spec,
        layers: Vec<Vec<Source>>,
        steps: u64,
        wants_all: bool,
    ) -> io::Result<Self> {
        let newest = layers.last().and_then(|layer| layer.first());
        let history = newest.map_or(History::of(&[]), Source::history);
        let mut sources = Vec::new();
        let mut runs = Vec::new();
        for source in layers.into_iter().flatten() {
            for (group, at) in &source.groups {
                let run = |left, ids, records| Run {
                    source: sources.len(),
                    left,
                    ids,
                    records,
                    ahead: Vec::new(),
                };
                runs.push(run(group.removed, at.removed, None));
                runs.push(run(group.records, at.ids, Some((at.values, at.touched))));
            }
            // Once open, a file outlives the pruning of a job that is still saving.
            let file = File::open(&source.path).map_err(named(&source.path))?;
            sources.push((source, file));
        }
        let page_rows = PAGE_VALUES.div_ceil(spec.stride() + 16);
        let next_id = spec.height.filter(|_| wants_all).map(|_| 0);
        Ok(Self { spec, sources, runs, history, steps, page_rows, next_id })
    }

    /// Reads ahead, and returns the last id of the next page.
    fn page_end(&mut self) -> io::Result<Option<u64>> {
        self.runs.retain(|run| run.left > 0);
        let wanted = (2 * self.page_rows).div_ceil(PARTITIONS) as u64;
        let mut end = u64::MAX;
        for run in &mut self.runs {
            let (source, file) = &self.sources[run.source];
            let count = run.left.min(wanted);
            if (run.ahead.len() as u64) < count {
                run.ahead = read(file, run.ids, count).map_err(named(&source.path))?;
            }
            if count < run.left {
                end = end.min(run.ahead[run.ahead.len() - 1]);
            }
        }
        if let Some((next, height)) = self.next_id.zip(self.spec.height) {
            let last = next.saturating_add(self.page_rows as u64).min(height) - 1;
            return Ok((next < height).then_some(end.min(last)));
        }
        let mut ids: Vec<u64> = self.runs.iter().flat_map(|run| &run.ahead).copied().collect();
        if ids.len() > self.page_rows {
            end = end.min(*ids.select_nth_unstable(self.page_rows).1);
        }
        Ok((!ids.is_empty()).then_some(end))
    }

    /// The ids up to `end` that have a row, and their weights.
    fn stored_until(&mut self, end: u64) -> io::Result<(Vec<u64>, Vec<f32>)> {
        let Spec { width, max_age, .. } = self.spec;
        let stride = self.spec.stride();
        let mut records: Vec<f32> = Vec::new();
        // Each id with its place among the records, if it has one from here on.
        let mut entries: Vec<(u64, Option<u32>)> = Vec::new();
        for run in &mut self.runs {
            let count = run.ahead.partition_point(|&id| id <= end);
            let ids = run.ahead.drain(..count);
            run.left -= count as u64;
            run.ids += 8 * count as u64;
            let Some((values, touched)) = run.records.as_mut().filter(|_| count > 0) else {
                entries.extend(ids.map(|id| (id, None)));
                continue;
            };
            let (source, file) = &self.sources[run.source];
            let first = records.len();
            records.resize(first + count * stride, 0.0);
            let bytes = bytemuck::cast_slice_mut(&mut records[first..]);
            file.read_exact_at(bytes, *values).map_err(named(&source.path))?;
            let ages = if max_age.is_some() { count as u64 } else { 0 };
            let steps: Vec<u32> = read(file, *touched, ages).map_err(named(&source.path))?;
            *values += bytes.len() as u64;
            *touched += 4 * ages;
            let age = |at: usize| (self.steps as u32).wrapping_sub(steps[at]) as i32;
            for (at, id) in ids.enumerate() {
                let is_alive = max_age.is_none_or(|most| age(at) < most as i32);
                entries.push((id, is_alive.then_some((first / stride + at) as u32)));
            }
        }
        entries.sort_by_key(|&(id, _)| id);
        let newest = entries.chunk_by(|a, b| a.0 == b.0).map(|same| same[same.len() - 1]);
        let (ids, places): (Vec<u64>, Vec<u32>) =
            newest.filter_map(|(id, place)| Some((id, place?))).unzip();
        let mut weights = vec![0.0; ids.len() * width];
        let gap = |stamp| self.history.gap(stamp);
        read_caught_up(&gap, (&records, stride), width, &places, &mut weights);
        Ok((ids, weights))
    }

    fn next_page(&mut self) -> io::Result<Option<(Vec<u64>, Vec<f32>)>> {
        let Some(end) = self.page_end()? else { return Ok(None) };
        let (stored, weights) = self.stored_until(end)?;
        let Some(first) = self.next_id else { return Ok(Some((stored, weights))) };
        self.next_id = Some(end + 1);
        let ids: Vec<u64> = (first..=end).collect();
        if ids.len() == stored.len() {
            return Ok(Some((ids, weights)));
        }
        let width = self.spec.width;
        let mut all = self.spec.drawn_weights(&ids);
        scale(&mut all, self.history.whole().ww as f32);
        for (id, row) in stored.iter().zip(weights.chunks(width)) {
            all[(id - first) as usize * width..][..width].copy_from_slice(row);
        }
        Ok(Some((ids, all)))
    }
}

impl Iterator for SortedRows {
    type Item = io::Result<(Vec<u64>, Vec<f32>)>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_page().transpose()
    }
}
