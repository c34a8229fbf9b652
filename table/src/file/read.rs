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

use super::layout::{CHUNK_VALUES, Group, Head, Layer, Offsets, RowFile, invalid};
use crate::history::{History, IdleStep, MOST_STEPS};
use crate::placement::{PARTITIONS, partition_of, partitions_of};
use crate::records::Records;
use crate::spec::Spec;

/// Far above the head of a file with all groups and the longest history.
const LONGEST_HEAD: u32 = (1 << 20) + (MOST_STEPS * size_of::<IdleStep>()) as u32;

/// Makes a table's records from saved ones that are not like them.
pub(crate) type Convert<'a> = Option<&'a (dyn Fn(&[f32]) -> Vec<f32> + Sync)>;

/// The part of a file that a shard needs. Its head has been checked.
pub struct Source {
    pub(super) path: PathBuf,
    /// What the manifest says of it.
    pub entry: RowFile,
    pub(super) head: Head,
    /// The groups in the partitions wanted.
    pub(super) groups: Vec<(Group, Offsets)>,
    /// Whether the file is for exactly those partitions.
    is_own: bool,
    height: Option<u64>,
}

pub(super) fn read<T: Pod>(file: &File, at: u64, count: u64) -> io::Result<Vec<T>> {
    let mut values = vec![T::zeroed(); count as usize];
    file.read_exact_at(bytemuck::cast_slice_mut(&mut values), at).map(|()| values)
}

pub(super) fn named(path: &Path) -> impl Fn(io::Error) -> io::Error {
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

impl Layer {
    /// Whether its folder still has those very files.
    pub(crate) fn is_in_place(&self) -> bool {
        let folder = Path::new(&self.folder);
        self.files.iter().all(|file| read_head(&folder.join(&file.name), file).is_ok())
    }
}

impl Source {
    /// Reads the heads of those `files` in `folder` that have some of the `wanted` partitions.
    pub fn open_all(
        folder: &Path,
        files: &[RowFile],
        spec: &Spec,
        wanted: &Range<usize>,
    ) -> io::Result<Vec<Self>> {
        let mut sources = Vec::new();
        for entry in files.iter().cloned() {
            if Path::new(&entry.name).file_name() != Some(entry.name.as_ref()) {
                let why = format!("{:?} is not the name of a file", entry.name);
                return Err(io::Error::other(why));
            }
            let path = folder.join(&entry.name);
            if entry.shard >= entry.shards || entry.shards as usize > PARTITIONS {
                return Err(named(&path)(invalid("it is listed for no shard")));
            }
            let held = partitions_of(entry.shard as usize, entry.shards as usize);
            if held.end <= wanted.start || wanted.end <= held.start {
                continue;
            }
            let bytes = read_head(&path, &entry).map_err(named(&path))?;
            let strides = [spec.stride(), 1];
            let head = Head::decode(&bytes, entry.bytes, &held, strides).map_err(named(&path))?;
            let (offsets, _) = head.offsets(entry.head_bytes as usize);
            let mut groups: Vec<_> = head.groups.iter().copied().zip(offsets).collect();
            groups.retain(|(group, _)| wanted.contains(&(group.partition as usize)));
            let is_own = held == *wanted;
            sources.push(Self { path, entry, head, groups, is_own, height: spec.height });
        }
        Ok(sources)
    }

    /// Leaves out the counts of ids that have no row, which only training needs.
    pub fn without_counts(mut self) -> Self {
        self.groups.retain(|(group, _)| group.store == 0);
        self
    }

    /// The ids that an increment removes from a store.
    pub(crate) fn removed(&self, store: usize) -> io::Result<Vec<u64>> {
        let file = File::open(&self.path).map_err(named(&self.path))?;
        let mut removed = Vec::new();
        for (group, at) in self.groups.iter().filter(|(group, _)| group.store == store as u64) {
            let ids = self.read_ids(&file, group, at.removed, group.removed);
            removed.extend(ids.map_err(named(&self.path))?);
        }
        Ok(removed)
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
    pub(crate) fn stream(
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
            let rows = CHUNK_VALUES.div_ceil(shape.stride);
            let mut values = Vec::new();
            for (first, ids) in (0..).step_by(rows).zip(ids.chunks(rows)) {
                values.resize(ids.len() * shape.stride, 0.0);
                let bytes = bytemuck::cast_slice_mut(&mut values);
                file.read_exact_at(bytes, at.values + (4 * first * shape.stride) as u64)?;
                checksum.update(bytes);
                take(group.store as usize, ids, &values, touched.get(first..).unwrap_or_default())?;
            }
            let is_intact = checksum.digest() == group.checksum;
            if is_intact { Ok(()) } else { Err(invalid("its rows were altered")) }
        };
        let records = self.groups.iter().map(|(group, _)| group.records as usize).sum::<usize>();
        let values = records * self.head.shapes[0].stride;
        executor.try_for_each(values, self.groups.iter(), stream_group).map_err(named(&self.path))
    }

    /// That of the table, which is the same in all of its shards' files.
    pub(crate) fn history(&self) -> History {
        History::of(&self.head.history)
    }

    pub(crate) fn stride(&self) -> usize {
        self.head.shapes[0].stride
    }

    /// Reads the records and compares their checksums.
    pub fn verify(&self, executor: &Executor) -> io::Result<()> {
        self.stream(executor, |_, _, _, _| Ok(()))
    }
}

/// Fills empty rows and counts from a full checkpoint, and then from each increment on it.
pub(crate) fn load(
    mut stores: [&mut Records; 2],
    layers: &[Vec<Source>],
    convert: Convert<'_>,
    executor: &Executor,
) -> io::Result<()> {
    let [full, ..] = layers else { return Ok(()) };
    let mut records = [[0; PARTITIONS]; 2];
    for (group, _) in full.iter().flat_map(|source| &source.groups) {
        records[group.store as usize][group.partition as usize] = group.records as usize;
    }
    for (store, records) in stores.iter_mut().zip(&records) {
        store.prepare_for(records)?;
    }
    for sources in layers {
        apply(&mut stores, sources, convert, executor)?;
    }
    for source in layers[layers.len() - 1].iter().filter(|source| source.is_own) {
        for (store, state) in stores.iter_mut().zip(source.head.eviction) {
            store.restore_eviction(state)?;
        }
    }
    Ok(())
}

/// Removes the ids that `sources` list as removed, and then writes their records.
pub(crate) fn apply(
    stores: &mut [&mut Records; 2],
    sources: &[Source],
    convert: Convert<'_>,
    executor: &Executor,
) -> io::Result<()> {
    // Removing first keeps the table from ever holding more than it did.
    for source in sources {
        for (number, store) in stores.iter_mut().enumerate() {
            store.forget(&source.removed(number)?, executor);
        }
    }
    let stores = stores.each_mut().map(Mutex::new);
    for source in sources {
        source.stream(executor, |store, ids, values, touched| {
            let converted = convert.filter(|_| store == 0).map(|convert| convert(values));
            stores[store].lock().restore(ids, converted.as_deref().unwrap_or(values), touched)
        })?;
    }
    Ok(())
}
