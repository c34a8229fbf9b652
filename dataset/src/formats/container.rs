//! Opens a file, and tells by its first bytes what holds its rows. Its name has no say.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use flate2::bufread::GzDecoder;

use crate::error::Problem;

/// The largest that `zstd --long` makes. Only a file that needs it takes that much memory.
const ZSTD_WINDOW_LOG: u32 = 31;

pub(crate) enum Container {
    Parquet(File),
    Text(Bytes),
}

pub(crate) enum Bytes {
    Plain(File),
    Compressed { format: &'static str, stream: Box<dyn Read + Send> },
}

pub(crate) fn open(path: &Path) -> Result<Container, Problem> {
    const UNPACK: &str = "unpack it, or pipe it in as -; gzip and zstd are read as they are";
    const CONVERT: &str = "write it as Parquet or CSV";
    let file = File::open(path).map_err(Problem::Io)?;
    let mut magic = [0; 10];
    let length = file.read_at(&mut magic, 0).map_err(Problem::Io)?;
    let compressed = |format, stream| Ok(Container::Text(Bytes::Compressed { format, stream }));
    let refuse = |format, way_out| Err(Problem::Unsupported { format, way_out });
    match &magic[..length] {
        [b'P', b'A', b'R', b'1', ..] => Ok(Container::Parquet(file)),
        [0x1f, 0x8b, ..] => {
            compressed("gzip", Box::new(Gzip(Some(GzDecoder::new(BufReader::new(file))))))
        }
        // pzstd starts with a frame that is to be skipped.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut stream = zstd::Decoder::new(file).map_err(Problem::Io)?;
            stream.window_log_max(ZSTD_WINDOW_LOG).map_err(Problem::Io)?;
            compressed("zstd", Box::new(stream))
        }
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => {
            refuse("a zip archive or a workbook", "unpack it, or save the sheet as CSV")
        }
        [0xd0, 0xcf, 0x11, 0xe0, ..] => refuse("a workbook", "save the sheet as CSV"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => refuse("an xz file", UNPACK),
        [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', ..] => refuse("a bz2 file", UNPACK),
        [0x04, 0x22, 0x4d, 0x18, ..] => refuse("an lz4 file", UNPACK),
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, ..] => {
            refuse("an Arrow or Feather file", CONVERT)
        }
        [b'O', b'b', b'j', 1, ..] => refuse("an Avro file", CONVERT),
        [b'O', b'R', b'C', ..] if ends_like_orc(&file) => refuse("an ORC file", CONVERT),
        _ => Ok(Container::Text(Bytes::Plain(file))),
    }
}

/// A header may start with `ORCID`.
fn ends_like_orc(file: &File) -> bool {
    let mut end = [0; 5];
    let start = file.metadata().map_or(0, |found| found.len().saturating_sub(5));
    file.read_exact_at(&mut end, start).is_ok() && end.starts_with(b"\x03ORC")
}

/// All members of a gzip file. Tape and `dd` pad it with zeros, which flate2 would refuse.
struct Gzip(Option<GzDecoder<BufReader<File>>>);

impl Read for Gzip {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while let Some(mut member) = self.0.take() {
            let read = member.read(out)?;
            if read > 0 {
                self.0 = Some(member);
                return Ok(read);
            }
            let mut rest = member.into_inner();
            while let zeros @ 1.. = rest.fill_buf()?.iter().take_while(|&&byte| byte == 0).count() {
                rest.consume(zeros);
            }
            if !rest.fill_buf()?.is_empty() {
                self.0 = Some(GzDecoder::new(rest));
            }
        }
        Ok(0)
    }
}
