//! Paddle's distributed table. Its ids are global, and it stores only the rows that were changed.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use rowferry_kernels::Executor;
use rowferry_serialization::bytes_of;
use rowferry_serialization::sendrecv::{VarType, VariableMessage};
use rowferry_tensor::Variable;

use super::config::{Declaration, Init};
use super::gradient::{Gradient, check_ids};
use super::message::floats;
use super::names::LOOKUP_TABLES;
use super::saved;
use crate::PARTITIONS;
use crate::proto::initializer::{Distribution, Normal, Uniform};
use crate::proto::{self, Rule};
use crate::table::{Budget, Spec, Table};

/// Paddle cannot grow a table that it has loaded, so a file has room for this many values at least.
const SAVED_VALUES: usize = 1 << 24;
const ROWS_PER_WRITE: usize = 1 << 12;

pub(super) struct LookupTable {
    table: Table,
    height: usize,
    width: usize,
    optimizer: proto::Optimizer,
}

impl LookupTable {
    /// Paddle trains it with SGD, whatever the job's optimizer is.
    pub(super) fn new(
        declared: &Declaration,
        lr: f32,
        folder: Option<&Path>,
    ) -> Result<Self, String> {
        let (height, width) = (declared.height(), declared.width());
        let distribution = match declared.init.ok_or("it needs an `init` for rows that are new")? {
            Init::Constant(value) => Distribution::Constant(value),
            Init::Uniform { uniform: [low, high] } => Distribution::Uniform(Uniform { low, high }),
            Init::Normal { normal: [mean, std] } => Distribution::Normal(Normal { mean, std }),
        };
        let spec = Spec::new(proto::Table {
            name: declared.name.clone(),
            width: width.try_into().unwrap_or(u32::MAX),
            rule: Rule::Sgd.into(),
            initializer: Some(proto::Initializer { distribution: Some(distribution) }),
            ..proto::Table::default()
        })?;
        let budget = Budget { own: None, pool: Arc::default() };
        let table = Table::new(spec, 0..PARTITIONS, budget, Arc::new(Executor::serial()));
        let optimizer =
            proto::Optimizer { rule: Rule::Sgd.into(), lr: lr.into(), ..Default::default() };
        let mut own = Self { table, height, width, optimizer };
        let path = folder
            .map(|folder| folder.join(declared.file.as_deref().unwrap_or(declared.name.as_ref())));
        if let Some(path) = path.filter(|path| declared.file.is_some() || path.exists()) {
            own.load(&path).map_err(|why| format!("cannot load {}: {why}", path.display()))?;
        } else if let Some(unused) =
            folder.map(|folder| folder.join(LOOKUP_TABLES)).filter(|path| path.exists())
        {
            return Err(format!(
                "{} has saved rows; name this server's as its `file`",
                unused.display()
            ));
        }
        Ok(own)
    }

    fn load(&mut self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let Variable::Rows(rows) = saved::read_rows(saved::open(path)?)? else { return Ok(()) };
        let (ids, values) = (rows.ids(), rows.values().as_slice::<f32>()?);
        check_ids(ids, self.height)?;
        if values.len() != ids.len() * self.width
            || rowferry_kernels::dedupe(ids).0.len() < ids.len()
        {
            return Err(
                format!("it must have one row of {} for each distinct id", self.width).into()
            );
        }
        Ok(self.table.set(ids, values)?)
    }

    pub(super) fn rows(&self, ids: &[u64]) -> Vec<f32> {
        self.table.read(ids)
    }

    pub(super) fn update(&mut self, terms: &[Gradient], factor: f32) -> io::Result<()> {
        let gradient = Gradient::sum(terms, factor, self.height, self.width);
        let ids = gradient.ids.as_deref().unwrap_or_default();
        self.table.update(&self.optimizer, std::iter::once((ids, &*gradient.values)))
    }

    /// Writes the rows, and after them spare ones, from which Paddle takes the rows of new ids.
    pub(super) fn save(&self, path: &Path) -> io::Result<()> {
        let (mut ids, mut cursor) = (Vec::new(), Some(0));
        while let Some((page, _, next)) = cursor.map(|cursor| self.table.scan(cursor)) {
            ids.extend(page);
            cursor = (next != 0).then_some(next);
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
                .try_for_each(|ids| out.write_all(bytemuck::cast_slice(&self.rows(ids))))
        })
    }
}
