//! The threads on which a process makes its calls and, if it has one, serves its shard.

use std::net::{IpAddr, TcpListener};
use std::sync::Arc;

use rowferry_pserver::{Access, Server, Shard};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::{Error, Result};

/// One I/O thread keeps this many compute threads busy.
const THREADS_PER_IO_THREAD: usize = 4;

pub(crate) struct Hosting {
    runtime: Option<Runtime>,
    handle: Handle,
}

impl Hosting {
    pub(crate) fn start(threads: usize) -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(threads.div_ceil(THREADS_PER_IO_THREAD))
            .max_blocking_threads(threads)
            .thread_name("rf-rows")
            .enable_all()
            .build()
            .map_err(Error::cannot("start the I/O threads"))?;
        Ok(Self { handle: runtime.handle().clone(), runtime: Some(runtime) })
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Serves `shard` on a free port until this value is dropped, and returns the address.
    pub(crate) fn serve(
        &self,
        shard: Arc<Shard>,
        interface: IpAddr,
        token: &str,
    ) -> Result<String> {
        let server = TcpListener::bind((interface, 0))
            .and_then(|listener| {
                Server::start(
                    shard,
                    listener,
                    Access { token: Some(token.to_owned()), tls: None },
                    &self.handle,
                )
            })
            .map_err(Error::cannot(format!("listen on {interface}")))?;
        Ok(server.address().to_string())
    }
}

impl Drop for Hosting {
    fn drop(&mut self) {
        // A failed job must not wait for work in progress.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
