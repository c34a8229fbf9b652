//! The rows of a training run: where they come from, and their split into training and test.

use std::ops::Range;
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64;

use crate::batching::{Batch, BatchBuilder, Batches, Order, RowSource, Shuffle, Worker};
use crate::columns::{Columns, Field, FieldKind};
use crate::demo::{self, Demo};
use crate::error::{DataError, Problem};
use crate::files::{expand, resolve};
use crate::loading::{Loaded, Peers, load, spread};

/// A sample has fewer rows if their lists are long.
const MAX_SAMPLE_MEMBERS: usize = 1 << 19;
/// The name under which the first release's checkpoints identify their rows, and no others do.
pub const DATA_OF_VERSION_1: &str = "the data";

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a run has one")]
pub enum Source {
    /// Files, folders, patterns or pipes.
    Files {
        /// Read one after the other, as one table.
        train: Vec<PathBuf>,
        /// Without any, the last tenth of `train` is held out.
        test: Vec<PathBuf>,
        columns: Columns,
    },
    /// A generated log with a known signal.
    Demo,
}

impl Source {
    /// Checks that the files exist and that the first header has the columns that flags name.
    /// It reads no pipe, and takes the same short time for files of any size.
    pub fn check(&self) -> Result<(), DataError> {
        let Source::Files { train, test, columns } = self else { return Ok(()) };
        let train = expand(train)?;
        let test = expand(test)?;
        if !train.iter().chain(&test).any(|input| input.is_pipe) {
            resolve(&train, &test, columns)?;
        }
        Ok(())
    }

    /// Refuses input that a second start of the job could not read.
    pub fn check_repeatable(&self) -> Result<(), DataError> {
        let Source::Files { train, test, .. } = self else { return Ok(()) };
        match expand(train)?.into_iter().chain(expand(test)?).find(|input| input.is_pipe) {
            Some(pipe) => Err(Problem::PipeWithRestarts.in_file(pipe.path())),
            None => Ok(()),
        }
    }
}

/// A table whose rows have been parsed: the training rows, then the test rows.
#[derive(Debug)]
pub struct Dataset {
    origin: Origin,
    train_rows: u64,
    test_rows: u64,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a run has one")]
enum Origin {
    Files(Loaded),
    Demo(Demo),
}

impl Dataset {
    /// Parses and checks every row, together with all `peers`. The files are not needed after that.
    pub fn open(source: &Source, peers: &dyn Peers) -> Result<Dataset, DataError> {
        let Source::Files { train, test, columns } = source else {
            let test_rows = demo::ROWS / 10;
            let origin = Origin::Demo(Demo::new());
            return Ok(Dataset { origin, train_rows: demo::ROWS - test_rows, test_rows });
        };
        let loaded = load(peers, train, test, columns)?;
        let Loaded { train_rows, test_rows, .. } = loaded;
        Ok(Dataset { origin: Origin::Files(loaded), train_rows, test_rows })
    }

    pub(crate) fn loaded(&self) -> Option<&Loaded> {
        if let Origin::Files(loaded) = &self.origin { Some(loaded) } else { None }
    }

    /// How the columns are read, with the label and the fields filled in.
    pub fn columns(&self) -> &Columns {
        match &self.origin {
            Origin::Files(loaded) => &loaded.columns,
            Origin::Demo(demo) => &demo.columns,
        }
    }

    /// The fields in the order of a batch: those with a single id, then the multi fields.
    pub fn fields(&self) -> &[Field] {
        &self.columns().fields
    }

    /// The rows that `--skip-bad-rows` has left out.
    pub fn skipped_rows(&self) -> u64 {
        self.loaded().map_or(0, |loaded| loaded.skipped.rows)
    }

    /// Named values that identify the training examples. Checkpoints store them, to check a resume.
    pub fn identity(&self) -> [(&'static str, String); 5] {
        let field = |field: &Field| match field.kind() {
            FieldKind::Id | FieldKind::Text => field.name().to_lowercase(),
            kind => format!("{} ({})", field.name().to_lowercase(), kind.name()),
        };
        let Columns { label, positive, weight, .. } = self.columns();
        let label = match self.origin {
            Origin::Files(_) => {
                let name = label.as_deref().unwrap_or_default().to_lowercase();
                [&[name], &positive[..]].concat().join(" = ")
            }
            Origin::Demo(_) => "that of --demo".to_owned(),
        };
        let (rows, hash) = match self.loaded() {
            Some(Loaded { checksum_of_version_1: Some(hash), .. }) => (DATA_OF_VERSION_1, *hash),
            loaded => ("the set of rows", loaded.map_or(0, |loaded| loaded.totals.hash)),
        };
        let of_features =
            self.columns().libsvm.iter().flat_map(|libsvm| libsvm.cuts.values().flatten());
        let cuts: Vec<f64> =
            self.fields().iter().flat_map(Field::cuts).chain(of_features).copied().collect();
        [
            (rows, format!("{} training rows with checksum {hash:016x}", self.train_rows)),
            (
                "the set of quantiles",
                format!("that with checksum {:016x}", xxh3_64(bytemuck::cast_slice(&cuts))),
            ),
            ("--weight", weight.as_deref().unwrap_or("unset").to_lowercase()),
            ("the label", label),
            ("the list of columns", self.fields().iter().map(field).collect::<Vec<_>>().join(", ")),
        ]
    }

    /// The number of rows in one epoch, over all workers.
    pub fn train_rows(&self) -> u64 {
        self.train_rows
    }

    /// The number of held-out rows, over all workers.
    pub fn test_rows(&self) -> u64 {
        self.test_rows
    }

    /// For the demo, the true logits of the test rows, and their labels.
    pub fn true_test_logits(&self) -> Option<(Vec<f32>, Vec<f32>)> {
        match &self.origin {
            Origin::Files(_) => None,
            Origin::Demo(demo) => Some(demo.logits_and_labels(self.test_range())),
        }
    }

    /// One worker's part of each shuffled global batch of an epoch.
    ///
    /// # Panics
    /// If `batch` is 0 or `worker.rank` is not below `worker.world_size`.
    pub fn train_batches(
        &self,
        worker: Worker,
        batch: usize,
        order: Order,
        seed: u64,
        epoch: u64,
    ) -> Batches<'_> {
        self.batches(0..self.train_rows, Some(Shuffle { order, seed, epoch }), worker, batch)
    }

    /// One worker's part of each batch of test rows, in file order.
    ///
    /// # Panics
    /// As [`Dataset::train_batches`].
    pub fn test_batches(&self, worker: Worker, batch: usize) -> Batches<'_> {
        self.batches(self.test_range(), None, worker, batch)
    }

    pub(crate) fn in_order(&self, rows: Range<u64>) -> Batches<'_> {
        self.batches(rows, None, Worker::ALONE, 1024)
    }

    pub(crate) fn test_range(&self) -> Range<u64> {
        self.train_rows..self.train_rows + self.test_rows
    }

    /// About `rows` training rows from all over the data, the same on every worker.
    pub fn train_sample(&self, rows: usize) -> Result<Batch, DataError> {
        self.sample(0..self.train_rows, rows)
    }

    /// As [`Dataset::train_sample`], of the test rows.
    pub fn test_sample(&self, rows: usize) -> Result<Batch, DataError> {
        self.sample(self.test_range(), rows)
    }

    fn sample(&self, rows: Range<u64>, most: usize) -> Result<Batch, DataError> {
        let members = self.loaded().map_or(0, |loaded| loaded.table.members_per_row);
        let most = most.min(MAX_SAMPLE_MEMBERS / (members as usize + 1));
        let mut examples = BatchBuilder::new(self.columns());
        self.source().read(&spread(rows, most), &mut examples)?;
        Ok(examples.into_batch())
    }

    fn batches(
        &self,
        rows: Range<u64>,
        shuffle: Option<Shuffle>,
        worker: Worker,
        batch: usize,
    ) -> Batches<'_> {
        Batches::new(self.source(), BatchBuilder::new(self.columns()), rows, shuffle, worker, batch)
    }

    fn source(&self) -> Box<dyn RowSource + '_> {
        match &self.origin {
            Origin::Files(loaded) => Box::new(loaded.table.source(&loaded.columns)),
            Origin::Demo(demo) => Box::new(demo),
        }
    }
}
