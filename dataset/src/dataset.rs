//! The rows of a training run, and their split. `passes` reads the parts.

use std::ops::Range;
use std::path::Path;

use crate::batching::{Batch, BatchBuilder, RowSource, Sample};
use crate::columns::{Columns, Field};
use crate::demo::{self, Demo};
use crate::error::DataError;
use crate::loading::{Loaded, Peers, Totals, load, spread};
use crate::source::Source;

/// A sample has fewer rows if their lists are long.
const MAX_SAMPLE_MEMBERS: usize = 1 << 19;
/// The name under which the first release's checkpoints identify their rows, and no others do.
pub const DATA_OF_VERSION_1: &str = "the data";

/// A table whose rows have been parsed: the training rows, the test rows, and those of `--valid`.
#[derive(Debug)]
pub struct Dataset {
    origin: Origin,
    train_rows: u64,
    test_rows: u64,
    /// The training rows that epochs leave out.
    pub(crate) set_aside: Sample,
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
        let (train_rows, test_rows, origin) = match source {
            Source::Demo => (demo::TRAIN_ROWS, demo::TEST_ROWS, Origin::Demo(Demo::new())),
            Source::Files(files) => {
                let loaded = load(peers, files)?;
                (loaded.train_rows, loaded.test_rows, Origin::Files(loaded))
            }
        };
        let set_aside = Sample { rows: train_rows, count: 0, seed: 0 };
        Ok(Dataset { origin, train_rows, test_rows, set_aside })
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
    pub fn identity(&self) -> [(&'static str, String); 6] {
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
        let [columns, quantiles] = self.columns().identity();
        let valid = self.loaded().map(|loaded| &loaded.valid).filter(|valid| valid.rows > 0);
        let describe_valid =
            |it: &Totals| format!("{} rows with checksum {:016x}", it.rows, it.hash);
        // What follows from another comes after it, so that a change is named by its cause.
        [
            ("--weight", weight.as_deref().unwrap_or("unset").to_lowercase()),
            ("the label", label),
            columns,
            (rows, format!("{} training rows with checksum {hash:016x}", self.train_rows)),
            quantiles,
            ("--valid", valid.map_or("unset".to_owned(), describe_valid)),
        ]
    }

    /// Over all workers, with those that are set aside.
    pub fn train_rows(&self) -> u64 {
        self.train_rows
    }

    /// The number of held-out rows, over all workers.
    pub fn test_rows(&self) -> u64 {
        self.test_rows
    }

    /// Whether the test rows are the last of the training files, and not files of their own.
    pub fn holds_out(&self) -> bool {
        self.loaded().is_none_or(|loaded| !loaded.has_test_files)
    }

    /// The rows of `--valid`.
    pub fn given_valid_rows(&self) -> u64 {
        self.loaded().map_or(0, |loaded| loaded.valid.rows)
    }

    /// Leaves a random sample of the training rows out of the epochs. There must be more than `count`.
    pub fn set_aside(&mut self, count: u64, seed: u64) {
        assert!(count < self.train_rows, "an epoch needs a row");
        self.set_aside = Sample { count, seed, ..self.set_aside };
    }

    /// The weight of the negative training rows, and of the positive.
    pub fn train_weight(&self) -> [f64; 2] {
        match &self.origin {
            Origin::Files(Loaded { totals, held_out_weight, .. }) => {
                [0, 1].map(|class| (totals.weight[class] - held_out_weight[class]).max(0.0))
            }
            Origin::Demo(demo) => demo.weight(0..self.train_rows),
        }
    }

    /// The same for the test rows, if they are held out.
    pub(crate) fn held_out_weight(&self) -> [f64; 2] {
        match &self.origin {
            Origin::Files(loaded) => loaded.held_out_weight,
            Origin::Demo(demo) => demo.weight(self.test_range()),
        }
    }

    /// Where this worker keeps the parsed rows.
    pub fn scratch_folder(&self) -> Option<&Path> {
        Some(self.loaded()?.table.files.first()?.records.folder())
    }

    /// For the demo, the true logits of the test rows, and their labels.
    pub fn true_test_logits(&self) -> Option<(Vec<f32>, Vec<f32>)> {
        match &self.origin {
            Origin::Files(_) => None,
            Origin::Demo(demo) => Some(demo.logits_and_labels(self.test_range())),
        }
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

    pub(crate) fn source(&self) -> Box<dyn RowSource + '_> {
        match &self.origin {
            Origin::Files(loaded) => Box::new(loaded.table.source(&loaded.columns)),
            Origin::Demo(demo) => Box::new(demo),
        }
    }
}
