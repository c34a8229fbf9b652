//! `rowferry serve`.

use std::fs::DirEntry;
use std::hash::{BuildHasher, RandomState};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rowferry_cluster::supervisor::ending_signals;
use rowferry_paddle as paddle;
use rowferry_pserver::proto::WhenFull;
use rowferry_pserver::{MemoryCap, Server, Shard, Snapshots, Storage, Threads, serve_metrics};
use signal_hook::iterator::Signals;

use crate::arguments::{Serve, WhenFullName};
use crate::listening::{bind, threads};
use crate::{token, tuning};

/// With a server's name, its own folder in its `--checkpoint-root`.
const SERVER_FOLDER: &str = "server-";
const CLOSE_POLL: Duration = Duration::from_millis(50);

pub(crate) fn run(arguments: &Serve) -> Result<u8> {
    arguments.server.start_log();
    if let Some(config) = &arguments.paddle {
        return serve_paddle(arguments, config);
    }
    let (listener, mut access) = arguments.server.open("read and change the rows")?;
    access.read_token = arguments.read_token_file.as_deref().map(token::read).transpose()?;
    ensure!(
        access.token.is_none() || access.token != access.read_token,
        "--read-token-file has the same token as --token-file, so its holders could change rows; make another"
    );

    if let Some(file) = &arguments.timeline {
        start_timeline(file, listener.local_addr()?)?;
    }

    arguments.memory.check()?;
    let when_full = match arguments.memory.when_full() {
        WhenFullName::Refuse => WhenFull::Refuse,
        WhenFullName::Evict => WhenFull::Evict,
        WhenFullName::Spill => WhenFull::Spill,
    };
    let cap = arguments.memory.max_memory.map(|size| MemoryCap { bytes: size.as_u64(), when_full });
    let root = arguments.checkpoint_root.as_deref().map(checkpoint_root).transpose()?;
    let storage = root.clone().map_or(Storage::None, Storage::Under);
    let threads = Threads::start(threads(arguments.threads))?;
    let shard = Shard::with_spill_dir(
        cap,
        arguments.memory.spill_dir.clone(),
        storage,
        threads.executor().clone(),
    );
    let runtime = threads.handle();
    if let Some(address) = &arguments.metrics {
        let listener = bind(address)?;
        tracing::info!("metrics are at http://{}/metrics", listener.local_addr()?);
        serve_metrics(shard.clone(), listener, runtime)?;
    }
    let signalled = shard.clone();
    on_ending_signal(move || signalled.close())?;
    let name = arguments.name.clone().unwrap_or(default_name(listener.local_addr()?));
    let snapshots = root.map(|root| restore(&root, &name, &shard)).transpose()?;
    let served = Server::start(shard.clone(), listener, access, runtime)
        .context("cannot serve; check --tls-cert and --tls-key if they are set")
        .and_then(|server| {
            tracing::info!("listening on {}", server.address());
            trim_until_closed(&shard);
            Ok(runtime.block_on(server.stop())?)
        });
    match snapshots {
        Some(snapshots) => {
            let saved = snapshots.save(&shard).inspect_err(|_| shard.log_lost_rows());
            saved.context("cannot save the tables")?;
        }
        None => shard.log_lost_rows(),
    }
    rowferry_timeline::flush();
    served?;
    tracing::info!("stopped");
    Ok(0)
}

fn trim_until_closed(shard: &Shard) {
    while !shard.is_closed() {
        std::thread::sleep(CLOSE_POLL);
        if shard.has_freed_memory() {
            tuning::return_freed_memory();
        }
    }
}

fn default_name(address: SocketAddr) -> String {
    let system = rustix::system::uname();
    format!("{}-{}", system.nodename().to_string_lossy().replace('/', "_"), address.port())
}

/// Gives `shard` the rows that the server of this name had when it stopped.
fn restore(root: &Path, name: &str, shard: &Shard) -> Result<Snapshots> {
    let folder = root.join(format!("{SERVER_FOLDER}{name}"));
    if !folder.exists() {
        let entries = root.read_dir().into_iter().flatten().flatten();
        let name_of = |entry: DirEntry| {
            Some(entry.file_name().to_str()?.strip_prefix(SERVER_FOLDER)?.to_owned())
        };
        let others: Vec<String> = entries.filter_map(name_of).take(8).collect();
        if !others.is_empty() {
            tracing::info!(
                "starting empty as {name:?}; to take the place of one of {others:?}, pass its --name"
            );
        }
    }
    Snapshots::restore(folder.clone(), shard).with_context(|| {
        format!(
            "cannot keep this server's rows in {}, where another --name would start empty",
            folder.display()
        )
    })
}

fn start_timeline(file: &Path, address: SocketAddr) -> std::io::Result<()> {
    // A job numbers its processes from 1, and servers in containers share their process id.
    let number = 1 << 30 | RandomState::new().hash_one(address) as u32 >> 2;
    let process = rowferry_timeline::Process { number, name: format!("server at {address}") };
    rowferry_timeline::start(file, None, process)
}

fn serve_paddle(arguments: &Serve, path: &Path) -> Result<u8> {
    let is_loopback = |address: SocketAddr| address.ip().is_loopback();
    ensure!(
        arguments.server.allow_unauthenticated
            || arguments.server.listen.to_socket_addrs().into_iter().flatten().all(is_loopback),
        "Paddle's protocol has no authentication, so anyone who can reach {} could read and change the model; pass --allow-unauthenticated to accept that",
        arguments.server.listen
    );
    // Paddle's own server saves relative to its working directory too.
    let root = checkpoint_root(arguments.checkpoint_root.as_deref().unwrap_or(".".as_ref()))?;
    let server = paddle::Config::read(path).and_then(|config| paddle::Server::new(&config, root));
    let server = server.map_err(|why| anyhow!("{}: {why}", path.display()))?;
    // A trainer takes an open port for a server that is ready.
    let listener = bind(&arguments.server.listen)?;
    let signalled = server.clone();
    on_ending_signal(move || signalled.close())?;
    tracing::info!("listening on {}", listener.local_addr()?);
    server.serve(listener)?;
    tracing::info!("stopped");
    Ok(0)
}

fn checkpoint_root(root: &Path) -> Result<PathBuf> {
    root.canonicalize().with_context(|| format!("cannot use --checkpoint-root {}", root.display()))
}

fn on_ending_signal(close: impl FnOnce() + Send + 'static) -> Result<()> {
    let mut signals = Signals::new(ending_signals())?;
    std::thread::spawn(move || {
        if signals.forever().next().is_some() {
            close();
        }
    });
    Ok(())
}
