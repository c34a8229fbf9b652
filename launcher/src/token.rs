//! A server's token, which is kept in a file so that it never shows in a list of processes.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rowferry_cluster::{Servers, trim_token};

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
) -> Result<Option<Servers>> {
    if addresses.is_empty() {
        ensure!(token_file.or(tls_ca).is_none(), "--token-file and --tls-ca need --connect");
        return Ok(None);
    }
    let mut servers = Servers::at(addresses.iter().map(|address| address.trim()));
    if let Some(path) = token_file {
        servers = servers.token(&read(path)?);
    }
    Ok(Some(if let Some(path) = tls_ca { servers.tls_ca(path) } else { servers }))
}
