//! Click logs as batches of 64-bit ids, streamed in bounded memory. `docs/data.md` is the manual.
//!
//! From the bottom up: `records` cuts a file into rows and `cells` a row into cells, `layout` says
//! what each column is for, `tokens` turns a cell into an id, and `files` joins them into a
//! `RowSource`. `demo` is a second source. `batches` shuffles and shares out the rows of either,
//! and knows nothing of formats.

mod batches;
mod cells;
mod demo;
mod error;
mod files;
mod layout;
mod random;
mod records;
#[cfg(test)]
mod tests;
mod tokens;

use std::ops::Range;
use std::path::PathBuf;

pub use batches::{Batch, Batches, Share};
pub use error::{DataError, Problem};
pub use tokens::{Field, FieldKind};

use batches::Order;
use demo::Demo;
use files::Files;

/// What the user said about the columns. Names match in any letter case.
#[derive(Clone, Debug, Default)]
pub struct Columns {
    /// `--label`: the column to predict. Without it, the files have Criteo's layout.
    pub label: Option<String>,
    /// `--positive`: the labels that mean 1. Without it, labels are 1/0, yes/no and the like.
    pub positive: Vec<String>,
    /// `--drop`: columns to leave out.
    pub drop: Vec<String>,
    /// `--numeric`: columns of numbers, to be bucketed.
    pub numeric: Vec<String>,
    /// `--multi`: columns of `|`-separated lists.
    pub multi: Vec<String>,
}

/// Where the rows come from.
#[derive(Clone, Debug)]
pub enum Source {
    /// Delimited text, plain or gzip.
    Files {
        /// Read one after the other, as one table.
        train: Vec<PathBuf>,
        /// Without it, the last tenth of `train` is held out.
        test: Option<PathBuf>,
        /// How to read the columns.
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
            Files::open(train, test.as_deref(), columns).map(drop)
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
    /// Of the text of the training files.
    hash: u64,
}

#[derive(Debug)]
enum Origin {
    Files(Files),
    Demo(Demo),
}

impl Dataset {
    /// Reads the layout and makes the one counting pass, which also checks each row's width and
    /// label.
    pub fn open(source: &Source) -> Result<Dataset, DataError> {
        let hold_out = |rows: u64| (rows - rows / 10, rows / 10);
        let Source::Files { train, test, columns } = source else {
            let (train_rows, test_rows) = hold_out(demo::ROWS);
            return Ok(Dataset {
                origin: Origin::Demo(Demo::new()),
                train_rows,
                test_rows,
                hash: 0,
            });
        };
        let mut files = Files::open(train, test.as_deref(), columns)?;
        let census = files.count()?;
        let (train_rows, test_rows) = match test {
            Some(_) => (census.rows - census.last_file_rows, census.last_file_rows),
            None => hold_out(census.rows),
        };
        if !columns.positive.is_empty() && census.first_positive.is_none_or(|row| row >= train_rows)
        {
            return Err(files.positive_never_matches()?);
        }
        let hash = if test.is_some() { census.hash_before_last_file } else { census.hash };
        Ok(Dataset { origin: Origin::Files(files), train_rows, test_rows, hash })
    }

    /// The fields in the order of a [`Batch`]: those with a single id, then the multi fields.
    pub fn fields(&self) -> &[Field] {
        match &self.origin {
            Origin::Files(files) => files.fields(),
            Origin::Demo(demo) => demo.fields(),
        }
    }

    /// Named facts of which one differs if the training examples do.
    pub fn identity(&self) -> [(&'static str, String); 3] {
        let field = |field: &Field| {
            let kind = match field.kind() {
                FieldKind::Id => "",
                FieldKind::Numeric => " (numeric)",
                FieldKind::Multi => " (multi)",
            };
            format!("{}{kind}", field.name().to_lowercase())
        };
        let label = match &self.origin {
            Origin::Files(files) => files.describe_label(),
            Origin::Demo(_) => "that of --demo".to_owned(),
        };
        [
            (
                "the data",
                format!("{} training rows with checksum {:016x}", self.train_rows, self.hash),
            ),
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
        self.fields().iter().filter(|field| field.kind() == FieldKind::Multi).count()
    }

    /// The number of rows in one epoch, over all workers.
    pub fn train_rows(&self) -> u64 {
        self.train_rows
    }

    /// The number of held-out rows, over all workers.
    pub fn test_rows(&self) -> u64 {
        self.test_rows
    }

    /// For the demo, the AUC of the true click probabilities on the test rows.
    pub fn best_auc(&self) -> Option<f64> {
        match &self.origin {
            Origin::Files(_) => None,
            Origin::Demo(demo) => demo.best_auc(self.test_range()),
        }
    }

    /// One worker's part of each shuffled global batch of an epoch.
    ///
    /// # Panics
    /// If `batch` is 0 or `share.rank` is not below `share.workers`.
    pub fn train_batches(&self, share: Share, batch: usize, seed: u64, epoch: u64) -> Batches<'_> {
        self.batches(0..self.train_rows, Order::Shuffled { seed, epoch }, share, batch)
    }

    /// One worker's part of each batch of test rows, in file order.
    ///
    /// # Panics
    /// As [`Dataset::train_batches`].
    pub fn test_batches(&self, share: Share, batch: usize) -> Batches<'_> {
        self.batches(self.test_range(), Order::AsStored, share, batch)
    }

    fn test_range(&self) -> Range<u64> {
        self.train_rows..self.train_rows + self.test_rows
    }

    fn batches(&self, rows: Range<u64>, order: Order, share: Share, batch: usize) -> Batches<'_> {
        let examples = batches::Examples::new(self.fields());
        let source: Box<dyn batches::RowSource> = match &self.origin {
            Origin::Files(files) => Box::new(files.pass()),
            Origin::Demo(demo) => Box::new(demo),
        };
        Batches::new(source, examples, rows, order, share, batch)
    }
}
