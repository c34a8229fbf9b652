//! Gives all ranks what rank 0, which alone uses the folder, has found or done.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::job::Group;
use crate::{Error, ErrorKind, Result};

/// An error that spares the job.
#[derive(Serialize, Deserialize)]
struct Refusal {
    is_invalid: bool,
    message: String,
}

impl Group {
    #[doc(hidden)]
    pub fn bytes_of_first_rank(&self, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut len = [bytes.len() as i64];
        self.broadcast(&mut len, 0)?;
        let mut words = vec![0i64; (len[0] as usize).div_ceil(size_of::<i64>())];
        if self.rank() == 0 {
            bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        }
        self.broadcast(&mut words, 0)?;
        Ok(bytemuck::cast_slice(&words)[..len[0] as usize].to_vec())
    }

    /// Runs `work` on rank 0 alone, and gives its outcome to all ranks.
    pub(crate) fn by_first_rank<T: Serialize + DeserializeOwned>(
        &self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut message = Vec::new();
        if self.rank() == 0 {
            let outcome = match work() {
                Ok(value) => Ok(value),
                Err(error) if error.is_recoverable() => {
                    let is_invalid = error.kind() == ErrorKind::Invalid;
                    Err(Refusal { is_invalid, message: error.to_string() })
                }
                Err(error) => return Err(self.state.monitor().fail(error)),
            };
            message =
                serde_json::to_vec(&outcome).map_err(Error::cannot("tell the other ranks"))?;
        }
        let outcome: Result<T, Refusal> =
            serde_json::from_slice(&self.bytes_of_first_rank(&message)?)
                .map_err(Error::cannot("understand rank 0"))?;
        outcome.map_err(|Refusal { is_invalid, message }| {
            Error::new(if is_invalid { ErrorKind::Invalid } else { ErrorKind::Checkpoint }, message)
        })
    }
}
