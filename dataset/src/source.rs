//! Where the rows of a training run come from.

use std::path::PathBuf;

use crate::columns::Columns;
use crate::error::{DataError, Problem};
use crate::files::{expand, resolve};

/// More test rows say no more about a model, unless they are asked for.
const MAX_HELD_OUT_ROWS: u64 = 1_000_000;

#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "a run has one")]
pub enum Source {
    Files(Files),
    /// A generated log with a known signal.
    Demo,
}

/// Files, folders, patterns or pipes. Each list is read as one table.
#[derive(Clone, Debug, Default)]
pub struct Files {
    pub train: Vec<PathBuf>,
    pub valid: Vec<PathBuf>,
    /// Without any, the last rows of `train` are held out.
    pub test: Vec<PathBuf>,
    /// Their share, which is below 1. Without one, it is a tenth or less.
    pub holdout: Option<f64>,
    pub columns: Columns,
}

impl Files {
    /// How many of the `rows` of `train` are the test rows, if there are no files of those.
    pub(crate) fn held_out_rows(&self, rows: u64) -> u64 {
        match self.holdout {
            // A share such as 0.29 is stored as a little less.
            Some(share) => ((rows as f64 * share * (1.0 + 1e-12)) as u64).min(rows - 1),
            None if self.columns.flags.resumes_version_1 => rows / 10,
            None => MAX_HELD_OUT_ROWS.min(rows / 10),
        }
    }

    fn scored(&self) -> Vec<PathBuf> {
        [&self.valid[..], &self.test].concat()
    }
}

impl Source {
    /// Checks that the files exist and that the first header has the columns that flags name.
    /// It reads no pipe, and takes the same short time for files of any size.
    pub fn check(&self) -> Result<(), DataError> {
        let Source::Files(files) = self else { return Ok(()) };
        let train = expand(&files.train)?;
        let scored = expand(&files.scored())?;
        if !train.iter().chain(&scored).any(|input| input.is_pipe) {
            resolve(&train, &scored, &files.columns)?;
        }
        Ok(())
    }

    /// Refuses input that a second start of the job could not read.
    pub fn check_repeatable(&self) -> Result<(), DataError> {
        let Source::Files(files) = self else { return Ok(()) };
        let mut inputs = expand(&files.train)?.into_iter().chain(expand(&files.scored())?);
        match inputs.find(|input| input.is_pipe) {
            Some(pipe) => Err(Problem::PipeWithRestarts.in_file(pipe.path())),
            None => Ok(()),
        }
    }
}
