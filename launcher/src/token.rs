//! A server's token, which is kept in a file so that it never shows in a list of processes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rowferry_cluster::{RunningServers, trim_token};

const LONGEST: usize = 1024;

pub(crate) fn read(path: &Path) -> Result<String> {
    let text =
        File::open(path).and_then(|file| std::io::read_to_string(file.take(4 * LONGEST as u64)));
    let text = text.with_context(|| format!("cannot read the token in {}", path.display()))?;
    let token = trim_token(&text);
    ensure!(
        (1..=LONGEST).contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "{} must hold one word of 1 to {LONGEST} ASCII characters; `openssl rand -hex 16` makes one",
        path.display()
    );
    Ok(token.to_owned())
}

/// The servers that `--connect`, `--token-file` and `--tls-ca` describe, if there are any.
pub(crate) fn servers(
    addresses: &[String],
    token_file: Option<&Path>,
    tls_ca: Option<&Path>,
) -> Result<Option<RunningServers>> {
    if addresses.is_empty() {
        ensure!(token_file.or(tls_ca).is_none(), "--token-file and --tls-ca need --connect");
        return Ok(None);
    }
    Ok(Some(RunningServers {
        addresses: addresses.iter().map(|address| address.trim().to_owned()).collect(),
        token: token_file.map(read).transpose()?.unwrap_or_default(),
        authority: tls_ca.map(Path::to_owned),
    }))
}
