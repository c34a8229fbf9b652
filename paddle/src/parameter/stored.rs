//! One variable of a server, however it is stored.

use std::path::Path;

use parking_lot::{Mutex, RwLock};
use rowferry_serialization::bytes_of;
use rowferry_serialization::sendrecv::{VarType, VariableMessage};

use super::gradient::{Gradient, check_ids};
use super::lookup_table::LookupTable;
use super::slab::{Part, Slab};
use crate::config::{Config, Declaration, Form, Mode};
use crate::message::{MESSAGE_BYTES, floats};

enum Store {
    Slab(Slab),
    Distributed(Box<LookupTable>),
}

pub(crate) struct Parameter {
    shape: Vec<usize>,
    height: usize,
    width: usize,
    is_averaged: bool,
    store: RwLock<Store>,
    /// For a table in geo mode: a bit for each row that has changed since a trainer last asked.
    changes: Vec<Mutex<Vec<u64>>>,
}

impl Parameter {
    pub(crate) fn new(declared: &Declaration, config: &Config) -> Result<Self, String> {
        let optimizer = config.optimizer_of(declared)?;
        let folder = config.initial_values.as_deref();
        let store = if declared.is_distributed {
            Store::Distributed(LookupTable::new(declared, optimizer.lr(), folder)?.into())
        } else {
            let mut slab = Slab::new(declared, optimizer)?;
            slab.fill(declared, folder)?;
            Store::Slab(slab)
        };
        let height = declared.height();
        let width = declared.width();
        let notes_changes = config.mode == Mode::Geo && declared.gradient == Form::Rows;
        let readers = if notes_changes { config.trainers } else { 0 };
        Ok(Self {
            shape: declared.shape.clone(),
            height,
            width,
            is_averaged: declared.is_averaged(),
            store: RwLock::new(store),
            changes: (0..readers).map(|_| Mutex::new(vec![0; height.div_ceil(64)])).collect(),
        })
    }

    /// The names under which it and its optimizer's state can be read.
    pub(crate) fn parts(&self, name: &str) -> Vec<(String, Part)> {
        match &*self.store.read() {
            Store::Slab(slab) => slab.parts(name),
            Store::Distributed(_) => vec![(name.to_owned(), Part::Columns(0))],
        }
    }

    fn check_fits_a_message(&self, rows: usize) -> Result<(), String> {
        if rows.saturating_mul(4 * self.width + 8) >= MESSAGE_BYTES {
            return Err(format!("{rows} rows are over the 2 GiB of a message; use more servers"));
        }
        Ok(())
    }

    pub(crate) fn whole(&self, part: Part) -> Result<VariableMessage, String> {
        let Store::Slab(slab) = &*self.store.read() else {
            let why = "a distributed table cannot be read whole; prefetch or checkpoint it";
            return Err(why.to_owned());
        };
        self.check_fits_a_message(self.height)?;
        Ok(floats(if let Part::Power(_) = part { &[1] } else { &self.shape }, slab.whole(part)))
    }

    /// A dense tensor with a row for each id.
    pub(crate) fn rows(&self, ids: &[u64]) -> Result<VariableMessage, String> {
        check_ids(ids, self.height).and(self.check_fits_a_message(ids.len()))?;
        let values = match &*self.store.read() {
            Store::Slab(slab) => slab.rows(ids),
            Store::Distributed(table) => table.rows(ids).map_err(|why| why.to_string())?,
        };
        Ok(floats(&[ids.len(), self.width], values))
    }

    pub(crate) fn selected_rows(&self, ids: Vec<u64>) -> Result<VariableMessage, String> {
        let values = self.rows(&ids)?;
        Ok(VariableMessage {
            r#type: VarType::SelectedRows.into(),
            slr_height: self.height as i64,
            rows: bytes_of(ids),
            ..values
        })
    }

    /// The ids that have changed since `trainer` last asked, if changes are noted for it.
    pub(crate) fn take_changes(&self, trainer: usize) -> Option<Vec<u64>> {
        let mut ids = Vec::new();
        for (at, word) in self.changes.get(trainer)?.lock().iter_mut().enumerate() {
            while *word != 0 {
                ids.push(64 * at as u64 + u64::from(word.trailing_zeros()));
                *word &= *word - 1;
            }
        }
        Some(ids)
    }

    pub(crate) fn check_gradient(&self, message: VariableMessage) -> Result<Gradient, String> {
        let gradient = Gradient::new(message, self.height, self.width)?;
        if gradient.ids.is_none() && matches!(*self.store.read(), Store::Distributed(_)) {
            return Err("it is dense, but a distributed table takes only SelectedRows".to_owned());
        }
        Ok(gradient)
    }

    /// One step with the gradients of a round in which so many `trainers` took part.
    pub(crate) fn update(&self, terms: &[Gradient], trainers: usize) -> Result<(), String> {
        let factor = if self.is_averaged { 1.0 / trainers as f32 } else { 1.0 };
        match &mut *self.store.write() {
            Store::Slab(slab) => slab.update(terms, factor),
            Store::Distributed(table) => {
                table.update(terms, factor).map_err(|why| why.to_string())?
            }
        }
        for changes in &self.changes {
            let mut bits = changes.lock();
            for row in terms.iter().flat_map(|term| term.slots(self.height)) {
                bits[row as usize / 64] |= 1 << (row % 64);
            }
        }
        Ok(())
    }

    pub(crate) fn save(&self, path: &Path) -> std::io::Result<()> {
        match &*self.store.read() {
            Store::Distributed(table) => table.save(path),
            Store::Slab(_) => Err(std::io::Error::other("only a distributed table saves itself")),
        }
    }
}
