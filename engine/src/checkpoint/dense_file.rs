//! Dense weights, their optimizers' state and the caller's extra bytes, as one safetensors file.

use std::path::Path;

use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use xxhash_rust::xxh3::xxh3_64;

use super::files::{check_length, damaged, read_file, write_file};
use super::manifest::{DENSE_FILE, Manifest, SavedDense};
use crate::step::{Arrays, Dense};
use crate::{Error, Result};

const EXTRA: &str = "extra";

fn key(dense: &Dense, array: &str) -> String {
    format!("{}/{array}", dense.name())
}

pub(super) fn describe(dense: &Dense) -> SavedDense {
    SavedDense {
        name: dense.name().to_owned(),
        len: dense.weights().len(),
        optimizer: dense.optimizer.kind,
        steps: dense.steps,
    }
}

/// A variable, with all of its arrays.
pub(super) type Gathered<'a> = (&'a Dense, Arrays<'a>);

/// A collective call. The ranks may list the variables in different orders.
pub(super) fn gather<'a>(dense: &[&'a Dense]) -> Result<Vec<Gathered<'a>>> {
    let mut gathered: Vec<Gathered<'a>> =
        dense.iter().map(|&dense| (dense, Arrays::default())).collect();
    let mut by_name = Vec::from_iter(&mut gathered);
    by_name.sort_by_key(|(dense, _)| dense.name());
    for (dense, arrays) in by_name {
        *arrays = dense.gather()?;
    }
    Ok(gathered)
}

/// Returns the file's length and checksum.
pub(super) fn write(folder: &Path, dense: &[Gathered], extra: &[u8]) -> Result<(u64, u64)> {
    let encode = || {
        let mut views =
            vec![(EXTRA.to_owned(), TensorView::new(Dtype::U8, vec![extra.len()], extra)?)];
        for (dense, arrays) in dense {
            for (array, values) in Dense::ARRAYS.into_iter().zip(arrays) {
                let view =
                    TensorView::new(Dtype::F32, vec![values.len()], bytemuck::cast_slice(values));
                views.push((key(dense, array), view?));
            }
        }
        safetensors::serialize(views, None)
    };
    let bytes = encode().map_err(Error::cannot("encode the dense weights"))?;
    write_file(&folder.join(DENSE_FILE), &bytes).map(|()| (bytes.len() as u64, xxh3_64(&bytes)))
}

/// The bytes of a file that is as it was saved.
pub(super) struct DenseFile(Vec<u8>);

impl DenseFile {
    pub(super) fn read(folder: &Path, manifest: &Manifest) -> Result<Self> {
        let path = folder.join(DENSE_FILE);
        let bytes = read_file(&path)?;
        check_length(&path, bytes.len() as u64, manifest.dense_bytes)?;
        if xxh3_64(&bytes) != manifest.dense_checksum {
            return Err(damaged(&path, "it was altered"));
        }
        Ok(Self(bytes))
    }

    fn tensors(&self) -> Result<SafeTensors<'_>> {
        SafeTensors::deserialize(&self.0).map_err(|why| damaged(DENSE_FILE.as_ref(), why))
    }

    pub(super) fn extra(&self) -> Result<Vec<u8>> {
        let tensors = self.tensors()?;
        Ok(tensors.tensor(EXTRA).map_err(|why| damaged(DENSE_FILE.as_ref(), why))?.data().to_vec())
    }

    pub(super) fn weights(&self, name: &str) -> Result<Vec<f32>> {
        let tensors = self.tensors()?;
        let found = tensors.tensor(&format!("{name}/{}", Dense::ARRAYS[0]));
        let found = found.map_err(|why| damaged(DENSE_FILE.as_ref(), why))?;
        Ok(bytemuck::pod_collect_to_vec(found.data()))
    }

    /// The bytes of each of each variable's arrays, which all have the right length.
    pub(super) fn arrays(&self, dense: &[&mut Dense]) -> Result<Vec<&[u8]>> {
        let tensors = self.tensors()?;
        let mut arrays = Vec::new();
        for dense in dense {
            for (array, len) in Dense::ARRAYS.into_iter().zip(dense.lengths()) {
                let key = key(dense, array);
                let found = tensors.tensor(&key).ok().map(|view| view.data());
                let found = found.filter(|bytes| bytes.len() == len * size_of::<f32>());
                let lacking = || damaged(DENSE_FILE.as_ref(), format_args!("it lacks {key:?}"));
                arrays.push(found.ok_or_else(lacking)?);
            }
        }
        Ok(arrays)
    }
}
