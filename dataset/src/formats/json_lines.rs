//! JSON Lines: an object on each line, whose keys are the columns. A key that is left out is null.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::cells::{CellWriter, Record};
use super::delimited::Records;
use crate::columns::normalize;
use crate::error::{DataError, Problem};

/// An object's keys and values, in their order. Numbers keep their digits.
pub(crate) struct Entries<'a>(pub(crate) Vec<(Borrowed<'a>, &'a RawValue)>);

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
pub(crate) struct Borrowed<'a>(#[serde(borrow)] pub(crate) Cow<'a, str>);

impl<'a> Entries<'a> {
    /// Python writes `NaN` and `Infinity`, which JSON lacks. Such a line is rewritten in `buffer`.
    pub(crate) fn parse(line: &'a [u8], buffer: &'a mut Vec<u8>) -> serde_json::Result<Self> {
        serde_json::from_slice(line).or_else(|why| {
            replace_special_numbers(line, buffer);
            serde_json::from_slice(buffer).map_err(|_| why)
        })
    }
}

pub(crate) fn replace_special_numbers(mut line: &[u8], out: &mut Vec<u8>) {
    const SPECIAL: [(&str, &str); 3] =
        [("NaN", "null"), ("Infinity", "\"inf\""), ("-Infinity", "\"-inf\"")];
    out.clear();
    let mut is_in_string = false;
    while let Some(&byte) = line.first() {
        let special =
            SPECIAL.iter().find(|(word, _)| !is_in_string && line.starts_with(word.as_bytes()));
        if let Some((word, replacement)) = special {
            out.extend(replacement.bytes());
            line = &line[word.len()..];
            continue;
        }
        is_in_string ^= byte == b'"';
        let (taken, rest) = line.split_at(line.len().min(if byte == b'\\' { 2 } else { 1 }));
        out.extend(taken);
        line = rest;
    }
}

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

pub(crate) struct Objects<'a> {
    pub(super) records: Records<'a>,
    names: Vec<String>,
    by_name: HashMap<String, usize>,
    /// In training, the normalized keys that may turn up besides the names. Otherwise any may.
    allowed: Option<Vec<String>>,
    is_version_1: bool,
    wanted: Vec<bool>,
    cells: CellWriter,
}

impl<'a> Objects<'a> {
    pub(crate) fn new(
        records: Records<'a>,
        names: Vec<String>,
        allowed: Option<Vec<String>>,
        is_version_1: bool,
    ) -> Self {
        let by_name = names.iter().map(|name| normalize(name)).zip(0..).collect();
        let wanted = vec![true; names.len()];
        let cells = CellWriter::default();
        Objects { records, names, by_name, allowed, is_version_1, wanted, cells }
    }

    pub(super) fn select(&mut self, wanted: &[bool]) {
        self.wanted = wanted[..self.names.len()].to_vec();
    }

    pub(super) fn next(&mut self) -> Result<Option<Record<'_>>, DataError> {
        let path = self.records.path;
        let Some(record) = self.records.next()? else { return Ok(None) };
        let fail = |problem: Problem| problem.in_file(path).at_line(record.line);
        let mut buffer = Vec::new();
        let entries = Entries::parse(record.text(), &mut buffer).map_err(|why| fail(bad(why)))?;
        let mut values = vec![None; self.names.len()];
        let mut next = 0;
        for (Borrowed(key), value) in entries.0 {
            // Keys nearly always come in one order.
            let column = match self.names.get(next) {
                Some(name) if *name == key => Some(next),
                _ => self.by_name.get(&normalize(&key)).copied(),
            };
            if let Some(column) = column {
                values[column] = Some(value);
                next = column + 1;
            } else if let Some(allowed) = &self.allowed
                && value.get() != "null"
                && !allowed.contains(&normalize(&key))
            {
                return Err(fail(Problem::LateKey { key: key.into_owned() }));
            }
        }
        self.cells.start_row();
        for (column, value) in values.into_iter().enumerate() {
            if let Some(value) = value.filter(|_| self.wanted[column]) {
                write_value(value, self.is_version_1, &mut self.cells)
                    .map_err(|problem| fail(problem).at_column(column, &self.names[column]))?;
            }
            self.cells.end_cell();
        }
        Ok(Some(self.cells.record(record.line)))
    }
}

fn bad(why: serde_json::Error) -> Problem {
    Problem::BadJson { why: why.to_string().replace(" at line 1 column ", " at character ") }
}

pub(crate) fn write_value(
    value: &RawValue,
    is_version_1: bool,
    out: &mut CellWriter,
) -> Result<(), Problem> {
    if value.get().starts_with('[') {
        let members: Vec<&RawValue> = serde_json::from_str(value.get()).map_err(bad)?;
        let members: Vec<Cow<str>> = members.into_iter().map(scalar).collect::<Result<_, _>>()?;
        out.write_list(members.iter().map(|member| member.as_bytes()), is_version_1);
    } else {
        out.text.extend(scalar(value)?.as_bytes());
    }
    Ok(())
}

/// As pandas would write it in CSV.
pub(crate) fn scalar(value: &RawValue) -> Result<Cow<'_, str>, Problem> {
    match value.get() {
        "null" => Ok("".into()),
        "true" => Ok("True".into()),
        "false" => Ok("False".into()),
        raw if raw.starts_with(['{', '[']) => Err(Problem::Nested),
        raw if raw.starts_with('"') && !raw.bytes().any(|byte| byte == b'\\') => {
            Ok(raw[1..raw.len() - 1].into())
        }
        raw if raw.starts_with('"') => Ok(serde_json::from_str::<Borrowed>(raw).map_err(bad)?.0),
        number => Ok(number.into()),
    }
}
