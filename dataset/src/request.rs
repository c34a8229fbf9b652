//! The rows of a request to score: `{"rows": [{…}, …], "shared": {…}}`. Its values are read as those
//! of JSON Lines are. Unlike a file, it must name every column, so that a typo cannot pass for a null.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::Deserializer;
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::batching::{Batch, BatchBuilder, EncodedRows, RowDecoder, RowShape};
use crate::columns::{Columns, DecimalMark, Dialect, normalize};
use crate::error::{Problem, list, quote};
use crate::files::{Encoder, Run, runs};
use crate::formats::json_lines::{Borrowed, replace_special_numbers, scalar, write_value};
use crate::formats::{CellWriter, libsvm};
use crate::header::has_libsvm_fields;

const MAX_ROWS: usize = 1 << 14;
/// These count what is shared once for each row.
const MAX_IDS: usize = 1 << 22;
const MAX_CELL_BYTES: usize = 32 << 20;
/// The one column of a model of libSVM files.
const FEATURES: &str = "features";
const FORM: &str = r#"send {"rows": [{"COLUMN": VALUE, …}, …]}"#;

#[derive(Debug, thiserror::Error)]
pub enum BadRequest {
    #[error("{0}")]
    Invalid(String),
    #[error("the request has more than {0}; send its rows in several")]
    TooLarge(String),
}

pub struct RequestReader {
    columns: Columns,
    /// The columns that each row must have.
    names: Vec<String>,
    /// Their places by normalized name. The label and the like are known, and have none.
    places: HashMap<String, Option<usize>>,
    runs: Vec<Run>,
    is_libsvm: bool,
}

impl RequestReader {
    pub fn new(columns: &Columns) -> Self {
        let is_libsvm = has_libsvm_fields(columns);
        let names: Vec<String> = match is_libsvm {
            true => vec![FEATURES.to_owned()],
            false => columns.fields.iter().map(|field| field.name().to_owned()).collect(),
        };
        let unread = columns.label.iter().chain(&columns.weight).chain(&columns.drop);
        let read = names.iter().zip((0..).map(Some));
        let places = unread.map(|name| (name, None)).chain(read);
        Self {
            places: places.map(|(name, place)| (normalize(name), place)).collect(),
            runs: runs(&columns.fields, &Vec::from_iter(0..columns.fields.len())),
            columns: columns.clone(),
            names,
            is_libsvm,
        }
    }

    /// The columns that each row must have.
    pub fn columns(&self) -> &[String] {
        &self.names
    }

    /// Whether a row is a line of libSVM's features.
    pub fn is_libsvm(&self) -> bool {
        self.is_libsvm
    }

    pub fn read(&self, body: &[u8]) -> Result<Batch, BadRequest> {
        let not_json =
            |why| BadRequest::Invalid(format!("the body is not a request: {why}; {FORM}"));
        let text = str::from_utf8(body).map_err(|why| not_json(why.to_string()))?;
        let text = text.trim_start_matches('\u{feff}');
        let why = match self.parse(text)? {
            Ok(parsed) => return self.encode(&parsed),
            Err(why) => why,
        };
        // Python writes `NaN`, which JSON lacks.
        let mut mended = Vec::new();
        replace_special_numbers(text.as_bytes(), &mut mended);
        match self.parse(&String::from_utf8_lossy(&mended))? {
            Ok(parsed) => self.encode(&parsed),
            Err(_) => Err(not_json(why.to_string())),
        }
    }

    fn parse<'a>(&'a self, text: &'a str) -> Result<serde_json::Result<Parsed<'a>>, BadRequest> {
        let mut parsed =
            Parsed { reader: self, rows: None, shared: None, last_keys: Vec::new(), refusal: None };
        let mut json = serde_json::Deserializer::from_str(text);
        let outcome = json.deserialize_map(&mut parsed).and_then(|()| json.end());
        match parsed.refusal.take() {
            Some(refusal) => Err(refusal),
            None => Ok(outcome.map(|()| parsed)),
        }
    }

    fn encode(&self, parsed: &Parsed) -> Result<Batch, BadRequest> {
        let columns = &self.columns;
        let no_rows = || BadRequest::Invalid(format!("the body has no \"rows\"; {FORM}"));
        let values = parsed.rows.as_ref().ok_or_else(no_rows)?;
        let decimal_mark = DecimalMark::of_typed_data(columns.decimal_comma);
        let dialect = Dialect { decimal_mark, date_order: columns.date_order };
        let encoder = Encoder { fields: &columns.fields, runs: &self.runs, dialect };
        let is_version_1 = columns.is_version_1();
        let shape = RowShape::of(columns);
        let decoder = RowDecoder::new(columns);
        let mut examples = BatchBuilder::new(columns);
        examples.reset(values.len() / self.names.len());
        let mut encoded = EncodedRows::default();
        let mut cells = CellWriter::default();
        let (mut ids, mut bytes) = (0, 0);
        for (row, values) in values.chunks(self.names.len()).enumerate() {
            let fail = |column: usize, why: &dyn fmt::Display| {
                let name = quote(&self.names[column.min(self.names.len() - 1)]);
                BadRequest::Invalid(format!("rows[{row}], column {name}: {why}"))
            };
            cells.start_row();
            for (column, &own) in values.iter().enumerate() {
                let value = match (own, parsed.shared.as_ref().and_then(|shared| shared[column])) {
                    (Some(value), None) | (None, Some(value)) => value,
                    (None, None) => {
                        return Err(fail(column, &"it is missing; send null for no value"));
                    }
                    _ => return Err(fail(column, &"\"shared\" has it too; keep one of them")),
                };
                bytes += value.get().len();
                self.write(value, is_version_1, &mut cells)
                    .map_err(|why| fail(column, &why.without_flags()))?;
            }
            encoded.clear();
            let outcome = encoder.encode(cells.cells(), false, 1.0, &mut encoded);
            outcome.map_err(|(column, why)| fail(column, &why.without_flags()))?;
            ids += columns.fields.len() + encoded.members.len();
            if ids > MAX_IDS || bytes > MAX_CELL_BYTES {
                return Err(too_many_values());
            }
            decoder.decode(encoded.last(shape), &mut examples);
        }
        Ok(examples.into_batch())
    }

    fn write(
        &self,
        value: &RawValue,
        is_version_1: bool,
        cells: &mut CellWriter,
    ) -> Result<(), Problem> {
        if self.is_libsvm {
            let line = scalar(value)?;
            let slots = self.columns.single_fields();
            return libsvm::write_features(
                libsvm::words(line.as_bytes()),
                slots,
                is_version_1,
                cells,
            );
        }
        write_value(value, is_version_1, cells).map(|()| cells.end_cell())
    }
}

fn too_many_values() -> BadRequest {
    BadRequest::TooLarge(format!(
        "{MAX_IDS} values or {} MiB of them, with \"shared\" counted for each row",
        MAX_CELL_BYTES >> 20
    ))
}

/// For each row, a value or none for each column.
type Values<'a> = Vec<Option<&'a RawValue>>;

struct Parsed<'a> {
    reader: &'a RequestReader,
    rows: Option<Values<'a>>,
    shared: Option<Values<'a>>,
    /// The keys of the last object with their places. They nearly always come in one order.
    last_keys: Vec<(Cow<'a, str>, Option<usize>)>,
    /// Why parsing was ended, where the JSON is sound.
    refusal: Option<BadRequest>,
}

impl Parsed<'_> {
    fn refuse<E: de::Error>(&mut self, refusal: BadRequest) -> E {
        self.refusal = Some(refusal);
        E::custom("refused")
    }
}

impl<'a> Visitor<'a> for &mut Parsed<'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        while let Some(Borrowed(key)) = map.next_key()? {
            let mut values = Values::new();
            match &*key {
                "rows" if self.rows.is_none() => {
                    map.next_value_seed(Rows(self, &mut values))?;
                    self.rows = Some(values);
                }
                "shared" if self.shared.is_none() => {
                    map.next_value_seed(Object { parsed: self, values: &mut values, row: None })?;
                    self.shared = Some(values);
                }
                _ => {
                    let why = format!(
                        "the body has {}, but takes only one \"rows\" and one \"shared\"; {FORM}",
                        quote(&key)
                    );
                    return Err(self.refuse(BadRequest::Invalid(why)));
                }
            }
        }
        Ok(())
    }
}

struct Rows<'a, 'b>(&'b mut Parsed<'a>, &'b mut Values<'a>);

impl<'a> DeserializeSeed<'a> for Rows<'a, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'a> Visitor<'a> for Rows<'a, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of rows")
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut rows: S) -> Result<(), S::Error> {
        let Rows(parsed, values) = self;
        for row in 0..=MAX_ROWS {
            if rows.next_element_seed(Object { parsed, values, row: Some(row) })?.is_none() {
                return Ok(());
            }
            if values.len() > MAX_IDS {
                return Err(parsed.refuse(too_many_values()));
            }
        }
        Err(parsed.refuse(BadRequest::TooLarge(format!("{MAX_ROWS} rows"))))
    }
}

/// A row, or what is shared.
struct Object<'a, 'b> {
    parsed: &'b mut Parsed<'a>,
    values: &'b mut Values<'a>,
    row: Option<usize>,
}

impl<'a> DeserializeSeed<'a> for Object<'a, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<(), D::Error> {
        match self.row {
            Some(_) => deserializer.deserialize_map(self),
            None => deserializer.deserialize_any(self),
        }
    }
}

impl<'a> Visitor<'a> for Object<'a, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with a value for each column")
    }

    /// Many clients write null for a `shared` that they do not use.
    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.values.resize(self.parsed.reader.names.len(), None);
        Ok(())
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
        let Object { parsed, values, row } = self;
        let RequestReader { names, places, .. } = parsed.reader;
        let fail = |key: &str, why: &str| {
            let object = row.map_or("\"shared\"".to_owned(), |row| format!("rows[{row}]"));
            BadRequest::Invalid(format!("{object}, column {}: {why}", quote(key)))
        };
        let start = values.len();
        values.resize(start + names.len(), None);
        let mut count = 0;
        while let Some((Borrowed(key), value)) = map.next_entry()? {
            if parsed.last_keys.get(count).is_none_or(|(last, _)| *last != key) {
                let Some(&place) = places.get(&normalize(&key)) else {
                    let why = format!("the model has no such column; it reads {}", list(names));
                    return Err(parsed.refuse(fail(&key, &why)));
                };
                parsed.last_keys.truncate(count);
                parsed.last_keys.push((key, place));
            }
            if let Some(place) = parsed.last_keys[count].1
                && values[start + place].replace(value).is_some()
            {
                return Err(parsed.refuse(fail(&names[place], "it is given twice; keep one")));
            }
            count += 1;
        }
        Ok(())
    }
}
