//! The sizes past which a request is refused.

/// The bytes of one gRPC message, either way. The client cuts bigger work into several calls.
pub const MESSAGE_BYTES: usize = 64 << 20;
/// The variables and other fields of one message.
pub const FIELDS: usize = 1 << 17;
/// The jobs that a server knows at one time.
pub const JOBS: usize = 1 << 10;
/// The values in one row.
pub const ROW_WIDTH: usize = 1 << 16;
/// The bytes in the name of a table or an optimizer.
pub const NAME_BYTES: usize = 256;
/// The tables on one shard.
pub const TABLES: usize = 1 << 16;
/// The workers of one job.
pub const WORKERS: usize = 1 << 16;
/// The optimizers of one job.
pub const OPTIMIZERS: usize = 1 << 10;
/// The parts of one worker's send to one shard.
pub const PARTS: u32 = 1 << 12;
/// The ids in one look-up, repeats included.
pub const IDS: usize = 1 << 30;
