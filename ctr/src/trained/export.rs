//! A model in formats that other tools read. docs/models.md describes the files.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use parquet::data_type::{FloatType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use safetensors::tensor::{Dtype, TensorView};

use super::Trained;
use crate::error::{Error, Result};
use crate::model::Kind;

const DENSE: &str = "dense.safetensors";
const ROWS: &str = "rows.parquet";
const CONFIG: &str = "config.json";
/// Where the files are written. While it is there, the export has not ended.
const PARTIAL: &str = "export.partial";
const ROWS_SCHEMA: &str = "message rows {
    required int64 id (INTEGER(64, false));
    required group weights (LIST) { repeated group list { required float element; } }
}";
const VALUES_PER_ROW_GROUP: usize = 1 << 22;

impl Trained {
    /// Writes the three files, which appear only once all are whole. Returns the number of rows.
    /// What an export that was cut short has left is replaced.
    pub fn export(&self, folder: &Path) -> Result<u64> {
        let (partial, names) = (folder.join(PARTIAL), [DENSE, ROWS, CONFIG]);
        let existing = || names.into_iter().find(|name| folder.join(name).exists());
        let refuse = |why: String| {
            Err(Error::Refused(format!("{} {why}; export to another folder", folder.display())))
        };
        if let Some(name) = existing().filter(|_| !partial.exists()) {
            return refuse(format!("has a {name} already"));
        }
        let lock = fs::create_dir_all(&partial).and_then(|()| File::create(partial.join("lock")));
        let lock = lock.map_err(Error::writing(folder))?;
        // Some network file systems have no locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return refuse("is being written by another export".to_owned());
        }
        let outcome = self.write_files(&partial).and_then(|rows| {
            let show = |name| fs::rename(partial.join(name), folder.join(name));
            names.into_iter().try_for_each(show).map_err(Error::writing(folder)).map(|()| rows)
        });
        if outcome.is_ok() || existing().is_none() {
            // NFS cannot remove a folder with an open file.
            drop(lock);
            fs::remove_dir_all(&partial).map_err(Error::writing(&partial))?;
        }
        outcome
    }

    fn write_files(&self, folder: &Path) -> Result<u64> {
        let [dense, rows] = [DENSE, ROWS].map(|name| folder.join(name));
        let bytes = self.dense_file().map_err(Error::writing(&dense))?;
        fs::write(&dense, bytes).map_err(Error::writing(&dense))?;
        let count = self.write_rows(&rows).map_err(Error::writing(&rows))?;
        for path in [dense, rows] {
            File::open(&path).and_then(|file| file.sync_all()).map_err(Error::writing(&path))?;
        }
        self.card.write(&folder.join(CONFIG)).map(|()| count)
    }

    /// Each layer as `torch.nn.Linear` has it: weights as `[outputs, inputs]`, and a bias.
    fn dense_file(&self) -> Result<Vec<u8>, safetensors::SafeTensorError> {
        let (settings, mut tensors) = (&self.card.settings, Vec::new());
        for (layer, &outputs) in self.network.layers.iter().zip(settings.hidden.iter().chain(&[1]))
        {
            let (name, values) = (layer.name(), layer.weights());
            if settings.model != Kind::DeepFm {
                tensors.push((name.to_owned(), vec![1], values.to_vec()));
                continue;
            }
            let (weights, bias) = values.split_at(values.len() - outputs);
            let transposed =
                (0..outputs).flat_map(|output| weights.iter().skip(output).step_by(outputs));
            tensors.push((
                format!("{name}.weight"),
                vec![outputs, weights.len() / outputs],
                transposed.copied().collect(),
            ));
            tensors.push((format!("{name}.bias"), vec![outputs], bias.to_vec()));
        }
        let mut views = Vec::new();
        for (name, shape, values) in &tensors {
            views.push((
                name,
                TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?,
            ));
        }
        safetensors::serialize(views, None)
    }

    fn write_rows(&self, path: &Path) -> parquet::errors::Result<u64> {
        let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
        let mut file = SerializedFileWriter::new(
            File::create(path)?,
            Arc::new(parse_message_type(ROWS_SCHEMA)?),
            Arc::new(properties),
        )?;
        let (mut pages, width, mut rows) =
            (self.network.table.scan().peekable(), self.network.table.width(), 0);
        while pages.peek().is_some() {
            let (mut ids, mut values) = (Vec::new(), Vec::new());
            while values.len() < VALUES_PER_ROW_GROUP
                && let Some(page) = pages.next()
            {
                let page = page.map_err(|why| ParquetError::External(why.into()))?;
                ids.extend(page.ids);
                values.extend(page.values);
            }
            let repetitions: Vec<i16> =
                (0..values.len()).map(|at| (at % width > 0).into()).collect();
            let mut group = file.next_row_group()?;
            if let Some(mut column) = group.next_column()? {
                column.typed::<Int64Type>().write_batch(bytemuck::cast_slice(&ids), None, None)?;
                column.close()?;
            }
            if let Some(mut column) = group.next_column()? {
                column.typed::<FloatType>().write_batch(
                    &values,
                    Some(&vec![1; values.len()]),
                    Some(&repetitions),
                )?;
                column.close()?;
            }
            group.close()?;
            rows += ids.len() as u64;
        }
        file.close().map(|_| rows)
    }
}
