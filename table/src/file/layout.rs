//! Where everything lies in a file of rows.

use std::io;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use safetensors::tensor::{Dtype, Metadata, TensorInfo};

use crate::history::IdleStep;
use crate::placement::PARTITIONS;

/// Values move between a file and a table about this many at a time.
pub(super) const CHUNK_VALUES: usize = 1 << 16;
const STORES: [&str; 2] = ["rows", "counts"];
const LENGTH_BYTES: usize = size_of::<u64>();

/// What a manifest says of one file. `RowFile` in `proto/rowferry.proto` explains the fields.
#[derive(Clone, Debug, Default)]
pub struct RowFile {
    pub table: String,
    pub name: String,
    pub shard: u32,
    pub shards: u32,
    pub bytes: u64,
    pub head_bytes: u32,
    pub head_checksum: u64,
    pub rows: u64,
    pub steps: u64,
}

/// Files of one table in one checkpoint.
#[derive(Clone, Debug)]
pub struct Layer {
    pub folder: String,
    pub files: Vec<RowFile>,
}

/// The records that one store has in one partition.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Group {
    pub store: u64,
    pub partition: u64,
    pub records: u64,
    pub removed: u64,
    pub checksum: u64,
}

/// What a store's records look like.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub stride: usize,
    pub has_ages: bool,
}

/// Where in the file a group's columns start.
#[derive(Clone, Copy)]
pub(super) struct Offsets {
    pub ids: u64,
    pub removed: u64,
    pub touched: u64,
    pub values: u64,
}

/// The start of a file, up to the records.
pub(super) struct Head {
    pub shapes: [Shape; 2],
    pub eviction: [[u64; 3]; 2],
    pub groups: Vec<Group>,
    pub history: Vec<IdleStep>,
}

pub(super) fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

impl Head {
    /// The tensors, in the file's order. Wide types come first, so that all are aligned.
    fn tensors(&self) -> Vec<(String, TensorInfo)> {
        let mut wide = vec![
            ("eviction".to_owned(), Dtype::U64, vec![2, 3]),
            ("groups".to_owned(), Dtype::U64, vec![self.groups.len(), 5]),
        ];
        if !self.history.is_empty() {
            let shape = vec![self.history.len(), size_of::<IdleStep>() / size_of::<f64>()];
            wide.push(("history".to_owned(), Dtype::F64, shape));
        }
        let mut narrow = Vec::new();
        for (store, (name, shape)) in STORES.iter().zip(self.shapes).enumerate() {
            let own = || self.groups.iter().filter(|group| group.store == store as u64);
            let records = own().map(|group| group.records as usize).sum();
            let removed = own().map(|group| group.removed as usize).sum();
            let ages = if shape.has_ages { records } else { 0 };
            wide.push((format!("{name}.ids"), Dtype::U64, vec![records]));
            wide.push((format!("{name}.removed"), Dtype::U64, vec![removed]));
            narrow.push((format!("{name}.touched"), Dtype::U32, vec![ages]));
            narrow.push((format!("{name}.values"), Dtype::F32, vec![records, shape.stride]));
        }
        let mut end = 0;
        let place = |(name, dtype, shape): (String, Dtype, Vec<usize>)| {
            let start = end;
            end += shape.iter().product::<usize>() * (dtype.bitsize() / 8);
            (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
        };
        wide.into_iter().chain(narrow).map(place).collect()
    }

    /// How many of the tensors belong to the head.
    fn own_tensors(&self) -> usize {
        2 + usize::from(!self.history.is_empty())
    }

    /// The head's bytes. Their number does not depend on the checksums.
    pub(super) fn encode(&self) -> io::Result<Vec<u8>> {
        let mut header =
            serde_json::to_vec(&Metadata::new(None, self.tensors()).map_err(invalid)?)?;
        header.resize(header.len().next_multiple_of(LENGTH_BYTES), b' ');
        let length = (header.len() as u64).to_le_bytes();
        let eviction = bytemuck::bytes_of(&self.eviction);
        let groups = bytemuck::cast_slice(&self.groups);
        Ok([&length, &*header, eviction, groups, bytemuck::cast_slice(&self.history)].concat())
    }

    /// Reads the head of a file of `file_bytes`, for `partitions` of a table with these strides.
    pub(super) fn decode(
        bytes: &[u8],
        file_bytes: u64,
        partitions: &Range<usize>,
        strides: [usize; 2],
    ) -> io::Result<Self> {
        let malformed = || invalid("its header does not describe this table's rows");
        let (length, rest) = bytes.split_first_chunk().ok_or_else(malformed)?;
        let split = rest.split_at_checked(u64::from_le_bytes(*length) as usize);
        let (header, rest) = split.ok_or_else(malformed)?;
        let found: Metadata = serde_json::from_slice(header)?;
        let (eviction, groups) =
            rest.split_at_checked(size_of::<[[u64; 3]; 2]>()).ok_or_else(malformed)?;
        let history_bytes =
            found.info("history").map_or(0, |it| it.data_offsets.1 - it.data_offsets.0);
        let history_start = groups.len().checked_sub(history_bytes).ok_or_else(malformed)?;
        let (groups, history) = groups.split_at(history_start);
        let history = history.chunks_exact(size_of::<IdleStep>()).map(bytemuck::pod_read_unaligned);
        let shape = |store: usize| {
            let ages = found.info(&format!("{}.touched", STORES[store]));
            Shape { stride: strides[store], has_ages: ages.is_some_and(|ages| ages.shape != [0]) }
        };
        let groups: Vec<Group> =
            groups.chunks_exact(size_of::<Group>()).map(bytemuck::pod_read_unaligned).collect();
        let is_sane = |group: &Group| {
            group.store < 2
                && partitions.contains(&(group.partition as usize))
                && group.records.max(group.removed) <= u32::MAX.into()
        };
        let order = |group: &Group| group.store * PARTITIONS as u64 + group.partition;
        if !(groups.iter().all(is_sane) && groups.is_sorted_by(|a, b| order(a) < order(b))) {
            return Err(malformed());
        }
        let eviction = bytemuck::pod_read_unaligned(eviction);
        let head = Self { shapes: [0, 1].map(shape), eviction, groups, history: history.collect() };
        let agrees = head.tensors().iter().all(|(name, due)| {
            found.info(name).is_some_and(|info| {
                (info.dtype, &info.shape, info.data_offsets)
                    == (due.dtype, &due.shape, due.data_offsets)
            })
        });
        let is_whole = (LENGTH_BYTES + header.len() + found.data_len()) as u64 == file_bytes;
        let has_all_groups = rest.len() == head.tensors()[head.own_tensors() - 1].1.data_offsets.1;
        if agrees && is_whole && has_all_groups { Ok(head) } else { Err(malformed()) }
    }

    /// Where each group lies if the head takes `head_bytes`, and where the file ends.
    pub(super) fn offsets(&self, head_bytes: usize) -> (Vec<Offsets>, u64) {
        let tensors = self.tensors();
        let columns = &tensors[self.own_tensors()..];
        let data = head_bytes - columns[0].1.data_offsets.0;
        let start = |column: usize| (data + columns[column].1.data_offsets.0) as u64;
        let mut next = [0, 2].map(|store| Offsets {
            ids: start(store),
            removed: start(1 + store),
            touched: start(4 + store),
            values: start(5 + store),
        });
        let offsets = self.groups.iter().map(|group| {
            let next = &mut next[group.store as usize];
            let shape = self.shapes[group.store as usize];
            let own = *next;
            next.ids += 8 * group.records;
            next.removed += 8 * group.removed;
            next.touched += 4 * group.records * u64::from(shape.has_ages);
            next.values += 4 * group.records * shape.stride as u64;
            own
        });
        (offsets.collect(), next[1].values)
    }
}
