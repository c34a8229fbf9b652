//! GPUs: the driver, memory on the device and pinned on the host, and the kernels of `kernels.cu`.
//!
//! Everything is queued on a [`Stream`] and returns at once. Nothing waits for a whole device. The
//! driver and NVRTC are loaded when first needed, and their absence is an error like any other.

mod buckets;
mod device;
mod driver;
mod error;
mod library;
mod memory;
mod pinned;
mod program;
mod rows;
mod tasks;
mod wheels;

pub use buckets::{bucket_len, fold, pack, unpack};
pub use device::{Event, Stream};
pub use driver::{Description, devices, driver_version, ignore_other_threads_captures};
pub use error::CudaError;
pub use library::Loaded;
pub use memory::{Allocation, Span};
pub use pinned::{Arriving, Pinned};
pub use program::{compile, nvrtc_version};
pub use rows::{Distinct, Expansion};
pub use tasks::RowTasks;
