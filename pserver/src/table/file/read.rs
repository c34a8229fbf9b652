//! Checks files of rows, and fills a table from them.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use parking_lot::Mutex;
use rowferry_kernels::Executor;
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::CHUNK_VALUES;
use super::layout::{Group, Head, Offsets, invalid};
use crate::placement::{PARTITIONS, partition_of, partitions_of};
use crate::proto::{Layer, RowFile};
use crate::table::{Spec, Table};

/// Far above the head of a file with all groups.
const LONGEST_HEAD: u32 = 1 << 20;

/// The part of a file that a shard needs. Its head has been checked.
pub(crate) struct Source {
    path: PathBuf,
    pub entry: RowFile,
    head: Head,
    /// The groups in the partitions wanted.
    groups: Vec<(Group, Offsets)>,
    /// Whether the file is for exactly those partitions.
    is_own: bool,
    height: Option<u64>,
}

fn read<T: Pod>(file: &File, at: u64, count: u64) -> io::Result<Vec<T>> {
    let mut values = vec![T::zeroed(); count as usize];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut values), at).map(|()| values)
}

fn named(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

/// The head of a file, if that and its length are as `entry` says. It has the rest's checksums.
fn read_head(path: &Path, entry: &RowFile) -> io::Result<Vec<u8>> {
    // Opening a pipe could block for ever, and a pipe has no length.
    let found = path.metadata()?.len();
    if found != entry.bytes || found == 0 {
        return Err(invalid(format!("it has {found} bytes, but had {}", entry.bytes)));
    }
    let bytes = read(&File::open(path)?, 0, entry.head_bytes.min(LONGEST_HEAD).into())?;
    if xxh3_64(&bytes) != entry.head_checksum {
        return Err(invalid("its header was altered"));
    }
    Ok(bytes)
}

/// Whether the layer's folder still has those very files.
pub(crate) fn is_in_place(layer: &Layer) -> bool {
    layer
        .files
        .iter()
        .all(|file| read_head(&Path::new(&layer.folder).join(&file.name), file).is_ok())
}

impl Source {
    /// Reads the head of the file at `path`, unless it has none of the `wanted` partitions.
    pub(crate) fn open(
        path: PathBuf,
        entry: &RowFile,
        spec: &Spec,
        wanted: &Range<usize>,
    ) -> io::Result<Option<Self>> {
        let decode = || {
            let at = entry
                .position
                .filter(|at| at.shard < at.shards && at.shards as usize <= PARTITIONS);
            let at = at.ok_or_else(|| invalid("it is listed for no shard"))?;
            let held = partitions_of(at.shard as usize, at.shards as usize);
            if held.end <= wanted.start || wanted.end <= held.start {
                return Ok(None);
            }
            let bytes = read_head(&path, entry)?;
            Ok(Some((Head::decode(&bytes, entry.bytes, &held, [spec.stride, 1])?, held == *wanted)))
        };
        let Some((head, is_own)) = decode().map_err(named(&path))? else { return Ok(None) };
        let groups = head.groups.iter().copied().zip(head.offsets(entry.head_bytes as usize).0);
        let groups = groups.filter(|(group, _)| wanted.contains(&(group.partition as usize)));
        Ok(Some(Self {
            groups: groups.collect(),
            path,
            entry: entry.clone(),
            head,
            is_own,
            height: spec.declared.height,
        }))
    }

    fn read_ids(&self, file: &File, group: &Group, at: u64, count: u64) -> io::Result<Vec<u64>> {
        let ids: Vec<u64> = read(file, at, count)?;
        let belongs = |&id: &u64| {
            partition_of(id) as u64 == group.partition
                && self.height.is_none_or(|height| id < height)
        };
        if ids.is_sorted_by(|a, b| a < b) && ids.iter().all(belongs) {
            return Ok(ids);
        }
        Err(invalid("its ids were altered"))
    }

    /// Calls `take(store, ids, values, touched)` on all records, and checks each group at its end.
    fn stream(
        &self,
        executor: &Executor,
        take: impl Fn(usize, &[u64], &[f32], &[u32]) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let file = &File::open(&self.path).map_err(named(&self.path))?;
        let stream_group = |(group, at): &(Group, Offsets)| {
            let shape = self.head.shapes[group.store as usize];
            let ids = self.read_ids(file, group, at.ids, group.records)?;
            let removed = self.read_ids(file, group, at.removed, group.removed)?;
            let touched: Vec<u32> =
                read(file, at.touched, group.records * u64::from(shape.has_ages))?;
            let mut checksum = Xxh3Default::new();
            checksum.update(bytemuck::cast_slice(&ids));
            checksum.update(bytemuck::cast_slice(&removed));
            checksum.update(bytemuck::cast_slice(&touched));
            let (rows, mut values) = (CHUNK_VALUES.div_ceil(shape.stride), Vec::new());
            for (first, ids) in (0..).step_by(rows).zip(ids.chunks(rows)) {
                values.resize(ids.len() * shape.stride, 0.0);
                let bytes = bytemuck::cast_slice_mut(&mut values);
                file.read_exact_at(bytes, at.values + (4 * first * shape.stride) as u64)?;
                checksum.update(bytes);
                take(group.store as usize, ids, &values, touched.get(first..).unwrap_or_default())?;
            }
            if checksum.digest() == group.checksum {
                Ok(())
            } else {
                Err(invalid("its rows were altered"))
            }
        };
        let records = self.groups.iter().map(|(group, _)| group.records as usize).sum::<usize>();
        let values = records * self.head.shapes[0].stride;
        executor.try_for_each(values, self.groups.iter(), stream_group).map_err(named(&self.path))
    }

    /// Reads the records and compares their checksums.
    pub(crate) fn verify(&self, executor: &Executor) -> io::Result<()> {
        self.stream(executor, |_, _, _, _| Ok(()))
    }
}

impl Table {
    /// Fills an empty table from a full checkpoint and then from each increment on it.
    pub(crate) fn load(
        &mut self,
        layers: &[Vec<Source>],
        steps: u64,
        executor: &Executor,
    ) -> io::Result<()> {
        let outcome = self.fill(layers, steps, executor);
        self.budget.charge(self.rows.bytes());
        self.budget.charge_counts(self.counts.bytes());
        outcome
    }

    fn fill(&mut self, layers: &[Vec<Source>], steps: u64, executor: &Executor) -> io::Result<()> {
        let mut records = [[0; PARTITIONS]; 2];
        for (group, _) in layers.iter().take(1).flatten().flat_map(|source| &source.groups) {
            records[group.store as usize][group.partition as usize] = group.records as usize;
        }
        self.steps = steps;
        self.rows.prepare(&records[0], steps)?;
        self.counts.prepare(&records[1], steps)?;
        let stores = [&mut self.rows, &mut self.counts].map(Mutex::new);
        for sources in layers {
            // Removing first keeps the table from ever holding more than it did.
            for source in sources {
                let file = File::open(&source.path).map_err(named(&source.path))?;
                for (group, at) in &source.groups {
                    let removed = source.read_ids(&file, group, at.removed, group.removed);
                    stores[group.store as usize]
                        .lock()
                        .forget(&removed.map_err(named(&source.path))?, executor);
                }
            }
            for source in sources {
                source.stream(executor, |store, ids, values, touched| {
                    stores[store].lock().restore(ids, values, touched)
                })?;
            }
        }
        for source in layers.last().into_iter().flatten().filter(|source| source.is_own) {
            let mut states = stores.iter().zip(source.head.eviction);
            states.try_for_each(|(store, state)| store.lock().restore_eviction(state))?;
        }
        Ok(())
    }
}
