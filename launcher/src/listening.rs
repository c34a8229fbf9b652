//! What `serve` and `score` share: their log, their socket, and who may call them.

use std::net::TcpListener;
use std::num::NonZero;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rowferry_pserver::Access;

use crate::arguments::ListenFlags;
use crate::token;

impl ListenFlags {
    pub(crate) fn start_log(&self) {
        let _ = tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .with_max_level(self.log)
            .log_internal_errors(false)
            .with_target(false)
            .try_init();
    }

    /// Refuses to listen beyond loopback with no token, since a stranger could then do `harm`.
    pub(crate) fn open(&self, harm: &str) -> Result<(TcpListener, Access)> {
        let read = |path: &Path| {
            std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let tls = match self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
            Some((certificate, key)) => Some((read(certificate)?, read(key)?)),
            None => None,
        };
        let token = self.token_file.as_deref().map(token::read).transpose()?;
        let listener = bind(&self.listen)?;
        ensure!(
            token.is_some()
                || self.allow_unauthenticated
                || listener.local_addr()?.ip().is_loopback(),
            "anyone who can reach {} could {harm}; pass --token-file FILE, or --allow-unauthenticated",
            self.listen
        );
        Ok((listener, Access { token, read_token: None, tls }))
    }
}

pub(crate) fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| {
        format!("cannot listen on {address:?}; it must be a free HOST:PORT of this machine")
    })
}

/// What `--threads` says, or else one for each core.
pub(crate) fn threads(given: Option<usize>) -> usize {
    given.unwrap_or(std::thread::available_parallelism().map_or(1, NonZero::get))
}
