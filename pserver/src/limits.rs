//! The sizes past which a request is refused, and the system's limits that a large job would meet.

use std::net::TcpListener;
use std::{fs, io};

use parking_lot::Mutex;
pub use rowferry_table::{NAME_BYTES, ROW_WIDTH};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The bytes of one gRPC message, either way. The client cuts bigger work into several calls.
pub const MESSAGE_BYTES: usize = 64 << 20;
/// The variables and other fields of one message.
pub const FIELDS: usize = 1 << 17;
/// The calls that one connection may have open. Further ones wait on the client's side.
pub const OPEN_CALLS: u32 = 1 << 10;
/// The jobs that a server knows at one time.
pub const JOBS: usize = 1 << 10;
/// The tables on one shard.
pub const TABLES: usize = 1 << 16;
/// The workers of one job.
pub const WORKERS: usize = 1 << 16;
/// The optimizers of one job.
pub const OPTIMIZERS: usize = 1 << 10;
/// The parts of one worker's send to one shard.
pub const PARTS: u32 = 1 << 12;
/// The calls in one bundle.
pub const BUNDLED_CALLS: usize = 1 << 12;
/// The bytes of a bundle's requests, and those of the rows in its replies.
pub const BUNDLE_BYTES: usize = 8 << 20;
/// The best rows that one call asks a shard for, over all of its queries.
pub const MATCHES: usize = 1 << 20;
/// The ids in one look-up, repeats included.
pub const IDS: usize = 1 << 30;

/// About what a process has open besides its connections.
const OWN_DESCRIPTORS: u64 = 32;
/// Left over for checkpoints, MPI and the program itself.
const SPARE_DESCRIPTORS: u64 = 512;

/// Lets this process open `count` more connections or pipes. The usual soft limit is 1,024, and a
/// listener that meets it leaves its callers waiting with no word.
pub fn reserve_descriptors(count: usize) -> io::Result<()> {
    static RAISING: Mutex<()> = Mutex::new(());
    let _raising = RAISING.lock();
    let limit = getrlimit(Resource::Nofile);
    let [soft, hard] = [limit.current, limit.maximum].map(|limit| limit.unwrap_or(u64::MAX));
    let least = count as u64 + OWN_DESCRIPTORS;
    if hard < least {
        return Err(io::Error::other(format!(
            "a job of this size needs {least} open files in this process, which may have {hard}; \
             raise `ulimit -Hn`"
        )));
    }
    let open = fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
    let wanted = hard.min((open + count) as u64 + SPARE_DESCRIPTORS);
    if soft < wanted {
        setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit })?;
    }
    Ok(())
}

/// Lets as many callers queue at `listener` as the system allows. All ranks call at once, and those
/// past the standard library's 128 would be dropped, to try again seconds later.
pub fn lengthen_backlog(listener: &TcpListener) -> io::Result<()> {
    Ok(rustix::net::listen(listener, i32::MAX)?)
}
