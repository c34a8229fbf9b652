//! A checkpoint's table without its optimizer state: streamed from the files, or held in memory.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use rowferry_kernels::Executor;
use rowferry_pserver::is_damage;
use rowferry_table::{
    self as table, Increment, MemoryCap, PARTITIONS, Resources, Rule, SortedRows, Source, Spec,
    WhenFull,
};

use super::files::damaged;
use super::manifest::{Manifest, TableEntry};
use super::reading::Checkpoint;
use crate::{Error, ErrorKind, Page, Result};

/// A table in the files of a [`Checkpoint`].
#[derive(Debug)]
pub struct SavedTable<'a> {
    checkpoint: &'a Checkpoint,
    spec: Spec,
    rows: u64,
    cap: Option<SpillCap>,
}

/// A limit on the memory of all [`FrozenTable`]s that are loaded under it. Their other rows lie in
/// a scratch file, which forked processes must not use.
#[derive(Clone)]
pub struct SpillCap {
    bytes: u64,
    resources: Resources,
}

impl SpillCap {
    /// It makes `spill_dir` if that is missing.
    pub fn new(bytes: u64, spill_dir: &Path) -> Result<Self> {
        table::check_spill_dir(spill_dir).map_err(Error::invalid)?;
        let cap = MemoryCap { bytes, when_full: WhenFull::Spill };
        let executor = Arc::new(Executor::serial());
        Ok(Self {
            bytes,
            resources: Resources::of_server(Some(cap), Some(spill_dir.to_owned()), executor),
        })
    }
}

impl fmt::Debug for SpillCap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SpillCap({} bytes)", self.bytes)
    }
}

/// The weights of a [`SavedTable`] in memory. Any number of threads and forked processes may read them.
pub struct FrozenTable {
    table: table::Table,
    /// The id of the checkpoint that it has.
    checkpoint: u64,
}

/// What takes a [`FrozenTable`] from one checkpoint to a later one.
pub struct Increments {
    layers: Vec<Increment>,
    from: u64,
    to: u64,
}

pub(super) fn all_cores() -> Result<Executor> {
    let threads = std::thread::available_parallelism().map_or(1, NonZero::get);
    Executor::new(threads).map_err(Error::cannot("start a thread"))
}

/// For an error that names its file.
pub(super) fn unreadable(why: io::Error) -> Error {
    match why.kind() {
        _ if is_damage(&why) => Error::damage(why.to_string()),
        io::ErrorKind::OutOfMemory => Error::new(ErrorKind::Full, why.to_string()),
        _ => Error::new(ErrorKind::Checkpoint, why.to_string()),
    }
}

pub(super) fn open_layer(folder: &Path, entry: &TableEntry) -> Result<Vec<Source>> {
    let spec = entry.declared.to_spec().map_err(|why| damaged(folder, why))?;
    let files: Vec<_> = entry.files.iter().cloned().map(Into::into).collect();
    Source::open_all(folder, &files, &spec, &(0..PARTITIONS)).map_err(unreadable)
}

impl<'a> SavedTable<'a> {
    pub(super) fn of(checkpoint: &'a Checkpoint, name: &str) -> Result<Self> {
        let path = checkpoint.path();
        let Some(entry) = checkpoint.manifest().table(name) else {
            let (path, names) = (path.display(), checkpoint.tables());
            return Err(Error::invalid(format!("{path} has no table {name:?}; it has {names:?}")));
        };
        let spec = entry.declared.to_spec().map_err(|why| damaged(&path, why))?;
        Ok(Self {
            checkpoint,
            spec,
            rows: entry.files.iter().map(|file| file.rows).sum(),
            cap: None,
        })
    }

    /// Has `load` and `increments_since` stay within `cap`, if there is one.
    pub fn within(self, cap: Option<SpillCap>) -> Self {
        Self { cap, ..self }
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.spec.width
    }

    /// The bound on its ids, if it has one.
    pub fn height(&self) -> Option<u64> {
        self.spec.height
    }

    /// The number of rows that are stored.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    #[doc(hidden)]
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// The files of one checkpoint in the chain, and the table's steps in it.
    fn layer(&self, manifest: &Manifest) -> Result<(Vec<Source>, u64)> {
        let folder = self.checkpoint.folder.path_of(manifest.number);
        let name = &self.spec.name;
        let lacking = || damaged(&folder, format_args!("it lacks table {name:?}"));
        let entry = manifest.table(name).ok_or_else(lacking)?;
        let sources = open_layer(&folder, entry)?.into_iter().map(Source::without_counts);
        Ok((sources.collect(), entry.files.iter().map(|file| file.steps).max().unwrap_or(0)))
    }

    fn layers(&self) -> Result<(Vec<Vec<Source>>, u64)> {
        let layers = self.checkpoint.chain.iter().map(|manifest| self.layer(manifest));
        let (layers, steps): (Vec<_>, Vec<_>) = layers.collect::<Result<_>>()?;
        Ok((layers, steps[steps.len() - 1]))
    }

    pub(super) fn verify(&self) -> Result<()> {
        let executor = all_cores()?;
        let (layers, _) = self.layers()?;
        layers.iter().flatten().try_for_each(|source| source.verify(&executor)).map_err(unreadable)
    }

    /// The stored rows in the order of their ids, in memory that does not grow with the table. With
    /// `untrained_too`, a table with a height gives all of its rows. The checkpoint must be one from
    /// [`Checkpoint::newest`], since this compares no checksums.
    pub fn scan(&self, untrained_too: bool) -> Result<impl Iterator<Item = Result<Page>> + use<>> {
        let (layers, steps) = self.layers()?;
        let pages = SortedRows::new(self.spec.clone(), layers, steps, untrained_too);
        let pages = pages.map_err(unreadable)?;
        Ok(pages.map(|page| page.map(|(ids, values)| Page { ids, values }).map_err(unreadable)))
    }

    /// Reads and checks all weights.
    pub fn load(&self) -> Result<FrozenTable> {
        let (layers, steps) = self.layers()?;
        let spec = Spec { rule: Rule::None, max_bytes: None, ..self.spec.clone() };
        let in_memory = || Resources::new(Arc::new(Executor::serial()));
        let resources = self.cap.as_ref().map_or_else(in_memory, |cap| cap.resources.clone());
        let mut table = table::Table::new(spec, 0..PARTITIONS, resources);
        table.load_weights(&layers, steps, &all_cores()?).map_err(unreadable)?;
        table.show_to_forks();
        Ok(FrozenTable { table, checkpoint: self.checkpoint.id() })
    }

    /// Reads and checks only what has changed since the checkpoint with this [id](Checkpoint::id). It
    /// returns `None` if this one does not build on that, if rows also move with no gradient, or if
    /// the changes are too large to hold beside a cap.
    pub fn increments_since(&self, checkpoint: u64) -> Result<Option<Increments>> {
        let chain = &self.checkpoint.chain;
        let place = chain.iter().position(|manifest| manifest.id == checkpoint);
        let Some(place) = place.filter(|_| !self.spec.rule.moves_idle_rows()) else {
            return Ok(None);
        };
        let entries = chain[place + 1..].iter().filter_map(|it| it.table(&self.spec.name));
        let bytes: u64 = entries.flat_map(|entry| &entry.files).map(|file| file.bytes).sum();
        if self.cap.as_ref().is_some_and(|cap| bytes > cap.bytes / 8) {
            return Ok(None);
        }
        let read = |manifest| {
            let (sources, steps) = self.layer(manifest)?;
            Increment::read(&sources, self.width(), steps, &Executor::serial()).map_err(unreadable)
        };
        let layers = chain[place + 1..].iter().map(read).collect::<Result<_>>()?;
        Ok(Some(Increments { layers, from: checkpoint, to: self.checkpoint.id() }))
    }
}

impl FrozenTable {
    /// The row of each id as one array, and whether it is stored. If not, it is the initial value.
    pub fn lookup(&self, ids: &[u64]) -> Result<(Vec<f32>, Vec<bool>)> {
        let height = self.table.spec().height;
        if let Some((id, height)) =
            height.and_then(|it| Some((ids.iter().find(|&&id| id >= it)?, it)))
        {
            return Err(Error::invalid(format!("id {id} is beyond the table's height, {height}")));
        }
        self.table.read_and_find(ids).map_err(unreadable)
    }

    #[doc(hidden)]
    pub fn disk_usage(&self) -> Option<table::DiskUsage> {
        self.table.disk_usage()
    }

    /// Moves on to the later checkpoint. If memory runs out, the table is left with a part of that.
    pub fn apply(&mut self, increments: &Increments) -> Result<()> {
        if increments.from != self.checkpoint {
            return Err(Error::invalid("these increments build on another checkpoint"));
        }
        self.checkpoint = increments.to;
        let mut layers = increments.layers.iter();
        let applied = layers.try_for_each(|layer| self.table.apply_increment(layer));
        self.table.show_to_forks();
        applied.map_err(unreadable)
    }
}

impl fmt::Debug for FrozenTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FrozenTable({:?})", self.table.spec().name)
    }
}

impl fmt::Debug for Increments {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Increments({} checkpoints)", self.layers.len())
    }
}
