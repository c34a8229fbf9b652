//! Dense weights as safetensors, and rows as Parquet.

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use parquet::data_type::{FloatType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rowferry::{Page, SavedTable};
use safetensors::tensor::{Dtype, TensorView};

use crate::error::{Error, Result};
use crate::model::Tensor;

const ROWS_SCHEMA: &str = "message rows {
    required int64 id (INTEGER(64, false));
    required group weights (LIST) { repeated group list { required float element; } }
}";
const VALUES_PER_ROW_GROUP: usize = 1 << 22;

pub(super) fn write_dense(tensors: &[Tensor], path: &Path) -> Result<()> {
    let mut views = Vec::new();
    for Tensor { name, shape, values } in tensors {
        let view = TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values));
        views.push((name, view.map_err(Error::writing(path))?));
    }
    let bytes = safetensors::serialize(views, None).map_err(Error::writing(path))?;
    fs::write(path, bytes).map_err(Error::writing(path))
}

pub(super) fn write_rows(table: &SavedTable, untrained_too: bool, path: &Path) -> Result<()> {
    let properties = WriterProperties::builder().set_dictionary_enabled(false).build();
    let schema = Arc::new(parse_message_type(ROWS_SCHEMA).map_err(Error::writing(path))?);
    let file = File::create(path).map_err(Error::writing(path))?;
    let file = SerializedFileWriter::new(file, schema, Arc::new(properties));
    let mut file = file.map_err(Error::writing(path))?;
    let mut pages = table.scan(untrained_too)?;
    while let Some(mut group) = pages.next().transpose()? {
        while group.values.len() + 2 * group.ids.len() < VALUES_PER_ROW_GROUP
            && let Some(page) = pages.next().transpose()?
        {
            group.ids.extend(page.ids);
            group.values.extend(page.values);
        }
        write_group(&mut file, &group, table.width()).map_err(Error::writing(path))?;
    }
    file.close().map(drop).map_err(Error::writing(path))
}

fn write_group(
    file: &mut SerializedFileWriter<File>,
    rows: &Page,
    width: usize,
) -> parquet::errors::Result<()> {
    let mut group = file.next_row_group()?;
    if let Some(mut column) = group.next_column()? {
        column.typed::<Int64Type>().write_batch(bytemuck::cast_slice(&rows.ids), None, None)?;
        column.close()?;
    }
    if let Some(mut column) = group.next_column()? {
        let definitions = vec![1; rows.values.len()];
        let mut repetitions = definitions.clone();
        for first in repetitions.iter_mut().step_by(width) {
            *first = 0;
        }
        let writer = column.typed::<FloatType>();
        writer.write_batch(&rows.values, Some(&definitions), Some(&repetitions))?;
        column.close()?;
    }
    group.close().map(drop)
}
