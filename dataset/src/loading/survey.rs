//! Gathers the evidence on all columns of a new model, and gives each its type.

use serde::{Deserialize, Serialize};

use super::readers::Readers;
use crate::batching::EncodedRows;
use crate::columns::{Columns, Evidence, Field, FieldKind, Purpose, normalize};
use crate::error::{DataError, quote};
use crate::files::{DataFile, Input, RowBuffer};
use crate::formats::Cells;

/// These rows give a guess, which saves a second pass if it is right, and the share of fractions.
const SAMPLE_ROWS: usize = 8192;
const SAMPLE_BYTES: usize = 1 << 24;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Survey {
    /// In the first file's order.
    columns: Vec<Column>,
    /// For libSVM.
    has_index_0_or_1: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Column {
    /// It is text unless a flag or the format has given it a type.
    field: Field,
    is_ids: bool,
    evidence: Evidence,
}

impl Column {
    fn is_open(&self) -> bool {
        self.field.kind() == FieldKind::Text
    }

    /// One that has its type is watched only for an example.
    #[inline]
    fn is_settled(&self) -> bool {
        !self.is_open() && self.evidence.first().is_some()
    }
}

/// Where a file has the columns that still need watching, and their places in the survey.
pub(super) struct Watched {
    /// Those that any cell can change.
    open: Vec<[usize; 2]>,
    /// Those that are text, unless they are lists.
    text: Vec<[usize; 2]>,
}

impl Survey {
    /// Looks at the first rows. `resolved` has the fields in the first file's order.
    pub(super) fn of_first_rows(
        readers: &Readers,
        inputs: &[Input],
        resolved: &Columns,
    ) -> Result<Survey, DataError> {
        let ids: Vec<String> = resolved.flags.ids.iter().map(|name| normalize(name)).collect();
        let column = |field: &Field| Column {
            field: field.clone(),
            is_ids: ids.contains(&normalize(field.name())),
            evidence: Evidence::default(),
        };
        let mut survey = Survey {
            columns: resolved.fields.iter().map(column).collect(),
            has_index_0_or_1: resolved.libsvm.as_ref().map(|_| false),
        };
        let columns = survey.decide(resolved);
        let mut buffer = RowBuffer::default();
        let mut encoded = EncodedRows::default();
        let mut rows_left = SAMPLE_ROWS;
        let mut bytes = 0;
        for input in inputs {
            let (file, mut rows) = DataFile::open(input, &columns, Purpose::Train)?;
            let watched = survey.watch(&file);
            while let Some(record) = rows.next().transpose() {
                match record {
                    Ok(record) => {
                        let cells = file.cells(&record, &mut buffer);
                        bytes += cells.row().len();
                        encoded.clear();
                        if file.encode(record.line, cells, &mut encoded).is_ok() {
                            survey.observe(&file, &watched, cells);
                            for &[place, cell] in &watched.open {
                                survey.columns[place]
                                    .evidence
                                    .count_sampled(cells.get(cell), file.dialect);
                            }
                        }
                    }
                    Err(error) if error.affects_one_row() => {}
                    // The pass reports it, after any bad row before it.
                    Err(_) => return Ok(survey),
                }
                readers.tick()?;
                rows_left -= 1;
                if rows_left == 0 || bytes > SAMPLE_BYTES {
                    return Ok(survey);
                }
            }
        }
        Ok(survey)
    }

    pub(super) fn watch(&self, file: &DataFile) -> Watched {
        let mut watched = Watched { open: Vec::new(), text: Vec::new() };
        for (place, column) in self.columns.iter().enumerate() {
            let Some(cell) = file.layout.header.column(column.field.name()) else { continue };
            let evidence = &column.evidence;
            if column.is_settled() || evidence.has_many_lists() && !column.is_ids {
                continue;
            }
            let kind =
                if evidence.has_many_words() { &mut watched.text } else { &mut watched.open };
            kind.push([place, cell]);
        }
        watched
    }

    #[inline]
    pub(super) fn observe(&mut self, file: &DataFile, watched: &Watched, cells: Cells) {
        for &[place, cell] in &watched.open {
            let column = &mut self.columns[place];
            if !column.is_settled() {
                column.evidence.observe(cells.get(cell), file.dialect);
            }
        }
        if !cells.is_simple {
            for &[place, cell] in &watched.text {
                self.columns[place].evidence.observe(cells.get(cell), file.dialect);
            }
        }
        if let Some(found) = &mut self.has_index_0_or_1 {
            // Features are sorted, and these two are the lowest.
            *found |=
                matches!(cells.get(1), [b'0' | b'1', b':', value @ ..] if !value.contains(&b':'));
        }
    }

    /// Whether the type of this cell's column is only a guess.
    pub(super) fn is_guessed(&self, watched: &Watched, cell: usize) -> bool {
        let mut all = watched.open.iter().chain(&watched.text);
        all.any(|&[place, at]| at == cell && self.columns[place].is_open())
    }

    pub(super) fn merge(&mut self, later: Survey) {
        for (column, later) in self.columns.iter_mut().zip(later.columns) {
            column.evidence.merge(later.evidence);
        }
        self.has_index_0_or_1 = self.has_index_0_or_1.max(later.has_index_0_or_1);
    }

    /// `base`, with the fields that the evidence so far gives: the single ones, and then the lists.
    pub(super) fn decide(&self, base: &Columns) -> Columns {
        let decide = |column: &Column| {
            let Column { field, is_ids, evidence } = column;
            let mut field =
                if column.is_open() { evidence.decide(field, *is_ids) } else { field.clone() };
            field.set_example(evidence.first().map(str::to_owned));
            field
        };
        let mut columns =
            Columns { fields: self.columns.iter().map(decide).collect(), ..base.clone() };
        columns.fields.sort_by_key(|field| field.kind().is_list());
        if let Some(libsvm) = &mut columns.libsvm {
            libsvm.has_index_0_or_1 = self.has_index_0_or_1 == Some(true);
        }
        columns
    }

    /// About columns whose cells are not all of one type.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for Column { field, evidence, .. } in
            self.columns.iter().filter(|it| it.is_open() && !it.is_ids)
        {
            let field = evidence.decide(field, false);
            let name = quote(field.name());
            if !field.words().is_empty() {
                let words: Vec<String> = field.words().iter().map(|word| quote(word)).collect();
                warnings.push(format!(
                    "column {name} is of type {}, but also has {}, each of which gets an id of its own",
                    field.kind().name(),
                    words.join(", ")
                ));
            } else if let (FieldKind::Quantity, Some(number)) =
                (field.kind(), evidence.stray_fraction())
            {
                warnings.push(format!(
                    "column {name} is a quantity only because of a few values like {}; if it holds ids, \
                     correct those or name it in --ids",
                    quote(number)
                ));
            } else if let (FieldKind::Text, Some(number)) =
                (field.kind(), evidence.formatted_number())
            {
                warnings.push(format!(
                    "column {name} has few values, like {}, and is read as text; for numbers, write them \
                     with no unit or thousands separator, or pass --decimal-comma",
                    quote(number)
                ));
            }
        }
        warnings
    }
}
