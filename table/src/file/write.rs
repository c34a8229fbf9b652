//! Streams a table's records to a file, on several threads.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rowferry_kernels::Executor;
use rustix::fs::{Advice, fadvise};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::layout::{CHUNK_VALUES, Group, Head, Offsets, RowFile, Shape};
use crate::history::History;
use crate::placement::{PARTITIONS, partition_of};
use crate::records::Records;

/// Writes on from a position, while others write elsewhere in the file.
struct Column<'a>(&'a File, u64);

impl Write for Column<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_at(bytes, self.1).inspect(|&written| self.1 += written as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One store's records in a run of partitions.
struct Task<'a> {
    store: &'a Records,
    run: Range<usize>,
    groups: &'a mut [Group],
    start: Offsets,
    removed: &'a [u64],
}

/// Writes and syncs the rows and counts in `partitions`, or only what has changed. The result has
/// only the file's size and checksum, and the number of rows.
pub(crate) fn write(
    file: &File,
    stores: [&Records; 2],
    history: &History,
    partitions: &Range<usize>,
    only_changed: bool,
    executor: &Executor,
) -> io::Result<RowFile> {
    let removed = stores.map(|store| if only_changed { store.removed_ids() } else { Vec::new() });
    let groups = [0, 1]
        .map(|n| count(n, stores[n], partitions, &removed[n], only_changed, executor))
        .concat();
    let shapes = stores.map(|store| Shape { stride: store.stride, has_ages: store.tracks_age() });
    let eviction = stores.map(Records::eviction_state);
    let mut head = Head { shapes, eviction, groups, history: history.entries() };
    let (offsets, bytes) = head.offsets(head.encode()?.len());

    let mut tasks = Vec::new();
    let mut groups = &mut head.groups[..];
    let mut offsets = &offsets[..];
    for (number, store) in stores.into_iter().enumerate() {
        let mut removed = &removed[number][..];
        for run in store.runs(partitions) {
            let is_own = |g: &Group| g.store == number as u64 && g.partition < run.end as u64;
            let count = groups.partition_point(is_own);
            let Some(own) = groups.split_off_mut(..count).filter(|_| count > 0) else {
                continue;
            };
            let gone: usize = own.iter().map(|group| group.removed as usize).sum();
            let gone = removed.split_off(..gone).unwrap_or_default();
            tasks.push(Task { store, run, groups: own, start: offsets[0], removed: gone });
            offsets = &offsets[count..];
        }
    }
    executor
        .try_for_each(bytes as usize, tasks.into_iter(), |task| task.write(file, only_changed))?;

    let head = head.encode()?;
    file.write_all_at(&head, 0)?;
    file.sync_all()?;
    Ok(RowFile {
        bytes,
        head_bytes: head.len() as u32,
        head_checksum: xxh3_64(&head),
        rows: stores[0].unexpired(partitions),
        ..RowFile::default()
    })
}

/// The groups of store `number`, without their checksums.
fn count(
    number: usize,
    store: &Records,
    partitions: &Range<usize>,
    removed: &[u64],
    only_changed: bool,
    executor: &Executor,
) -> Vec<Group> {
    let empty = |partition| Group { store: number as u64, partition, ..Group::default() };
    let groups = Mutex::new((0..PARTITIONS as u64).map(empty).collect::<Vec<_>>());
    executor.for_each(store.len(), store.runs(partitions).into_iter(), |run| {
        let mut records = [0; PARTITIONS];
        store.visit(run.clone(), only_changed, |id, _| records[partition_of(id)] += 1);
        let mut groups = groups.lock();
        for partition in run {
            groups[partition].records = records[partition];
        }
    });
    let mut groups = groups.into_inner();
    for &id in removed {
        groups[partition_of(id)].removed += 1;
    }
    groups.retain(|group| group.records + group.removed > 0);
    groups
}

impl Task<'_> {
    fn write(self, file: &File, only_changed: bool) -> io::Result<()> {
        let Self { store, run, groups, start, mut removed } = self;
        let mut records = vec![Vec::new(); run.len()];
        for group in groups.iter() {
            records[group.partition as usize - run.start].reserve_exact(group.records as usize);
        }
        store.visit(run.clone(), only_changed, |id, slot| {
            records[partition_of(id) - run.start].push((id, slot))
        });
        let starts = [start.ids, start.removed, start.touched, start.values];
        let mut columns = starts.map(|at| BufWriter::with_capacity(CHUNK_VALUES, Column(file, at)));
        let stride = store.stride;
        let mut values = Vec::new();
        for group in groups {
            let mut records = std::mem::take(&mut records[group.partition as usize - run.start]);
            records.sort_unstable_by_key(|&(id, _)| id);
            let (ids, slots): (Vec<u64>, Vec<u32>) = records.into_iter().unzip();
            let aged = slots.iter().filter(|_| store.tracks_age());
            let touched: Vec<u32> = aged.map(|&slot| store.touched[slot as usize]).collect();
            let mut checksum = Xxh3Default::new();
            let mut put = |column: usize, bytes: &[u8]| {
                checksum.update(bytes);
                columns[column].write_all(bytes)
            };
            put(0, bytemuck::cast_slice(&ids))?;
            let gone = removed.split_off(..group.removed as usize).unwrap_or_default();
            put(1, bytemuck::cast_slice(gone))?;
            put(2, bytemuck::cast_slice(&touched))?;
            for slots in slots.chunks(CHUNK_VALUES.div_ceil(stride)) {
                values.resize(slots.len() * stride, 0.0);
                store.gather(slots, stride, &mut values)?;
                put(3, bytemuck::cast_slice(&values))?;
            }
            group.checksum = checksum.digest();
        }
        columns.iter_mut().try_for_each(Write::flush)?;
        // This hint starts the disk now, and not only at the sync.
        if let Some(length) = NonZero::new(columns[3].get_ref().1 - start.values) {
            let _ = fadvise(file, start.values, Some(length), Advice::DontNeed);
        }
        Ok(())
    }
}
