//! A model of `rowferry train`, for scoring.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rowferry_ctr::trained::TrainedModel;
use rowferry_ctr::{Error, ModelConfig, ModelFolder};
use rowferry_dataset::{Purpose, Scan};

use crate::rank::{exception, invalid, to_exception};

/// Fewer rows may well be all new, as when one new user is scored.
const MIN_JUDGED_ROWS: usize = 100;

#[pyclass(frozen)]
pub(crate) struct Model(TrainedModel);

fn raise(error: Error) -> PyErr {
    let in_python = |error: Error| {
        let text = error.to_string().replace(" (--skip-bad-rows leaves such rows out)", "");
        text.replace("--unfinished", "unfinished=True").replace("--allow-unseen ", "allow_unseen=")
    };
    match error {
        Error::Job(error) => to_exception(error),
        Error::NoModel { .. } => exception("NoCheckpointError", error),
        _ => invalid(in_python(error)),
    }
}

#[pymethods]
impl Model {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, allow_unfinished: bool) -> PyResult<Self> {
        let folder = ModelFolder { path, allow_unfinished, cap: None };
        let load = || TrainedModel::load(&folder, &ModelConfig::read(&folder.path)?);
        py.detach(load).map(Self).map_err(raise)
    }

    #[getter]
    fn step(&self) -> u64 {
        self.0.step()
    }

    #[getter]
    fn columns(&self) -> &[String] {
        self.0.requests().columns()
    }

    #[getter]
    fn types(&self) -> Vec<String> {
        self.0.config().columns.fields.iter().map(|field| field.kind().name()).collect()
    }

    #[getter]
    fn is_libsvm(&self) -> bool {
        self.0.requests().is_libsvm()
    }

    fn reads(&self, column: &str) -> bool {
        self.0.config().columns.has_field(column)
    }

    /// The scores as float32, for the body of a request to `rowferry score`.
    fn predict_request<'py>(
        &self,
        py: Python<'py>,
        body: &str,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let batch = py.detach(|| self.0.requests().read(body.as_bytes())).map_err(invalid)?;
        let scores = py.detach(|| self.0.scores_of_batch(&batch)).map_err(raise)?;
        Ok(PyByteArray::new(py, bytemuck::cast_slice(&scores)))
    }

    /// The scores as float32, and warnings. With `frame_rows`, `path` is a frame's Parquet.
    fn predict<'py>(
        &self,
        py: Python<'py>,
        path: PathBuf,
        frame_rows: Option<usize>,
        allow_unseen: Vec<String>,
    ) -> PyResult<(Bound<'py, PyByteArray>, Vec<String>)> {
        let predict = || {
            let mut columns = self.0.config().columns.clone();
            columns.flags.allow_unseen = allow_unseen;
            let scan = match frame_rows {
                Some(_) => Scan::of_frame(path, &columns)?,
                None => Scan::open(&[path], &columns, Purpose::Predict)?,
            };
            let is_judged = frame_rows.is_none_or(|rows| rows >= MIN_JUDGED_ROWS);
            let warnings = if is_judged { self.0.judge(&scan)?.1 } else { Vec::new() };
            Ok((self.0.scores(&scan, frame_rows)?, warnings))
        };
        let (scores, warnings) = py.detach(predict).map_err(raise)?;
        Ok((PyByteArray::new(py, bytemuck::cast_slice(&scores)), warnings))
    }
}
