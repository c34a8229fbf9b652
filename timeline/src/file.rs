//! The file that the processes of a job share: a JSON array with one record on each line.
//!
//! A writer locks it, replaces the closing bracket with its records, and closes the array again. So
//! the file can be opened at any time, and outlives any process.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::lock;

/// How every timeline starts, whatever its version.
const MAGIC: &str = r#"[{"ph":"M","name":"rowferry_timeline","pid":0,"args":{"version":"#;
const VERSION: u32 = 1;
/// Browsers cannot open much more.
const MOST_BYTES: u64 = 512 << 20;
/// How much is read at a time in search of the last whole record.
const TAIL_BYTES: u64 = 4096;

#[derive(Debug)]
pub(crate) struct TraceFile {
    file: File,
    /// The same in every process, whichever folder it is in and whichever link it was given.
    path: PathBuf,
}

impl TraceFile {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let open = || {
            if path.exists() && !path.is_file() {
                return Err(io::Error::other("it is no regular file"));
            }
            if let Some(folder) = path.parent() {
                std::fs::create_dir_all(folder)?;
            }
            let mut options = File::options();
            let file = options.read(true).write(true).create(true).truncate(false).open(path)?;
            let file = Self { file, path: path.canonicalize()? };
            // Under the lock, since another process of the job may be replacing the header.
            file.locked(check_is_timeline).map(|()| file)
        };
        open().map_err(|error| {
            let path = path.display();
            io::Error::other(format!(
                "cannot write a timeline to {path}: {error}; name another file"
            ))
        })
    }

    /// Empties the file, unless another process of this `run` has done so. A process that is in no
    /// run keeps whatever timeline it finds.
    pub(crate) fn begin(&self, run: Option<u64>) -> io::Result<()> {
        let header = format!("{MAGIC}{VERSION},\"run\":\"{:016x}\"}}}}\n", run.unwrap_or(0));
        self.locked(|file| {
            let mut found = vec![0; header.len()];
            let has_header = file.read_exact_at(&mut found, 0).is_ok();
            if has_header && (run.is_none() || found == header.as_bytes()) {
                return Ok(());
            }
            file.set_len(0)?;
            file.write_all_at(format!("{header}]\n").as_bytes(), 0)
        })
    }

    pub(crate) fn append(&self, records: &[String]) -> io::Result<()> {
        let mut text: String = records.iter().flat_map(|record| [",", record, "\n"]).collect();
        text.push_str("]\n");
        self.locked(|file| {
            let start = end_of_records(file)?;
            let end = start + text.len() as u64;
            if end > MOST_BYTES {
                return Err(io::Error::other(format!("it is full at {} MiB", MOST_BYTES >> 20)));
            }
            let written =
                file.write_all_at(text.as_bytes(), start).and_then(|()| file.set_len(end));
            if written.is_err() && file.set_len(start).is_ok() {
                let _ = file.write_all_at(b"]\n", start);
            }
            written
        })
    }

    fn locked(&self, work: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        lock::exclusively(&self.file, &self.path, || work(&self.file))
    }
}

/// An empty file counts as one.
fn check_is_timeline(file: &File) -> io::Result<()> {
    let mut start = Vec::new();
    file.take(MAGIC.len() as u64).read_to_end(&mut start)?;
    if !start.is_empty() && start != MAGIC.as_bytes() {
        return Err(io::Error::other("it holds something else, which would be lost"));
    }
    Ok(())
}

/// Where the last whole record ends. A writer that was killed may have left half of one after it.
fn end_of_records(file: &File) -> io::Result<u64> {
    let mut end = file.metadata()?.len();
    while end > 1 {
        let start = end.saturating_sub(TAIL_BYTES);
        let mut tail = vec![0; (end - start) as usize];
        file.read_exact_at(&mut tail, start)?;
        if let Some(at) = tail.windows(2).rposition(|pair| pair == b"}\n") {
            return Ok(start + at as u64 + 2);
        }
        end = start + 1;
    }
    Err(io::Error::other("something else has emptied it"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::Value;

    use super::*;

    fn numbers(path: &Path) -> Vec<u64> {
        let records: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        records[1..].iter().map(|record| record["n"].as_u64().unwrap()).collect()
    }

    fn add(path: &Path, run: u64, number: u64) {
        let file = TraceFile::open(path).unwrap();
        file.begin(Some(run)).unwrap();
        file.append(&[format!(r#"{{"n":{number}}}"#)]).unwrap();
    }

    #[test]
    fn writers_of_one_run_share_the_file_and_the_next_run_replaces_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("trace.json");
        std::thread::scope(|scope| {
            for number in 0..16 {
                scope.spawn(move || add(path, 7, number));
            }
        });
        let mut found = numbers(path);
        found.sort_unstable();
        assert!(found.into_iter().eq(0..16));
        add(path, 8, 99);
        TraceFile::open(path).unwrap().begin(None).unwrap();
        assert_eq!(numbers(path), [99]);
    }

    #[test]
    fn a_header_that_another_writer_is_replacing_is_waited_for() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("trace.json");
        let writer = TraceFile::open(path).unwrap();
        std::thread::scope(|scope| {
            let rewrite = |file: &File| {
                // What a read can see while the file is emptied.
                file.write_all_at(&[0; MAGIC.len()], 0)?;
                scope.spawn(|| add(path, 7, 1));
                std::thread::sleep(Duration::from_millis(100));
                file.write_all_at(MAGIC.as_bytes(), 0)
            };
            writer.locked(rewrite).unwrap();
        });
        assert_eq!(numbers(path), [1]);
    }

    #[test]
    fn half_a_record_of_a_killed_writer_is_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("trace.json");
        for length in [0, 1, TAIL_BYTES - 3, TAIL_BYTES - 2, TAIL_BYTES - 1, 3 * TAIL_BYTES] {
            add(path, length, 1);
            let whole = std::fs::read_to_string(path).unwrap();
            let torn = whole.replace("]\n", &format!(",{}", "{".repeat(length as usize)));
            std::fs::write(path, torn).unwrap();
            add(path, length, 2);
            assert_eq!(numbers(path), [1, 2]);
        }
    }

    #[test]
    fn nothing_but_a_timeline_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("clicks.csv");
        for text in ["click,user\n1,a\n", "[", "[1]", r#"[{"ph":"M","name":"process_name"}]"#] {
            std::fs::write(path, text).unwrap();
            assert!(
                TraceFile::open(path)
                    .unwrap_err()
                    .to_string()
                    .contains("clicks.csv: it holds something")
            );
            assert_eq!(std::fs::read_to_string(path).unwrap(), text);
        }
        assert!(
            TraceFile::open(folder.path()).unwrap_err().to_string().contains("no regular file")
        );
    }

    #[test]
    fn a_full_file_stays_whole() {
        let folder = tempfile::tempdir().unwrap();
        let file = TraceFile::open(&folder.path().join("trace.json")).unwrap();
        file.file.write_all_at(b"}\n]\n", MOST_BYTES - 8).unwrap();
        assert!(file.append(&["{\"n\":1}".to_owned()]).unwrap_err().to_string().contains("full"));
        assert_eq!(file.file.metadata().unwrap().len(), MOST_BYTES - 4);
    }
}
