//! What can be wrong with the input, and what to do about it.

use std::io;

use crate::limits::{MAX_COLUMNS, MAX_ROW_BYTES, MAX_WEIGHT};

/// The kinds of bad input. Each message ends with the way out.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("no training file was given; name one, or try --demo")]
    NoFiles,
    #[error("cannot read it: {0}; check the path and its permissions")]
    Io(io::Error),
    #[error(
        "the folder has no files, besides any that are empty or whose names start with . or _; check the path"
    )]
    EmptyFolder,
    #[error("no file matches this pattern; check it")]
    NoMatch,
    #[error("this is a device or a socket; give a file, a folder or a pipe")]
    NotAFile,
    #[error(
        "this is a pipe, which is read only if it is named itself; name it, or move it out of the folder"
    )]
    PipeInFolder,
    #[error("it is named twice, but can be read only once; save one part to a file")]
    PipeTwice,
    #[error("nothing has come through this pipe for {0} s; check the program that writes to it")]
    SilentPipe(u64),
    #[error(
        "a pipe can be read only once, so a restart would find no rows; drop --max-restarts, or save the data to a file"
    )]
    PipeWithRestarts,
    #[error(
        "the file changed while it was being read, or differs between hosts; use a copy that nothing writes to"
    )]
    Changed,
    #[error("this is {format}, which rowferry does not read; {way_out}")]
    Unsupported { format: &'static str, way_out: &'static str },
    #[error(
        "this is {format} table, whose folder also holds the files of deleted and rewritten rows; \
         export the table to plain Parquet, or link its current files into another folder"
    )]
    Lakehouse { format: &'static str },
    #[error(
        "cannot keep the parsed rows in this folder: {0}; they take about 8 bytes a cell, so make \
         room, or name another folder with --scratch"
    )]
    Scratch(io::Error),
    #[error("the hosts have read different rows; give each of them the same files")]
    HostsDiffer,
    /// The message of another worker's error.
    #[error("{0}")]
    Elsewhere(String),
    #[error("the {format} data is cut short or damaged ({why}); copy or write the file again")]
    Damaged { format: &'static str, why: String },
    #[error("the column holds records, maps or lists of lists; flatten it, or --drop it")]
    Nested,
    #[error(
        "the file has no header, and where training had the label, this line has none: {}; name its \
         columns with --columns",
        list(.cells)
    )]
    LabelExpected { cells: Vec<String> },
    #[error("{0}; all of the first rows are bad, so they are not skipped")]
    AllBad(String),
    #[error(
        "this is not UTF-8 text (it has zero bytes); pass --encoding utf-16le if it is that, or \
         unpack it if it is an archive, or save it as UTF-8"
    )]
    NotText,
    #[error(
        "this is not valid {expected}; name the file's encoding with --encoding, such as windows-1252"
    )]
    Encoding { expected: &'static str },
    #[error("the file is empty; check the step that wrote it")]
    Empty,
    #[error("the file has a header but no rows; check the step that wrote it")]
    NoRows,
    #[error("the row is longer than the limit of {MAX_ROW_BYTES} bytes; check its line endings")]
    RowTooLong,
    #[error(
        "a quote opens here and is not closed; close it, or quote the cell and double the quotes \
         inside it"
    )]
    UnclosedQuote,
    #[error("the header has {found} columns and the limit is {MAX_COLUMNS}; remove some")]
    TooManyColumns { found: usize },
    #[error(
        "the row has {found} cells where {expected} were expected; give it one cell for each \
         column, and quote any cell that contains {separator:?}"
    )]
    Width { found: usize, expected: usize, separator: char },
    #[error(
        "without --label the file must have Criteo's {expected} columns and no header, but \
         this line has {}: {}; name the column to predict with --label, and if this is no header, \
         all columns with --columns",
        .cells.len(), list(.cells)
    )]
    NotCriteo { expected: usize, cells: Vec<String> },
    #[error(
        "--columns gives {names} names, but this line has {}: {}; give one name for each cell, and \
         --sep if the separator is an unusual one",
        .cells.len(), list(.cells)
    )]
    NamesDoNotFit { names: usize, cells: Vec<String> },
    #[error(
        "{flag} names {}, but the columns are {}; use one of those, or pass --columns if the file \
         has no header, or --sep if its separator is an unusual one",
        quote(.name), list(.columns)
    )]
    UnknownColumn { flag: &'static str, name: String, columns: Vec<String> },
    #[error("column {first} has the same name (letter case is ignored); rename one of them")]
    DuplicateColumn { first: usize },
    #[error("{} is named by both {first} and {second}; take it out of one", quote(.name))]
    ConflictingFlags { name: String, first: &'static str, second: &'static str },
    #[error("{flag} names {}, but the model was trained to read it otherwise; take it out of {flag}", quote(.name))]
    NotAsTrained { flag: &'static str, name: String },
    #[error(
        "the model reads the column {}, but this file has {}; add it, or pass --columns if the file \
         has no header, or train with it in --drop",
        quote(.name), list(.columns)
    )]
    MissingColumn { name: String, columns: Vec<String> },
    #[error("--allow-unseen names {}, but the model reads {}; use one of those", quote(.name), list(.columns))]
    NotInModel { name: String, columns: Vec<String> },
    #[error("{0}")]
    MostlyUnknown(String),
    #[error("the model, which has the first file's columns, has no such column; --drop it")]
    ExtraColumn,
    #[error("no column is left to learn from besides the label; add one, or --drop fewer")]
    NoFields,
    #[error(
        "the label {} is not one of 1/0, 1/-1, yes/no or true/false; correct it, or list the \
         labels that mean 1 with --positive (if this line is a header, pass --label)",
        quote(.text)
    )]
    BadLabel { text: String },
    #[error(
        "no training row has a label in --positive {}; the first labels are {}",
        list(.positive), list(.seen)
    )]
    PositiveNeverMatches { positive: Vec<String>, seen: Vec<String> },
    #[error(
        "{} is not a number; write it like -1234.5, with no unit or thousands separator, \
         or leave the cell empty; --decimal-comma reads -1234,5 instead, and --decimal-comma=false undoes that; \
         if the column holds no numbers, train with it in --ids",
        quote(.text)
    )]
    BadNumber { text: String },
    #[error("{} is not a date; write it like 2024-01-31 or 2024-01-31 13:05:00, as pandas does in JSON with date_format=\"iso\", or check --date-order", quote(.text))]
    BadDate { text: String },
    #[error(
        "the date {} may have its day or its month first; say which with --date-order dmy or --date-order mdy",
        quote(.text)
    )]
    AmbiguousDate { text: String },
    #[error("numpy has left out the middle of the list {}; write it as a Python list, or to Parquet", quote(.text))]
    ShortenedList { text: String },
    #[error("the line is no JSON object ({why}); put one whole object on each line")]
    BadJson { why: String },
    #[error(
        "the key {} is none of the model's columns, which come from the first rows; name it in \
         --columns to learn from it, or in --drop",
        quote(.key)
    )]
    LateKey { key: String },
    #[error("the line starts with the feature {}, and has no label; give it one", quote(.text))]
    NoLabel { text: String },
    #[error(
        "{} may be a label with its weight, or the first feature of a line that has no label; \
         give every line a label, or pass --line-start label:weight or --line-start feature",
        quote(.text)
    )]
    LabelOrFeature { text: String },
    #[error("the weight {} is not a number from 0 to {MAX_WEIGHT:e}; correct it", quote(.text))]
    BadWeight { text: String },
    #[error("{} is not a feature; write it as INDEX:VALUE, like 17:0.5", quote(.text))]
    BadFeature { text: String },
}

impl Problem {
    /// For those who send rows to a model, and have no flags.
    pub(crate) fn without_flags(&self) -> String {
        match self {
            Problem::BadNumber { text } => {
                format!("{} is not a number; send a number or null", quote(text))
            }
            Problem::BadDate { text } | Problem::AmbiguousDate { text } => {
                format!(
                    "{} is not a date that the model can read; write it like 2024-01-31 or 2024-01-31 13:05:00",
                    quote(text)
                )
            }
            Problem::Nested => {
                "it holds an object or a list of lists; send one value, or a flat list".to_owned()
            }
            other => other.to_string(),
        }
    }
}

/// Users' text, escaped and shortened so that it cannot flood or steer a terminal.
pub(crate) fn quote(text: &str) -> String {
    const SHOWN_CHARS: usize = 40;
    match text.char_indices().nth(SHOWN_CHARS) {
        Some((cut, _)) => format!("{:?}…", &text[..cut]),
        None => format!("{text:?}"),
    }
}

pub(crate) fn list(texts: &[String]) -> String {
    const SHOWN_ITEMS: usize = 24;
    let shown: Vec<String> = texts.iter().take(SHOWN_ITEMS).map(|text| quote(text)).collect();
    match texts.len() - shown.len() {
        0 => shown.join(", "),
        hidden => format!("{} and {hidden} more", shown.join(", ")),
    }
}
