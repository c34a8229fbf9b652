//! The reader as its caller sees it, on files that each test writes.

mod bad_input;
mod batching;
mod demo;
mod formats;
mod ids;
mod libsvm;
mod paths;
mod quantities;
mod sharing;
mod types;

use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;

use flate2::{Compression, write::GzEncoder};
use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

use super::error::Problem;
use super::*;

/// Training files that last as long as this does.
struct Log {
    folder: TempDir,
    train: Vec<PathBuf>,
    test: Vec<PathBuf>,
    columns: Columns,
}

impl Log {
    /// One file, whose label column is `click`.
    fn new(bytes: impl AsRef<[u8]>) -> Log {
        let columns = Columns { label: Some("click".into()), ..Columns::default() };
        Log { folder: TempDir::new().unwrap(), train: Vec::new(), test: Vec::new(), columns }
            .and(bytes)
    }

    /// With no flags, as for Criteo's and libSVM's layouts.
    fn criteo(bytes: impl AsRef<[u8]>) -> Log {
        Log { columns: Columns::default(), ..Log::new(bytes) }
    }

    fn and(mut self, bytes: impl AsRef<[u8]>) -> Log {
        let path = self.folder.path().join(format!("part{}.csv", self.train.len()));
        std::fs::write(&path, bytes).unwrap();
        self.train.push(path);
        self
    }

    fn tested_on(self, bytes: impl AsRef<[u8]>) -> Log {
        let mut log = self.and(bytes);
        log.test.extend(log.train.pop());
        log
    }

    fn flag(mut self, flag: &str, values: &str) -> Log {
        *match flag {
            "--positive" => &mut self.columns.positive,
            "--drop" => &mut self.columns.drop,
            "--numeric" => &mut self.columns.flags.numeric,
            "--multi" => &mut self.columns.flags.multi,
            "--ids" => &mut self.columns.flags.ids,
            "--columns" => &mut self.columns.names,
            _ => panic!("no flag {flag}"),
        } = values.split(',').map(String::from).collect();
        self
    }

    fn source(&self) -> Source {
        let Log { train, test, columns, .. } = self;
        let (train, test, columns) = (train.clone(), test.clone(), columns.clone());
        Source::Files(Files { train, test, columns, ..Files::default() })
    }

    fn open(&self) -> Dataset {
        Dataset::open(&self.source(), &Alone).unwrap()
    }

    /// Every batch of an epoch, then of the test part.
    fn read(&self) -> Result<Vec<Batch>, DataError> {
        let data = Dataset::open(&self.source(), &Alone)?;
        data.train_batches(Worker::ALONE, 7, Order::Shuffle, 0, 0)
            .chain(data.test_batches(Worker::ALONE, 7))
            .collect()
    }

    /// The ids that a model of this log gives the rows of `text`.
    fn ids_of(&self, text: impl AsRef<[u8]>) -> Result<Vec<u64>, DataError> {
        let other = Log::new(text);
        let scan = Scan::open(&other.train, self.open().columns(), Purpose::Predict)?;
        let mut ids = Vec::new();
        scan.for_each(|chunk| {
            ids.extend(chunk.batch.ids);
            Ok::<_, DataError>(())
        })?;
        Ok(ids)
    }

    fn of_version_1(mut self) -> Log {
        self.columns.flags.resumes_version_1 = true;
        self
    }
}

/// A table whose column `x` has these cells.
fn column(cells: impl IntoIterator<Item = impl ToString>) -> String {
    let row = |cell: String| format!("1,\"{}\"\n", cell.replace('"', "\"\""));
    "click,x\n".to_owned()
        + &cells.into_iter().map(|cell| row(cell.to_string())).collect::<String>()
}

/// The whole message, without the temporary folder.
fn message(log: Log) -> String {
    let folder = format!("{}/", log.folder.path().display());
    log.read().unwrap_err().to_string().replace(&folder, "")
}

#[track_caller]
fn assert_fails(log: Log, start: &str) {
    let message = message(log);
    assert!(message.starts_with(start), "expected {start:?}, got {message:?}");
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    zstd::encode_all(bytes.as_ref(), 1).unwrap()
}

/// A table whose `row` column holds the row's number.
fn numbered(rows: Range<u64>) -> String {
    let rows = rows.map(|row| format!("{},{row}\n", row % 2));
    std::iter::once("click,row\n".to_owned()).chain(rows).collect()
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
