//! The index for any 64-bit ids.
//!
//! The index is a set of segments, each for a run of partitions. A full segment is rebuilt alone,
//! as two once it is large. So segments are big enough for huge pages, yet no step pauses long.

use std::io;
use std::ops::Range;

use rowferry_kernels::mix64;

use super::buckets::{Buckets, LOOK_AHEAD, Probe, View};
use crate::placement::{PARTITIONS, partition_of};

/// A segment that outgrows this many entries, about 5 MB of buckets, splits.
const SPLIT_ENTRIES: usize = if cfg!(test) { 10_000 } else { 300_000 };

pub(crate) struct Hashed {
    segments: Vec<Segment>,
    segment_of_partition: Box<[u16; PARTITIONS]>,
    /// After one rebuild in a step, other full segments wait for a later step if they can.
    pub(super) has_rebuilt: bool,
}

struct Segment {
    partitions: Range<usize>,
    buckets: Buckets,
}

impl Segment {
    /// An empty segment for `entries` and some more.
    fn with_headroom(partitions: Range<usize>, entries: usize) -> io::Result<Self> {
        // While the index is small, fewer rebuilds are worth more than its memory.
        let planned = if entries < SPLIT_ENTRIES / 3 { 3 * entries } else { entries + entries / 3 };
        // Segments fill at the same rate and are whole huge pages. Each is full at a load of its
        // own, or all would be rebuilt in the same step.
        let percent = 88 + mix64((partitions.start + entries) as u64) as usize % 21;
        Ok(Self { partitions, buckets: Buckets::with_room(planned, percent)? })
    }
}

impl Hashed {
    pub(super) fn new(partitions: Range<usize>) -> Self {
        let segments = vec![Segment { partitions, buckets: Buckets::empty() }];
        Self { segments, segment_of_partition: Box::new([0; PARTITIONS]), has_rebuilt: false }
    }

    pub(super) fn bytes(&self) -> usize {
        self.segments.iter().map(|segment| segment.buckets.bytes()).sum()
    }

    #[inline]
    fn segment_of(&self, id: u64) -> usize {
        self.segment_of_partition[partition_of(id)].into()
    }

    pub(super) fn find(&self, ids: &[u64], slots: &mut [u32]) {
        let views: Vec<View<'_>> =
            self.segments.iter().map(|segment| segment.buckets.view()).collect();
        let view = |id: u64| views[self.segment_of(id)];
        let probes: Vec<Probe<'_>> = ids.iter().map(|&id| view(id).probe(mix64(id))).collect();
        for probe in probes.iter().take(LOOK_AHEAD) {
            probe.prefetch();
        }
        let mut unresolved = Vec::new();
        for (position, (probe, &id)) in probes.iter().zip(ids).enumerate() {
            if let Some(ahead) = probes.get(position + LOOK_AHEAD) {
                ahead.prefetch();
            }
            match probe.resolve(id) {
                Some(slot) => slots[position] = slot,
                None => {
                    probe.prefetch_next();
                    unresolved.push(position);
                }
            }
        }
        for position in unresolved {
            let id = ids[position];
            slots[position] = view(id).find(id, mix64(id));
        }
    }

    pub(super) fn reserve(&mut self, ids: &[u64]) -> io::Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let mut arrivals = [0; PARTITIONS];
        for &id in ids {
            arrivals[partition_of(id)] += 1;
        }
        for number in 0..self.segments.len() {
            let Segment { partitions, buckets } = &self.segments[number];
            let room = if self.has_rebuilt { buckets.max_room() } else { buckets.room };
            if buckets.len + arrivals[partitions.clone()].iter().sum::<usize>() > room {
                self.rebuild(number, arrivals)?;
                self.has_rebuilt = true;
            }
        }
        Ok(())
    }

    /// Replaces a segment with one or two that have room for its entries and the arrivals.
    fn rebuild(&mut self, number: usize, mut entries: [usize; PARTITIONS]) -> io::Result<()> {
        let Segment { partitions, buckets } = &self.segments[number];
        let Range { start, end } = *partitions;
        let splits = buckets.len > SPLIT_ENTRIES && partitions.len() > 1;
        let middle = if splits { start.midpoint(end) } else { end };
        if splits {
            buckets.for_each_block(|ids, _| {
                for &id in ids {
                    entries[partition_of(id)] += 1;
                }
            });
        } else {
            entries[start] += buckets.len;
        }
        let runs = [start..middle, middle..end].into_iter().filter(|run| !run.is_empty());
        let rebuilt =
            runs.map(|run| Segment::with_headroom(run.clone(), entries[run].iter().sum()));
        let mut rebuilt: Vec<Segment> = rebuilt.collect::<io::Result<_>>()?;
        let half_of = |id| usize::from(splits && partition_of(id) >= middle);
        buckets.for_each_block(|ids, slots| insert_all(&mut rebuilt, half_of, ids, slots));
        self.segment_of_partition[middle..end].fill(self.segments.len() as u16);
        self.segments[number] = rebuilt.remove(0);
        self.segments.extend(rebuilt);
        Ok(())
    }

    pub(super) fn insert(&mut self, ids: &[u64], slots: &[u32]) {
        let segment_of = |id| self.segment_of_partition[partition_of(id)].into();
        insert_all(&mut self.segments, segment_of, ids, slots);
    }

    pub(super) fn show_to_forks(&self) {
        for segment in &self.segments {
            segment.buckets.show_to_forks();
        }
    }

    pub(super) fn remove(&mut self, id: u64) {
        let segment = self.segment_of(id);
        self.segments[segment].buckets.remove(id, mix64(id));
    }

    pub(super) fn runs(&self) -> Vec<Range<usize>> {
        let mut runs: Vec<_> =
            self.segments.iter().map(|segment| segment.partitions.clone()).collect();
        runs.sort_unstable_by_key(|run| run.start);
        runs
    }

    pub(super) fn visit(&self, run: Range<usize>, mut visit: impl FnMut(u64, u32)) {
        let segment = &self.segments[usize::from(self.segment_of_partition[run.start])];
        let is_whole = run == segment.partitions;
        for (id, slot) in segment.buckets.entries() {
            if is_whole || run.contains(&partition_of(id)) {
                visit(id, slot);
            }
        }
    }

    pub(super) fn prepare(&mut self, entries: &[usize; PARTITIONS]) -> io::Result<()> {
        let all = self.segments[0].partitions.clone();
        let mut segments = Vec::new();
        let mut start = all.start;
        let mut count = 0;
        for (partition, own) in all.clone().zip(&entries[all.clone()]) {
            count += own;
            self.segment_of_partition[partition] = segments.len() as u16;
            if count >= SPLIT_ENTRIES || partition + 1 == all.end {
                // With no headroom but what whole huge pages leave, a load takes no more memory
                // than the table had.
                let buckets = Buckets::with_room(count, 100)?;
                segments.push(Segment { partitions: start..partition + 1, buckets });
                start = partition + 1;
                count = 0;
            }
        }
        self.segments = segments;
        Ok(())
    }

    pub(super) fn entries_in(&self, span: Range<u64>) -> impl Iterator<Item = (u64, u32)> {
        self.segments.iter().flat_map(move |segment| segment.buckets.entries_in(span.clone()))
    }
}

fn insert_all(
    segments: &mut [Segment],
    segment_of: impl Fn(u64) -> usize,
    ids: &[u64],
    slots: &[u32],
) {
    let places: Vec<(usize, u64)> = ids.iter().map(|&id| (segment_of(id), mix64(id))).collect();
    for (position, (&(segment, hash), (&id, &slot))) in
        places.iter().zip(ids.iter().zip(slots)).enumerate()
    {
        if let Some(&(segment, hash)) = places.get(position + LOOK_AHEAD) {
            segments[segment].buckets.prefetch(hash);
        }
        segments[segment].buckets.insert(id, hash, slot);
    }
}
