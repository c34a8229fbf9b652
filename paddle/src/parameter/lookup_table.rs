//! Paddle's distributed table. Its ids are global, and it stores only the rows that were changed.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use rowferry_kernels::{Distribution, Executor, dedupe};
use rowferry_serialization::bytes_of;
use rowferry_serialization::sendrecv::{VarType, VariableMessage};
use rowferry_table::{Optimizer, PARTITIONS, Resources, Rule, Spec, Table};
use rowferry_tensor::Variable;

use super::gradient::{Gradient, check_ids};
use crate::config::{Declaration, Init};
use crate::message::floats;
use crate::names::LOOKUP_TABLES;
use crate::saved;

/// Paddle cannot grow a table that it has loaded, so a file has room for this many values at least.
const SAVED_VALUES: usize = 1 << 24;
const ROWS_PER_WRITE: usize = 1 << 12;

pub(crate) struct LookupTable {
    table: Table,
    height: usize,
    width: usize,
    optimizer: Optimizer,
}

impl LookupTable {
    /// Paddle trains it with SGD, whatever the job's optimizer is.
    pub(crate) fn new(
        declared: &Declaration,
        lr: f32,
        folder: Option<&Path>,
    ) -> Result<Self, String> {
        let height = declared.height();
        let width = declared.width();
        let distribution = match declared.init.ok_or("it needs an `init` for rows that are new")? {
            Init::Constant(value) => Distribution::Constant(value),
            Init::Uniform { uniform: [low, high] } => Distribution::Uniform { low, high },
            Init::Normal { normal: [mean, std] } => Distribution::Normal { mean, std },
        };
        let spec = Spec::new(&declared.name, width, Rule::Sgd, distribution).checked()?;
        let table = Table::new(spec, 0..PARTITIONS, Resources::new(Arc::new(Executor::serial())));
        let optimizer = Optimizer { rule: Rule::Sgd, lr: lr.into(), ..Optimizer::default() };
        let mut own = Self { table, height, width, optimizer };
        let Some(folder) = folder else { return Ok(own) };
        let path = folder.join(declared.file.as_deref().unwrap_or(declared.name.as_ref()));
        let unused = folder.join(LOOKUP_TABLES);
        if declared.file.is_some() || path.exists() {
            own.load(&path).map_err(|why| format!("cannot load {}: {why}", path.display()))?;
        } else if unused.exists() {
            let unused = unused.display();
            return Err(format!("{unused} has saved rows; name this server's as its `file`"));
        }
        Ok(own)
    }

    fn load(&mut self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let Variable::Rows(rows) = saved::read_rows(saved::open(path)?)? else { return Ok(()) };
        let ids = rows.ids();
        let values = rows.values().as_slice::<f32>()?;
        check_ids(ids, self.height)?;
        let width = self.width;
        if values.len() != ids.len() * width || dedupe(ids).0.len() < ids.len() {
            return Err(format!("it must have one row of {width} for each distinct id").into());
        }
        Ok(self.table.set(ids, values)?)
    }

    pub(crate) fn rows(&self, ids: &[u64]) -> io::Result<Vec<f32>> {
        self.table.read(ids)
    }

    pub(crate) fn update(&mut self, terms: &[Gradient], factor: f32) -> io::Result<()> {
        let gradient = Gradient::sum(terms, factor, self.height, self.width);
        let ids = gradient.ids.as_deref().unwrap_or_default();
        self.table.update(&self.optimizer, std::iter::once((ids, &*gradient.values)))
    }

    /// Writes the rows, and after them spare ones, from which Paddle takes the rows of new ids.
    pub(crate) fn save(&self, path: &Path) -> io::Result<()> {
        let (mut ids, _, mut cursor) = self.table.scan(0)?;
        while cursor != 0 {
            let (page, _, next) = self.table.scan(cursor)?;
            ids.extend(page);
            cursor = next;
        }
        ids.sort_unstable();
        let slots = self.height.min((2 * ids.len()).max(SAVED_VALUES / self.width));
        let head = VariableMessage {
            r#type: VarType::SelectedRows.into(),
            rows: bytes_of(ids.clone()),
            slr_height: self.height as i64,
            ..floats(&[slots, self.width], Vec::new())
        };
        // No id past the height has a row, so these read as initial values.
        ids.extend((self.height as u64..).take(slots - ids.len()));
        saved::replace(path, |out| {
            saved::write_head(out, &head)?;
            ids.chunks(ROWS_PER_WRITE)
                .try_for_each(|ids| out.write_all(bytemuck::cast_slice(&self.rows(ids)?)))
        })
    }
}
