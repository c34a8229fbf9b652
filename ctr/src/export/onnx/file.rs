//! Writes the table as three tensors, and the graph around them.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};
use rowferry::{Page, SavedTable};

use super::lookup::{Buckets, IDS, ROWS, STARTS};
use super::proto::{self, Entry, FLOAT, INT64, OperatorSet, Tensor};
use crate::error::{Error, Result};

pub(in crate::export) const MODEL_FILE: &str = "model.onnx";
pub(in crate::export) const DATA_FILE: &str = "model.onnx.data";
/// Protobuf reads no message of 2 GiB.
const LARGEST_MODEL: u64 = 2_000_000_000;
/// So that a runtime can map a tensor instead of reading it.
const ALIGNMENT: u64 = 1 << 16;
const IR_VERSION: i64 = 8;
const OPERATOR_SET: i64 = 18;

/// The table's tensors, each with its place in the data file.
pub(super) struct TableData {
    tensors: [(Tensor, Range<u64>); 3],
    pub buckets: Buckets,
}

impl TableData {
    pub(super) fn write(table: &SavedTable, folder: &Path) -> Result<TableData> {
        let path = folder.join(DATA_FILE);
        let count = table.rows() + 1;
        let bits = (count / 2).max(2).ilog2();
        let mut end = 0_u64;
        let mut tensor = |name: &str, data_type, dims: &[u64]| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + dims.iter().product::<u64>() * if data_type == FLOAT { 4 } else { 8 };
            let dims = dims.iter().map(|&size| size as i64).collect();
            (Tensor { dims, data_type, name: name.to_owned(), ..Tensor::default() }, start..end)
        };
        let tensors = [
            tensor(IDS, INT64, &[count]),
            tensor(ROWS, FLOAT, &[count, table.width() as u64]),
            tensor(STARTS, INT64, &[(1 << bits) + 1]),
        ];
        File::create(&path).and_then(|file| file.set_len(end)).map_err(Error::writing(&path))?;
        let open = |at: usize| {
            let mut file =
                File::options().write(true).open(&path).map_err(Error::writing(&path))?;
            file.seek(SeekFrom::Start(tensors[at].1.start)).map_err(Error::writing(&path))?;
            Ok::<_, Error>(BufWriter::new(file))
        };
        let mut writer = Writer {
            files: [open(0)?, open(1)?, open(2)?],
            buckets: Buckets { bits, longest: 1 },
            rows: 0,
            next_bucket: 0,
            last_start: 0,
        };
        for page in table.scan(false)? {
            writer.add(&page?).map_err(Error::writing(&path))?;
        }
        if writer.rows != table.rows() {
            return Err(Error::Refused(format!(
                "the checkpoint has {} rows, and says that it has {}; check it with `rowferry inspect`",
                writer.rows,
                table.rows()
            )));
        }
        Ok(TableData { buckets: writer.finish().map_err(Error::writing(&path))?, tensors })
    }
}

struct Writer {
    files: [BufWriter<File>; 3],
    buckets: Buckets,
    rows: u64,
    next_bucket: u64,
    last_start: u64,
}

impl Writer {
    fn add(&mut self, page: &Page) -> io::Result<()> {
        for id in &page.ids {
            self.start_buckets_up_to(id >> (u64::BITS - self.buckets.bits))?;
            self.rows += 1;
        }
        self.files[0].write_all(bytemuck::cast_slice(&page.ids))?;
        self.files[1].write_all(bytemuck::cast_slice(&page.values))
    }

    fn start_buckets_up_to(&mut self, bucket: u64) -> io::Result<()> {
        while self.next_bucket <= bucket {
            self.buckets.longest = self.buckets.longest.max(self.rows - self.last_start);
            self.last_start = self.rows;
            self.files[2].write_all(&self.rows.to_le_bytes())?;
            self.next_bucket += 1;
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<Buckets> {
        self.start_buckets_up_to(1 << self.buckets.bits)?;
        self.files.iter_mut().try_for_each(Write::flush).map(|()| self.buckets)
    }
}

/// What comes before the contents of a field of this length.
fn field(tag: u32, length: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut bytes);
    encode_varint(length, &mut bytes);
    bytes
}

/// Moves the table into the model's file if it fits there.
pub(super) fn write_model(mut graph: proto::Graph, data: TableData, folder: &Path) -> Result<()> {
    let path = folder.join(MODEL_FILE);
    let dense_bytes = graph.encoded_len() as u64;
    if dense_bytes > LARGEST_MODEL {
        let why =
            "the dense weights are over the 2 GB that an ONNX graph holds; leave --format out";
        return Err(Error::Refused(why.to_owned()));
    }
    let is_external = dense_bytes + data.tensors[2].1.end > LARGEST_MODEL;
    // Each of these is the start of a field, and the bytes of the data file that end it.
    let mut inlined = Vec::new();
    for (mut tensor, range) in data.tensors {
        let length = range.end - range.start;
        if is_external {
            let entries = [
                ("location", DATA_FILE.to_owned()),
                ("offset", range.start.to_string()),
                ("length", length.to_string()),
            ];
            tensor.external_data =
                entries.map(|(key, value)| Entry { key: key.to_owned(), value }).into();
            graph.initializer.push(Tensor { is_external, ..tensor });
        } else {
            let head = [tensor.encode_to_vec(), field(proto::RAW_DATA_OF_TENSOR, length)].concat();
            let start = field(proto::INITIALIZER_OF_GRAPH, head.len() as u64 + length);
            inlined.push(([start, head].concat(), range));
        }
    }
    let model = proto::Model {
        ir_version: IR_VERSION,
        producer_name: "rowferry".to_owned(),
        opset_import: vec![OperatorSet { version: OPERATOR_SET }],
    };
    let write = || {
        let graph = graph.encode_to_vec();
        let more: u64 =
            inlined.iter().map(|(head, range)| head.len() as u64 + range.end - range.start).sum();
        let mut out = File::create(&path)?;
        out.write_all(
            &[model.encode_to_vec(), field(proto::GRAPH_OF_MODEL, graph.len() as u64 + more)]
                .concat(),
        )?;
        out.write_all(&graph)?;
        let mut data = File::open(folder.join(DATA_FILE))?;
        for (head, range) in &inlined {
            out.write_all(head)?;
            data.seek(SeekFrom::Start(range.start))?;
            io::copy(&mut (&data).take(range.end - range.start), &mut out)?;
        }
        if is_external { Ok(()) } else { fs::remove_file(folder.join(DATA_FILE)) }
    };
    write().map_err(Error::writing(&path))
}
