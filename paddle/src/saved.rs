//! Paddle's files of one variable each. Nothing in a file says which of the two kinds it is.
//!
//! ```text
//! Tensor        u32 0 | i32 d | d bytes of TensorDesc | values
//! LoDTensor     u32 0 | u64 levels | for each: u64 bytes, then u64 offsets | Tensor
//! SelectedRows  u32 0 | u64 count | i64 ids | i64 height | Tensor
//! ```

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;

use prost::Message;
use rowferry_serialization::sendrecv::variable_message::LodData;
use rowferry_serialization::sendrecv::{VarType, VariableMessage};
use rowferry_tensor::Variable;

use crate::message::{message_of, variable_of};

const MOST_LEVELS: u64 = 1024;

#[derive(Message)]
struct TensorDesc {
    #[prost(int32, required, tag = "1")]
    data_type: i32,
    #[prost(int64, repeated, packed = "false", tag = "2")]
    dims: Vec<i64>,
}

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.to_string())
}

/// Memory grows with what the file has, and not with what it announces.
fn bytes(source: &mut impl Read, count: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let is_whole = source.take(count).read_to_end(&mut bytes)? as u64 == count;
    is_whole.then_some(bytes).ok_or_else(|| invalid("it ends early, or is of the other kind"))
}

fn number(source: &mut impl Read, size: u64) -> io::Result<u64> {
    Ok(bytes(source, size)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

fn version(source: &mut impl Read) -> io::Result<()> {
    match number(source, 4)? {
        0 => Ok(()),
        other => Err(invalid(format!("its version is {other}, where Paddle 1.8 writes 0"))),
    }
}

fn tensor(mut source: impl Read) -> io::Result<VariableMessage> {
    version(&mut source)?;
    let length = number(&mut source, 4)?;
    let TensorDesc { data_type, dims } =
        TensorDesc::decode(&bytes(&mut source, length)?[..]).map_err(invalid)?;
    let mut values = Vec::new();
    source.read_to_end(&mut values)?;
    Ok(VariableMessage { data_type, dims, serialized: values.into(), ..VariableMessage::default() })
}

/// Reads a `LoDTensor`, which is a plain tensor if it has no levels.
pub fn read_tensor(source: impl Read) -> io::Result<Variable> {
    let why = |why| invalid(format!("its values do not fit its type and shape ({why})"));
    variable_of(lod_tensor(source)?).map_err(why)
}

/// Reads a tensor of one float32. For a split parameter, Paddle writes that value once for each block.
pub(crate) fn read_first_value(source: impl Read) -> io::Result<Variable> {
    let mut message = lod_tensor(source)?;
    message.serialized.truncate(size_of::<f32>());
    variable_of(VariableMessage { dims: vec![1], ..message }).map_err(invalid)
}

fn lod_tensor(mut source: impl Read) -> io::Result<VariableMessage> {
    version(&mut source)?;
    let levels = number(&mut source, 8)?;
    if levels > MOST_LEVELS {
        return Err(invalid(format!("it has {levels} levels of offsets, or is of the other kind")));
    }
    let mut level = |_| {
        let length = number(&mut source, 8)?;
        Ok(LodData { lod_data: bytemuck::pod_collect_to_vec(&bytes(&mut source, length)?) })
    };
    let lod = (0..levels).map(&mut level).collect::<io::Result<_>>()?;
    Ok(VariableMessage { lod, lod_level: levels as i64, ..tensor(source)? })
}

/// Reads a `SelectedRows`, without the spare rows that a distributed table has past its ids.
pub fn read_rows(mut source: impl Read) -> io::Result<Variable> {
    version(&mut source)?;
    let count = number(&mut source, 8)?;
    let rows = bytes(&mut source, count.saturating_mul(8))?.into();
    let slr_height = number(&mut source, 8)? as i64;
    let mut message = tensor(source)?;
    if let Some(slots) = message.dims.first_mut().filter(|slots| **slots > count as i64) {
        if message.serialized.len() % *slots as usize != 0 {
            return Err(invalid("it ends early"));
        }
        message.serialized.truncate(message.serialized.len() / *slots as usize * count as usize);
        *slots = count as i64;
    }
    let r#type = VarType::SelectedRows.into();
    variable_of(VariableMessage { r#type, rows, slr_height, ..message }).map_err(invalid)
}

/// Opens a file for one of the two readers.
pub fn open(path: &Path) -> io::Result<impl Read + use<>> {
    File::open(path).map(BufReader::new)
}

/// Writes all that comes before the values.
pub(crate) fn write_head(out: &mut impl Write, message: &VariableMessage) -> io::Result<()> {
    out.write_all(&[0; 4])?;
    if message.r#type() == VarType::SelectedRows {
        out.write_all(&(message.rows.len() as u64 / 8).to_le_bytes())?;
        out.write_all(&message.rows)?;
        out.write_all(&message.slr_height.to_le_bytes())?;
    } else {
        out.write_all(&message.lod_level.to_le_bytes())?;
        for level in &message.lod {
            out.write_all(&(size_of_val(&*level.lod_data) as u64).to_le_bytes())?;
            out.write_all(bytemuck::cast_slice(&level.lod_data))?;
        }
    }
    let description =
        TensorDesc { data_type: message.data_type, dims: message.dims.clone() }.encode_to_vec();
    out.write_all(&[0; 4])?;
    out.write_all(&(description.len() as i32).to_le_bytes())?;
    out.write_all(&description)
}

/// Writes a variable of either kind.
pub fn save(path: &Path, variable: Variable) -> io::Result<()> {
    let message = message_of("", variable).map_err(invalid)?;
    replace(path, |out| write_head(out, &message).and_then(|()| out.write_all(&message.serialized)))
}

/// The old file stays until the new one is whole and on the disk.
pub(crate) fn replace(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> io::Result<()> {
    // The library's own files are for their owner alone, and other users load these.
    let draft =
        tempfile::Builder::new().make_in(path.with_file_name(""), |at| File::create_new(at));
    let (file, draft) = draft?.into_parts();
    let mut out = BufWriter::new(file);
    write(&mut out)?;
    out.into_inner()?.sync_all()?;
    Ok(draft.persist(path)?)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_is_replaced_whole_or_not_at_all_and_gets_the_usual_permissions() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("w");
        fs::write(&path, "old").unwrap();
        let usual = path.metadata().unwrap().permissions();
        let contents = || {
            let files = fs::read_dir(&folder).unwrap();
            files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect::<Vec<_>>()
        };

        replace(&path, |out| out.write_all(b"half").and(Err(invalid("no room")))).unwrap_err();
        assert_eq!(contents(), ["old"]);
        replace(&path, |out| out.write_all(b"new")).unwrap();
        assert_eq!(contents(), ["new"]);
        assert_eq!(path.metadata().unwrap().permissions(), usual);
    }
}
