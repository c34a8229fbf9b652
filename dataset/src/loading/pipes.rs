//! Copies pipes to scratch, so that they can be read like files. Only rank 0 has them.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};

use super::readers::{Readers, TICK};
use crate::columns::Flags;
use crate::error::{DataError, Problem};
use crate::files::Input;
use crate::scratch::ScratchFile;

const CHUNK_BYTES: usize = 1 << 20;
/// That of a job.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1800);

/// The inputs can be read for as long as the result is kept.
pub(crate) fn copy_pipes<'a>(
    inputs: impl Iterator<Item = &'a mut Input>,
    readers: &Readers,
    flags: &Flags,
) -> Result<Vec<ScratchFile>, DataError> {
    let mut copies = Vec::new();
    for input in inputs.filter(|input| input.is_pipe) {
        let own = ScratchFile::create(flags.scratch.as_deref())?;
        let mut pipe = None;
        readers.on_rank(0, || Pipe::open(input, flags).map(|opened| pipe = Some(opened)))?;
        let mut chunk = Vec::new();
        let mut bytes = 0;
        loop {
            let has_ended = readers.on_rank(0, || match &mut pipe {
                Some(pipe) => {
                    pipe.read(&mut chunk).map_err(|problem| problem.in_file(input.path()))
                }
                None => Ok(true),
            })?;
            if readers.hosts.len() > 1 {
                let sent = if pipe.is_some() { &chunk[..] } else { &[] };
                chunk = readers.exchange(sent)?.swap_remove(0);
            }
            if readers.place() == 0 {
                own.write_at(&chunk, bytes)?;
                bytes += chunk.len() as u64;
            }
            if has_ended {
                break;
            }
        }
        let (address, bytes) =
            readers.gather_from(&readers.host()[..1], &(own.address()?, bytes))?[0];
        let copy = own.open_beside(address)?;
        input.bytes = bytes;
        input.copy = Some(copy.own_path());
        // The first worker's descriptor must last until the others have opened it.
        copies.extend([own, copy]);
    }
    Ok(copies)
}

struct Pipe {
    file: File,
    timeout: Duration,
    last_heard: Instant,
}

impl Pipe {
    fn open(input: &Input, flags: &Flags) -> Result<Pipe, DataError> {
        let descriptor = if input.is_stdin() {
            io::stdin().as_fd().try_clone_to_owned()
        } else {
            // A plain open would wait for a writer with no deadline.
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            rustix::fs::open(input.path(), flags, Mode::empty()).map_err(io::Error::from)
        };
        let file = descriptor.map_err(|why| Problem::Io(why).in_file(input.path()))?.into();
        Ok(Pipe {
            file,
            timeout: flags.timeout.unwrap_or(DEFAULT_TIMEOUT),
            last_heard: Instant::now(),
        })
    }

    /// Reads for about a tick at most, and returns whether the pipe has ended.
    fn read(&mut self, chunk: &mut Vec<u8>) -> Result<bool, Problem> {
        let start = Instant::now();
        let mut block = [0; 1 << 16];
        chunk.clear();
        while chunk.len() < CHUNK_BYTES && start.elapsed() < TICK {
            match self.read_block(&mut block) {
                Ok(0) => return Ok(true),
                Ok(read) => {
                    chunk.extend(&block[..read]);
                    self.last_heard = Instant::now();
                }
                Err(why)
                    if matches!(why.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(why) => return Err(Problem::Io(why)),
            }
        }
        if self.last_heard.elapsed() > self.timeout {
            return Err(Problem::SilentPipe(self.timeout.as_secs()));
        }
        Ok(false)
    }

    fn read_block(&mut self, block: &mut [u8]) -> io::Result<usize> {
        let tick = Timespec::try_from(TICK).unwrap_or_default();
        match poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&tick))? {
            0 => Err(ErrorKind::WouldBlock.into()),
            _ => self.file.read(block),
        }
    }
}
