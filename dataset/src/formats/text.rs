//! A file's bytes as UTF-8.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use super::container::Bytes;
use crate::columns::Columns;
use crate::error::Problem;
use crate::limits::MAX_ROW_BYTES;

const READ_BYTES: usize = 1 << 16;

pub(crate) struct Text {
    bytes: Bytes,
    encoding: &'static Encoding,
    /// Without one the bytes pass as they are, because models of version 1 have hashed them so.
    decoder: Option<Decoder>,
    raw: Vec<u8>,
    undecoded: Range<usize>,
    at_end: bool,
    is_finished: bool,
    /// It is given once the text before it has been, and again each time after that.
    failure: Option<Failure>,
    /// The length of the byte-order mark.
    pub(super) start: u64,
}

enum Failure {
    Invalid,
    Io(io::Error),
}

impl Text {
    pub(crate) fn new(bytes: Bytes, columns: &Columns) -> Text {
        let mut text = Text {
            bytes,
            encoding: columns.flags.encoding.unwrap_or(UTF_8),
            decoder: None,
            raw: vec![0; READ_BYTES],
            undecoded: 0..0,
            at_end: false,
            is_finished: false,
            failure: None,
            start: 0,
        };
        text.read_raw();
        if let Some((encoding, length)) = Encoding::for_bom(&text.raw[text.undecoded.clone()]) {
            text.encoding = encoding;
            text.undecoded.start = length;
            text.start = length as u64;
        }
        if text.encoding != UTF_8 || !columns.is_version_1() {
            text.decoder = Some(text.encoding.new_decoder_without_bom_handling());
        }
        text
    }

    fn read_raw(&mut self) {
        let stream: &mut dyn Read = match &mut self.bytes {
            Bytes::Plain(file) => file,
            Bytes::Compressed { stream, .. } => stream,
        };
        match stream.read(&mut self.raw) {
            Ok(read) => {
                self.undecoded = 0..read;
                self.at_end = read == 0;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => self.failure = Some(Failure::Io(error)),
        }
    }

    /// Gives 0 at the end. `out` has room for a character at least.
    pub(super) fn read(&mut self, out: &mut [u8]) -> Result<usize, Problem> {
        while !self.is_finished {
            if let Some(failure) = &self.failure {
                return Err(self.problem(failure));
            }
            if self.undecoded.is_empty() && !self.at_end {
                self.read_raw();
            } else if let written @ 1.. = self.decode(out) {
                return Ok(written);
            }
        }
        Ok(0)
    }

    fn decode(&mut self, out: &mut [u8]) -> usize {
        let raw = &self.raw[self.undecoded.clone()];
        let (result, read, written) = match &mut self.decoder {
            Some(decoder) => decoder.decode_to_utf8_without_replacement(raw, out, self.at_end),
            None => {
                let length = raw.len().min(out.len());
                out[..length].copy_from_slice(&raw[..length]);
                (DecoderResult::InputEmpty, length, length)
            }
        };
        self.undecoded.start += read;
        match result {
            DecoderResult::Malformed(..) => self.failure = Some(Failure::Invalid),
            DecoderResult::InputEmpty => self.is_finished = self.at_end,
            DecoderResult::OutputFull => {}
        }
        written
    }

    fn problem(&self, failure: &Failure) -> Problem {
        match (failure, &self.bytes) {
            (Failure::Invalid, _) => Problem::Encoding { expected: self.encoding.name() },
            (Failure::Io(error), Bytes::Compressed { format, .. })
                if error.raw_os_error().is_none() =>
            {
                Problem::Damaged { format, why: error.to_string() }
            }
            (Failure::Io(error), _) => Problem::Io(io::Error::new(error.kind(), error.to_string())),
        }
    }

    /// Whether a place in the text is the same place in the file.
    pub(super) fn is_seekable(&self) -> bool {
        matches!(self.bytes, Bytes::Plain(_)) && self.encoding == UTF_8
    }

    /// The first place from `byte` on that follows a line feed, unless that is too far for a row.
    pub(super) fn line_start(&self, byte: u64) -> io::Result<Option<u64>> {
        let Bytes::Plain(file) = &self.bytes else { return Ok(None) };
        let mut block = [0; 4096];
        let mut at = byte - 1;
        while at <= byte + MAX_ROW_BYTES as u64
            && let read @ 1.. = file.read_at(&mut block, at)?
        {
            if let Some(found) = memchr::memchr(b'\n', &block[..read]) {
                return Ok(Some(at + found as u64 + 1));
            }
            at += read as u64;
        }
        Ok(None)
    }

    pub(super) fn seek(&mut self, byte: u64) -> io::Result<()> {
        if let Bytes::Plain(file) = &mut self.bytes {
            file.seek(SeekFrom::Start(byte))?;
        }
        if let Some(decoder) = &mut self.decoder {
            *decoder = self.encoding.new_decoder_without_bom_handling();
        }
        self.undecoded = 0..0;
        self.at_end = false;
        self.is_finished = false;
        self.failure = None;
        Ok(())
    }
}
