//! What a model of `rowferry train` is exported as, and what any other folder of checkpoints is.

use std::fs;
use std::path::Path;

use rowferry::{Checkpoint, SavedTable};
use rowferry_dataset::MODEL_CONFIG_FILE;
use serde_json::json;

use super::files::{write_dense, write_rows};
use super::onnx;
use super::output::write_whole;
use crate::error::{Error, Result};
use crate::folder::config::ModelConfig;
use crate::folder::{ModelFolder, no_checkpoint};
use crate::model::{self, Tensor};
use crate::network::TABLE;
use crate::trained::dense_weights;

const DENSE: &str = "dense.safetensors";
const ROWS: &str = "rows.parquet";
const CONFIG: &str = "config.json";
const RECIPE: &str = "ids.py";
const TABLES: &str = "tables.json";
const TABLES_VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Parquet,
    Onnx,
}

/// Exports the newest good checkpoint, and says what it has written.
pub fn export(folder: &ModelFolder, format: Format, out: &Path) -> Result<String> {
    let has_checkpoints = !Checkpoint::numbers(&folder.path)?.is_empty();
    if has_checkpoints && !folder.path.join(MODEL_CONFIG_FILE).exists() {
        if format == Format::Onnx {
            return Err(Error::Refused(format!(
                "{} has no {MODEL_CONFIG_FILE}, so it holds weights and no graph; leave --format out, \
                 or in PyTorch, pass rf.undistribute(model) to torch.export, or to torch.onnx.export if all its tables have a size",
                folder.path.display()
            )));
        }
        return export_checkpoint(&Checkpoint::newest(&folder.path)?, out);
    }
    let config = ModelConfig::read(&folder.path)?;
    if !has_checkpoints {
        return Err(no_checkpoint(&folder.path));
    }
    let checkpoint = Checkpoint::newest(&folder.path)?;
    folder.accept(checkpoint.step(), &checkpoint.extra()?)?;
    export_model(&checkpoint, &config, format, out)
}

fn export_model(
    checkpoint: &Checkpoint,
    config: &ModelConfig,
    format: Format,
    out: &Path,
) -> Result<String> {
    let architecture = config.architecture();
    let dense = dense_weights(checkpoint, config)?;
    let tensors =
        model::build(&architecture).tensors(&Vec::from_iter(dense.iter().map(Vec::as_slice)));
    let table = checkpoint.table(TABLE)?;
    let [first, second] = match format {
        Format::Parquet => [DENSE, ROWS],
        Format::Onnx => [onnx::DATA_FILE, onnx::MODEL_FILE],
    };
    write_whole(out, &[first, second, RECIPE, CONFIG], |folder| {
        if format == Format::Onnx {
            onnx::write(&architecture, &tensors, &table, folder)?;
        } else {
            write_dense(&tensors, &folder.join(DENSE))?;
            write_rows(&table, false, &folder.join(ROWS))?;
        }
        let recipe = folder.join(RECIPE);
        let source = include_str!("../../../examples/exported/ids.py");
        fs::write(&recipe, source).map_err(Error::writing(&recipe))?;
        config.write(&folder.join(CONFIG))
    })?;
    Ok(format!("wrote the dense weights and {} rows to {}", table.rows(), out.display()))
}

/// A table may be far too high to write whole, and have few rows that were ever trained.
fn is_worth_filling(table: &SavedTable) -> bool {
    let small = (1 << 28) / table.width() as u64;
    table.height().is_some_and(|height| height <= small.max(table.rows().saturating_mul(16)))
}

fn export_checkpoint(checkpoint: &Checkpoint, out: &Path) -> Result<String> {
    let names = checkpoint.tables();
    let files: Vec<String> = (0..names.len()).map(|at| format!("table-{at}.parquet")).collect();
    let extra = checkpoint.extra()?;
    // `torch.save` writes a zip archive.
    let extra_file = if extra.starts_with(b"PK\x03\x04") { "extra.pt" } else { "extra.bin" };
    let vector =
        |(name, values): (String, Vec<f32>)| Tensor { name, shape: vec![values.len()], values };
    let dense: Vec<Tensor> = checkpoint.dense()?.into_iter().map(vector).collect();
    let mut said = format!("wrote step {} to {}", checkpoint.step(), out.display());
    let all: Vec<&str> =
        files.iter().map(String::as_str).chain([DENSE, extra_file, TABLES]).collect();
    write_whole(out, &all, |folder| {
        let write = |name: &str, bytes: &[u8]| {
            fs::write(folder.join(name), bytes).map_err(Error::writing(&folder.join(name)))
        };
        let mut tables = Vec::new();
        for (name, file) in names.iter().zip(&files) {
            let table = checkpoint.table(name)?;
            let height = table.height();
            let whole = height.filter(|_| is_worth_filling(&table));
            write_rows(&table, whole.is_some(), &folder.join(file))?;
            let rows = whole.unwrap_or(table.rows());
            let which = if whole.is_some() { "" } else { " trained" };
            said += &format!("\n  {file}: the {rows}{which} rows of {name:?}");
            tables.push(json!({"name": name, "file": file, "width": table.width(), "height": height, "rows": rows}));
        }
        if !dense.is_empty() {
            write_dense(&dense, &folder.join(DENSE))?;
            said += &format!("\n  {DENSE}: the dense weights");
        }
        if !extra.is_empty() {
            write(extra_file, &extra)?;
            said += &format!("\n  {extra_file}: all else that was saved");
        }
        let index = json!({"version": TABLES_VERSION, "step": checkpoint.step(), "tables": tables});
        write(TABLES, format!("{index:#}\n").as_bytes())
    })?;
    Ok(said)
}
