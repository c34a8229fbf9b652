//! `rowferry serve`.

use std::net::TcpListener;
use std::num::NonZero;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rowferry_pserver::proto::WhenFull;
use rowferry_pserver::{Access, MemoryCap, Server, Shard, Storage, Threads, serve_metrics};
use signal_hook::iterator::Signals;

use crate::arguments::{Serve, WhenFullName};
use crate::supervisor::ending_signals;
use crate::token;

pub(crate) fn run(arguments: &Serve) -> Result<u8> {
    let _ = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(arguments.log)
        .log_internal_errors(false)
        .with_target(false)
        .try_init();
    let read = |path: &Path| {
        std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let tls = match arguments.tls_cert.as_ref().zip(arguments.tls_key.as_ref()) {
        Some((certificate, key)) => Some((read(certificate)?, read(key)?)),
        None => None,
    };
    let access =
        Access { token: arguments.token_file.as_deref().map(token::read).transpose()?, tls };
    let listener = bind(&arguments.listen)?;
    ensure!(
        access.token.is_some()
            || arguments.allow_unauthenticated
            || listener.local_addr()?.ip().is_loopback(),
        "anyone who can reach {} could read and change the rows; pass --token-file FILE, or --allow-unauthenticated",
        arguments.listen
    );

    let evicts = arguments.memory.when_full == WhenFullName::Evict;
    let when_full = if evicts { WhenFull::Evict } else { WhenFull::Refuse };
    let cap = arguments.memory.max_memory.map(|size| MemoryCap { bytes: size.as_u64(), when_full });
    let storage = match &arguments.checkpoint_root {
        Some(root) => Storage::Under(
            root.canonicalize()
                .with_context(|| format!("cannot use --checkpoint-root {}", root.display()))?,
        ),
        None => Storage::None,
    };
    let threads = Threads::start(std::thread::available_parallelism().map_or(1, NonZero::get))?;
    let (shard, runtime) = (Shard::new(cap, storage, threads.crew().clone()), threads.handle());
    if let Some(address) = &arguments.metrics {
        let listener = bind(address)?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        serve_metrics(shard.clone(), listener, runtime)?;
    }
    let (mut signals, signalled) = (Signals::new(ending_signals())?, shard.clone());
    std::thread::spawn(move || signals.forever().next().map(|_| signalled.close()));
    let server = Server::start(shard.clone(), listener, access, runtime);
    let server = server.context("cannot serve; check --tls-cert and --tls-key if they are set")?;
    tracing::info!("listening on {}", server.address());

    runtime.block_on(async {
        shard.closed().await;
        server.stop().await
    })?;
    tracing::info!("stopped");
    Ok(0)
}

fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| {
        format!("cannot listen on {address:?}; it must be a free HOST:PORT of this machine")
    })
}
