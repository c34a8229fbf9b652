//! The checksum by which the first release's checkpoints know their data. It is of the rows' text
//! and cannot be shared out, so it takes a pass of its own when such a run is resumed.

use xxhash_rust::xxh3::xxh3_64;

use super::readers::Readers;
use crate::batching::EncodedRows;
use crate::columns::{Columns, Purpose};
use crate::error::DataError;
use crate::files::{DataFile, FileLayout, Input, RowBuffer};
use crate::formats::Cells;
use crate::header::Format;

pub(super) fn of_version_1(
    readers: &Readers,
    inputs: &[Input],
    columns: &Columns,
) -> Result<u64, DataError> {
    let mut hash = 0u64;
    let mut add = |bytes: &[u8]| {
        hash = xxh3_64(bytes) ^ hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
    };
    let skips = columns.flags.skips_bad_rows;
    let wanted = if skips { FileLayout::wanted } else { FileLayout::targets };
    let mut buffer = RowBuffer::default();
    let mut encoded = EncodedRows::default();
    for input in inputs {
        let (file, mut rows) = DataFile::open_columns(input, columns, Purpose::Train, wanted)?;
        let format = &file.layout.header.format;
        while let Some(record) = rows.next().transpose() {
            readers.tick()?;
            let result = record.and_then(|record| {
                let cells = file.cells(&record, &mut buffer);
                if skips {
                    encoded.clear();
                    file.encode(record.line, cells, &mut encoded)?;
                }
                // libSVM had no cell for the weight.
                let width = cells.len() - usize::from(matches!(format, Format::LibSvm { .. }));
                add(Cells { starts: &cells.starts[..=width], ..cells }.row());
                Ok(())
            });
            match result {
                Err(error) if file.may_skip(&error) => {}
                result => result?,
            }
        }
        if let Format::Parquet { .. } = format {
            add(&input.bytes.to_le_bytes());
        }
    }
    Ok(hash)
}
