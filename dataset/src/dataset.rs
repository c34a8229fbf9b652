//! The rows of a training run: where they come from, and their split into training and test.

use std::ops::Range;
use std::path::PathBuf;

use crate::batching::{BatchBuilder, Batches, Order, RowSource, Worker};
use crate::columns::{Columns, Field, FieldKind, Purpose};
use crate::demo::{self, Demo};
use crate::error::DataError;
use crate::files::{FileSet, RowIndex};

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a run has one")]
pub enum Source {
    /// Files, or folders of them.
    Files {
        /// Read one after the other, as one table.
        train: Vec<PathBuf>,
        /// Without it, the last tenth of `train` is held out.
        test: Option<PathBuf>,
        columns: Columns,
    },
    /// A generated log with a known signal.
    Demo,
}

/// Checks that the files exist and that their headers and first rows agree with the flags.
/// It takes the same short time for files of any size.
pub fn check(source: &Source) -> Result<(), DataError> {
    match source {
        Source::Files { train, test, columns } => {
            FileSet::open(train, Purpose::Train, test.as_ref(), columns).map(drop)
        }
        Source::Demo => Ok(()),
    }
}

/// A table whose rows have been counted: the training rows, then the test rows.
#[derive(Debug)]
pub struct Dataset {
    origin: Origin,
    train_rows: u64,
    test_rows: u64,
}

#[derive(Debug)]
enum Origin {
    Files(RowIndex),
    Demo(Demo),
}

impl Dataset {
    /// Reads the layout and makes the one counting pass, which also checks each row's width and
    /// label.
    pub fn open(source: &Source) -> Result<Dataset, DataError> {
        let hold_out = |rows: u64| (rows - rows / 10, rows / 10);
        let Source::Files { train, test, columns } = source else {
            let (train_rows, test_rows) = hold_out(demo::ROWS);
            return Ok(Dataset { origin: Origin::Demo(Demo::new()), train_rows, test_rows });
        };
        let index = RowIndex::build(FileSet::open(train, Purpose::Train, test.as_ref(), columns)?)?;
        let (train_rows, test_rows) = match test {
            Some(_) => (index.totals.rows, index.test_rows),
            None => hold_out(index.totals.rows),
        };
        if !columns.positive.is_empty()
            && index.totals.first_row[1].is_none_or(|row| row >= train_rows)
        {
            return Err(index.table.positive_never_matches()?);
        }
        Ok(Dataset { origin: Origin::Files(index), train_rows, test_rows })
    }

    pub(crate) fn index(&self) -> Option<&RowIndex> {
        if let Origin::Files(index) = &self.origin { Some(index) } else { None }
    }

    /// How the columns are read, with the label and the fields filled in.
    pub fn columns(&self) -> &Columns {
        match &self.origin {
            Origin::Files(index) => &index.table.columns,
            Origin::Demo(demo) => &demo.columns,
        }
    }

    /// The fields in the order of a batch: those with a single id, then the multi fields.
    pub fn fields(&self) -> &[Field] {
        &self.columns().fields
    }

    /// The rows that `--skip-bad-rows` has left out.
    pub fn skipped_rows(&self) -> u64 {
        self.index().map_or(0, |index| index.skipped.rows)
    }

    /// Named values that identify the training examples. Checkpoints store them, to check a resume.
    pub fn identity(&self) -> [(&'static str, String); 4] {
        let field = |field: &Field| {
            let kind = match field.kind() {
                FieldKind::Id => "",
                FieldKind::Numeric => " (numeric)",
                FieldKind::Multi => " (multi)",
            };
            format!("{}{kind}", field.name().to_lowercase())
        };
        let Columns { label, positive, weight, .. } = self.columns();
        let label = match self.origin {
            Origin::Files(_) => {
                let name = label.as_deref().unwrap_or_default().to_lowercase();
                [&[name], &positive[..]].concat().join(" = ")
            }
            Origin::Demo(_) => "that of --demo".to_owned(),
        };
        let hash = self.index().map_or(0, |index| index.totals.hash);
        [
            ("the data", format!("{} training rows with checksum {hash:016x}", self.train_rows)),
            ("--weight", weight.as_deref().unwrap_or("unset").to_lowercase()),
            ("the label", label),
            ("the list of columns", self.fields().iter().map(field).collect::<Vec<_>>().join(", ")),
        ]
    }

    /// The number of fields that give exactly one id for each example.
    pub fn single_fields(&self) -> usize {
        self.fields().len() - self.multi_fields()
    }

    /// The number of fields that give a bag of ids for each example.
    pub fn multi_fields(&self) -> usize {
        self.columns().fields_of(FieldKind::Multi).count()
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
        seed: u64,
        epoch: u64,
    ) -> Batches<'_> {
        self.batches(0..self.train_rows, Order::Shuffled { seed, epoch }, worker, batch)
    }

    /// One worker's part of each batch of test rows, in file order.
    ///
    /// # Panics
    /// As [`Dataset::train_batches`].
    pub fn test_batches(&self, worker: Worker, batch: usize) -> Batches<'_> {
        self.batches(self.test_range(), Order::AsStored, worker, batch)
    }

    pub(crate) fn in_order(&self, rows: Range<u64>) -> Batches<'_> {
        self.batches(rows, Order::AsStored, Worker::ALONE, 1024)
    }

    pub(crate) fn test_range(&self) -> Range<u64> {
        self.train_rows..self.train_rows + self.test_rows
    }

    fn batches(&self, rows: Range<u64>, order: Order, worker: Worker, batch: usize) -> Batches<'_> {
        let examples = BatchBuilder::new(self.fields());
        let source: Box<dyn RowSource> = match &self.origin {
            Origin::Files(index) => Box::new(index.pass()),
            Origin::Demo(demo) => Box::new(demo),
        };
        Batches::new(source, examples, rows, order, worker, batch)
    }
}
