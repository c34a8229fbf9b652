//! Copies a process's output, with its name before each line.

use std::io::{BufRead, BufReader, Read, Write};

/// Output with no line break is passed on in pieces of this size.
const LONGEST_LINE: usize = 64 << 10;

/// Returns when `source` ends. A carriage return also ends a line, so progress bars stay live.
pub(super) fn relay(source: impl Read, prefix: &str, mut sink: impl Write) {
    let mut source = BufReader::new(source);
    let mut line = prefix.as_bytes().to_vec();
    // A closed sink must not block the process, so write errors are ignored and reading goes on.
    let mut emit = |line: &[u8]| drop(sink.write_all(line).and(sink.flush()));
    let mut follows_return = false;
    while let Ok(bytes @ [_, ..]) = source.fill_buf() {
        let end = bytes.iter().position(|byte| b"\r\n".contains(byte));
        let taken = end.map_or(bytes.len(), |end| end + 1);
        line.extend_from_slice(&bytes[..taken]);
        source.consume(taken);
        if end.is_some() || line.len() >= LONGEST_LINE {
            let text = &line[prefix.len()..];
            emit(if follows_return && text == b"\n" { text } else { &line });
            follows_return = text.ends_with(b"\r");
            line.truncate(prefix.len());
        }
    }
    if line.len() > prefix.len() {
        line.push(b'\n');
        emit(&line);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_line_gets_the_prefix_once_and_no_byte_is_lost() {
        let mut output = Vec::new();
        super::relay(&b"a\n\nb\r\n1%\r2%\r\xff end"[..], "[0] ", &mut output);
        assert_eq!(output, b"[0] a\n[0] \n[0] b\r\n[0] 1%\r[0] 2%\r[0] \xff end\n");
    }
}
