//! Copies the processes' output, with each one's name before each line.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

/// A longer line is passed on in pieces, between which other lines may come.
const LONGEST_LINE: usize = 64 << 10;

/// Writes a line to stderr in one piece. Unlike `eprintln!`, it survives a closed pipe.
pub fn log(line: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// A thread for each stream. They are never joined, since a reader such as a pager can block them.
#[derive(Default)]
pub(super) struct Relays {
    threads: Vec<JoinHandle<()>>,
    failure: Arc<OnceLock<io::Error>>,
}

impl Relays {
    pub(super) fn add(
        &mut self,
        source: impl Read + Send + 'static,
        label: &str,
        sink: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let prefix = format!("[{label}] ");
        let failure = self.failure.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            let mut source = BufReader::new(source);
            if let Err(error) = relay(&mut source, &prefix, sink) {
                failure.get_or_init(|| error);
                // A closed pipe would fail the process too, and hide the cause.
                let _ = io::copy(&mut source, &mut io::sink());
            }
        })?;
        self.threads.push(thread);
        Ok(())
    }

    /// Why output was lost, if any was.
    pub(super) fn failure(&self) -> Option<&io::Error> {
        self.failure.get()
    }

    pub(super) fn are_done(&self) -> bool {
        self.threads.iter().all(JoinHandle::is_finished)
    }
}

/// Returns when `source` ends. A carriage return also ends a line, so progress bars stay live.
fn relay(source: &mut impl BufRead, prefix: &str, mut sink: impl Write) -> io::Result<()> {
    let mut line = Vec::new();
    let mut last = b'\n';
    while let bytes @ [first, ..] = source.fill_buf()? {
        if last == b'\n' || (last == b'\r' && *first != b'\n') {
            line.extend_from_slice(prefix.as_bytes());
        }
        let end = bytes.iter().position(|byte| b"\r\n".contains(byte));
        let taken = end.map_or(bytes.len(), |end| end + 1);
        line.extend_from_slice(&bytes[..taken]);
        last = bytes[taken - 1];
        source.consume(taken);
        if end.is_some() || line.len() >= LONGEST_LINE {
            sink.write_all(&line).and_then(|()| sink.flush())?;
            line.clear();
        }
    }
    if last != b'\n' {
        line.push(b'\n');
    }
    sink.write_all(&line)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn relayed(input: &[u8]) -> Vec<u8> {
        let mut output = Vec::new();
        relay(&mut BufReader::new(input), "[0] ", &mut output).unwrap();
        output
    }

    #[test]
    fn every_line_gets_the_prefix_once_and_no_byte_is_lost() {
        assert_eq!(
            relayed(b"a\n\nb\r\n1%\r2%\r\xff end"),
            b"[0] a\n[0] \n[0] b\r\n[0] 1%\r[0] 2%\r[0] \xff end\n"
        );
        let long = [&[b'x'; 200_000][..], b"\n"].concat();
        assert_eq!(relayed(&long), [b"[0] ", &long[..]].concat());
    }
}
