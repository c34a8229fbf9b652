//! What a process gets from its host: threads, memory and folders.

mod files;
mod folder_lock;
mod memory;
mod threads;

pub use files::{is_damage, sync_folder};
pub use folder_lock::FolderLock;
pub use memory::usable_memory;
pub use threads::Threads;
pub(crate) use threads::{InlineCompute, compute};
