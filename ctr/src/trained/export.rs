//! A model in formats that other tools read. docs/models.md describes the files.

use std::fs::{self, File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use parquet::data_type::{FloatType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rowferry::Table;
use safetensors::SafeTensorError;
use safetensors::tensor::{Dtype, TensorView};

use crate::error::{Error, Result};
use crate::folder::config::ModelConfig;
use crate::model::Tensor;
use crate::network::Network;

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

/// Writes the three files, which appear only once all are whole. Returns the number of rows.
/// What an export that was cut short has left is replaced.
pub(super) fn export(config: &ModelConfig, network: &Network, folder: &Path) -> Result<u64> {
    let partial = folder.join(PARTIAL);
    let names = [DENSE, ROWS, CONFIG];
    let existing = || names.into_iter().find(|name| folder.join(name).exists());
    let refuse = |why: String| {
        Err(Error::Refused(format!("{} {why}; export to another folder", folder.display())))
    };
    if let Some(name) = existing()
        && !partial.exists()
    {
        return refuse(format!("has a {name} already"));
    }
    let lock = fs::create_dir_all(&partial).and_then(|()| File::create(partial.join("lock")));
    let lock = lock.map_err(Error::writing(folder))?;
    // Some network file systems have no locks.
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return refuse("is being written by another export".to_owned());
    }
    let result = write_files(config, network, &partial).and_then(|rows| {
        for name in names {
            fs::rename(partial.join(name), folder.join(name)).map_err(Error::writing(folder))?;
        }
        Ok(rows)
    });
    if result.is_ok() || existing().is_none() {
        // NFS cannot remove a folder with an open file.
        drop(lock);
        fs::remove_dir_all(&partial).map_err(Error::writing(&partial))?;
    }
    result
}

fn write_files(config: &ModelConfig, network: &Network, folder: &Path) -> Result<u64> {
    let dense = folder.join(DENSE);
    let rows = folder.join(ROWS);
    let bytes =
        dense_file(&network.model.tensors(&network.weights())).map_err(Error::writing(&dense))?;
    fs::write(&dense, bytes).map_err(Error::writing(&dense))?;
    let count = write_rows(&network.table, &rows).map_err(Error::writing(&rows))?;
    for path in [dense, rows] {
        File::open(&path).and_then(|file| file.sync_all()).map_err(Error::writing(&path))?;
    }
    config.write(&folder.join(CONFIG))?;
    Ok(count)
}

fn dense_file(tensors: &[Tensor]) -> Result<Vec<u8>, SafeTensorError> {
    let mut views = Vec::new();
    for Tensor { name, shape, values } in tensors {
        let view = TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values))?;
        views.push((name, view));
    }
    safetensors::serialize(views, None)
}

fn write_rows(table: &Table, path: &Path) -> parquet::errors::Result<u64> {
    let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
    let schema = Arc::new(parse_message_type(ROWS_SCHEMA)?);
    let mut file = SerializedFileWriter::new(File::create(path)?, schema, Arc::new(properties))?;
    let width = table.width();
    let mut pages = table.scan().peekable();
    let mut rows = 0;
    while pages.peek().is_some() {
        let mut ids = Vec::new();
        let mut values = Vec::new();
        while values.len() < VALUES_PER_ROW_GROUP
            && let Some(page) = pages.next()
        {
            let page = page.map_err(|why| ParquetError::External(why.into()))?;
            ids.extend(page.ids);
            values.extend(page.values);
        }
        let repetitions: Vec<i16> = (0..values.len()).map(|at| (at % width > 0).into()).collect();
        let mut group = file.next_row_group()?;
        if let Some(mut column) = group.next_column()? {
            column.typed::<Int64Type>().write_batch(bytemuck::cast_slice(&ids), None, None)?;
            column.close()?;
        }
        if let Some(mut column) = group.next_column()? {
            let definitions = vec![1; values.len()];
            let writer = column.typed::<FloatType>();
            writer.write_batch(&values, Some(&definitions), Some(&repetitions))?;
            column.close()?;
        }
        group.close()?;
        rows += ids.len() as u64;
    }
    file.close().map(|_| rows)
}
