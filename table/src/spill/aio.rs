//! Many reads at once, through Linux's asynchronous I/O. Containers often forbid io_uring, and not this.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;

use crate::pages::Pages;

/// The most reads in one batch, and the most bytes.
pub(super) const MOST_READS: usize = 512;
pub(super) const BUFFER_BYTES: usize = 1 << 20;
const DEADLINE_SECONDS: i64 = 60;

/// Making and ending a context take milliseconds, so they are kept.
static IDLE: Mutex<Vec<Reader>> = Mutex::new(Vec::new());

/// The kernel's `struct iocb`. Zeros in the other fields ask for a plain read.
#[derive(Default)]
#[repr(C)]
struct Request {
    data: u64,
    key_and_flags: u64,
    opcode_and_priority: u32,
    file: u32,
    buffer: u64,
    bytes: u64,
    offset: u64,
    reserved: [u64; 2],
}

/// The kernel's `struct io_event`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Completion {
    data: u64,
    request: u64,
    result: i64,
    reserved: i64,
}

/// A part of a file.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub offset: u64,
    pub bytes: usize,
}

struct Reader {
    /// 0 if the kernel gave none.
    context: libc::c_ulong,
    buffer: Pages<u8>,
}

/// Shows `take` the bytes of the `spans`, one after the other. They must fit one batch.
pub(super) fn read(file: &File, spans: &[Span], take: impl FnOnce(&[u8])) -> io::Result<()> {
    assert!(spans.len() <= MOST_READS);
    assert!(spans.iter().map(|span| span.bytes).sum::<usize>() <= BUFFER_BYTES);
    let mut reader = Reader::idle_or_new()?;
    let outcome = if reader.context == 0 || spans.len() == 1 {
        reader.read_in_turn(file, spans)
    } else {
        match reader.read_at_once(file, spans) {
            Ok(outcome) => outcome,
            Err(error) => {
                // The kernel may still write to the buffer.
                std::mem::forget(reader);
                return Err(error);
            }
        }
    };
    let outcome = outcome.map(|()| take(&reader.buffer));
    IDLE.lock().push(reader);
    outcome
}

/// Lends one of the buffers, which suit direct I/O.
pub(super) fn with_buffer(work: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<()> {
    let mut reader = Reader::idle_or_new()?;
    let outcome = work(&mut reader.buffer);
    IDLE.lock().push(reader);
    outcome
}

fn checked(result: libc::c_long) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

impl Reader {
    fn idle_or_new() -> io::Result<Self> {
        if let Some(idle) = IDLE.lock().pop() {
            return Ok(idle);
        }
        let buffer = Pages::filled(BUFFER_BYTES)?;
        let mut context = 0;
        // SAFETY: the kernel writes one word to `context`, and only if it succeeds.
        unsafe { libc::syscall(libc::SYS_io_setup, MOST_READS, &raw mut context) };
        Ok(Self { context, buffer })
    }

    fn read_in_turn(&mut self, file: &File, spans: &[Span]) -> io::Result<()> {
        let mut at = 0;
        for span in spans {
            file.read_exact_at(&mut self.buffer[at..][..span.bytes], span.offset)?;
            at += span.bytes;
        }
        Ok(())
    }

    /// The outer error leaves reads in flight.
    fn read_at_once(&mut self, file: &File, spans: &[Span]) -> io::Result<io::Result<()>> {
        let mut buffer = self.buffer.as_mut_ptr() as u64;
        let request = |span: &Span| {
            let (file, bytes, offset) = (file.as_raw_fd() as u32, span.bytes as u64, span.offset);
            buffer += bytes;
            Request {
                data: bytes,
                file,
                buffer: buffer - bytes,
                bytes,
                offset,
                ..Request::default()
            }
        };
        let requests: Vec<Request> = spans.iter().map(request).collect();
        let pointers: Vec<*const Request> = requests.iter().map(std::ptr::from_ref).collect();
        let mut outcome = Ok(());
        let mut in_flight = 0;
        while in_flight < pointers.len() && outcome.is_ok() {
            let rest = &pointers[in_flight..];
            // SAFETY: the requests name distinct parts of the buffer, which nobody touches or frees
            // before they have all completed.
            let result = unsafe {
                libc::syscall(libc::SYS_io_submit, self.context, rest.len(), rest.as_ptr())
            };
            outcome = checked(result).map(|submitted| in_flight += submitted);
        }
        let mut completions = [Completion::default(); MOST_READS];
        while in_flight > 0 {
            let deadline = libc::timespec { tv_sec: DEADLINE_SECONDS, tv_nsec: 0 };
            let (out, deadline) = (completions.as_mut_ptr(), &raw const deadline);
            // SAFETY: `completions` has room for all that are in flight.
            let result = unsafe {
                libc::syscall(
                    libc::SYS_io_getevents,
                    self.context,
                    in_flight,
                    in_flight,
                    out,
                    deadline,
                )
            };
            let done = match checked(result) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Ok(0) => {
                    let why = format!("the disk has not answered for {DEADLINE_SECONDS} s");
                    return Err(io::Error::new(io::ErrorKind::TimedOut, why));
                }
                done => done?,
            };
            in_flight -= done;
            if let Some(bad) = completions[..done].iter().find(|it| it.result != it.data as i64) {
                outcome = Err(match bad.result {
                    ..0 => io::Error::from_raw_os_error(-bad.result as i32),
                    _ => io::ErrorKind::UnexpectedEof.into(),
                });
            }
        }
        Ok(outcome)
    }
}
