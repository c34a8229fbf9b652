//! Calls that return at once, and run in the order that the barriers give.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{FutureExt, TryFutureExt};
use rowferry_paddle::Connection;
use rowferry_pserver::{ClientError, Threads};

use super::scope::{Entry, Op, Scope, wait_for_gpu};
use crate::{Error, Gpu, Place, Result, Variable};

/// As for Paddle's trainers.
const TIMEOUT: Duration = Duration::from_secs(180);
/// The threads that wait for GPUs.
const THREADS: usize = 4;

/// The settings of a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    addresses: Vec<String>,
    trainer: u32,
    timeout: Duration,
}

impl ClientBuilder {
    /// This trainer's number. The default is 0.
    pub fn trainer(self, trainer: u32) -> Self {
        Self { trainer, ..self }
    }

    /// The longest wait for a server to listen, and for each call. The default is three minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Waits for all servers.
    pub fn connect(self) -> Result<Client> {
        let threads =
            Threads::start(THREADS).map_err(Error::cannot("start the client's threads"))?;
        let open = self
            .addresses
            .iter()
            .map(|address| Connection::open(address, self.trainer, self.timeout));
        let servers = threads.handle().block_on(try_join_all(open)).map_err(Error::from_client)?;
        Ok(Client { servers, threads, barrier: None, since_barrier: Vec::new() })
    }
}

/// One trainer of a Paddle job. A server is named by its place among the addresses.
///
/// Every call but [`wait`](Self::wait) and [`complete`](Self::complete) returns at once. A barrier starts
/// once all earlier calls have ended, and a later call once the barrier has. Between two barriers,
/// a call waits only for the variable that it sends. After a failure, nothing that waits for it is
/// sent. Dropping the client drops the calls that have not ended.
///
/// ```no_run
/// use rowferry::paddle::{Client, Scope};
/// use rowferry::{Place, Tensor};
///
/// let mut client = Client::builder(["127.0.0.1:7164"]).connect()?;
/// let mut scope = Scope::new();
/// scope.set("w@GRAD.trainer_0", Tensor::from_vec(&[2], vec![0.5f32, -0.5])?);
/// client.send(0, &scope, "w@GRAD.trainer_0")?;
/// client.batch_barrier();
/// client.get(0, &mut scope, "w")?;
/// client.fetch_barrier(&mut scope, &[Place::Cpu])?;
/// println!("{:?}", scope.get("w")?);
/// client.complete()?;
/// # Ok::<(), rowferry::Error>(())
/// ```
pub struct Client {
    servers: Vec<Connection>,
    threads: Threads,
    barrier: Option<Op<()>>,
    since_barrier: Vec<Op<()>>,
}

impl Client {
    /// A client of the servers at these `HOST:PORT`s.
    pub fn builder(addresses: impl IntoIterator<Item = impl Into<String>>) -> ClientBuilder {
        let addresses = addresses.into_iter().map(Into::into).collect();
        ClientBuilder { addresses, trainer: 0, timeout: TIMEOUT }
    }

    fn server(&self, server: usize) -> Result<Connection> {
        let count = self.servers.len();
        let unknown =
            || Error::invalid(format!("there is no server {server}: the client has {count}"));
        self.servers.get(server).cloned().ok_or_else(unknown)
    }

    fn start<T: Clone + Send + Sync + 'static>(
        &mut self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Op<T> {
        let barrier = self.barrier.clone();
        let task = self.threads.handle().spawn(async {
            if let Some(barrier) = barrier {
                barrier.await?;
            }
            work.await
        });
        let dropped = |_| Err(Error::aborted("the client was dropped before the call had ended"));
        let op = task.map(move |ended| ended.unwrap_or_else(dropped)).boxed().shared();
        self.since_barrier
            .retain(|earlier| !matches!(earlier.clone().now_or_never(), Some(Ok(()))));
        self.since_barrier.push(op.clone().map_ok(drop).boxed().shared());
        op
    }

    /// Sends the scope's variable `name`, such as `w@GRAD.trainer_0`.
    pub fn send(&mut self, server: usize, scope: &Scope, name: &str) -> Result<()> {
        let server = self.server(server)?;
        let input = scope.input(name, self.threads.executor().clone())?;
        let name = name.to_owned();
        drop(self.start(async move {
            server.send(&name, input.await?).await.map_err(Error::from_client)
        }));
        Ok(())
    }

    fn receive(
        &mut self,
        scope: &mut Scope,
        name: &str,
        call: impl Future<Output = Result<Variable, ClientError>> + Send + 'static,
    ) {
        let op = self.start(call.map_err(Error::from_client));
        scope.replace(name, Entry::Host(op.clone()));
        scope.received.insert(name.to_owned(), op);
    }

    /// Reads the whole parameter `name` into the scope.
    pub fn get(&mut self, server: usize, scope: &mut Scope, name: &str) -> Result<()> {
        let server = self.server(server)?;
        let remote = name.to_owned();
        self.receive(scope, name, async move { server.get(&remote).await });
        Ok(())
    }

    /// Reads a row of `table` for each id, as the scope's dense variable `name`.
    pub fn prefetch(
        &mut self,
        server: usize,
        table: &str,
        ids: &[u64],
        scope: &mut Scope,
        name: &str,
    ) -> Result<()> {
        let server = self.server(server)?;
        let table = table.to_owned();
        let ids = ids.to_vec();
        self.receive(scope, name, async move { server.prefetch(&table, ids).await });
        Ok(())
    }

    fn on_all_servers<F>(&mut self, call: impl Fn(Connection) -> F)
    where
        F: Future<Output = Result<(), ClientError>> + Send + 'static,
    {
        let earlier = std::mem::take(&mut self.since_barrier);
        let calls = try_join_all(self.servers.iter().cloned().map(call));
        let op = self.start(async {
            try_join_all(earlier).await?;
            calls.await.map(drop).map_err(Error::from_client)
        });
        self.barrier = Some(op);
    }

    /// Tells all servers that this trainer has sent its gradients.
    pub fn batch_barrier(&mut self) {
        self.on_all_servers(|server| async move { server.batch_barrier().await });
    }

    /// Tells all servers that this trainer has read its parameters. Then it delivers all that the
    /// scope has received since its last fetch barrier to each of `places`.
    pub fn fetch_barrier(&mut self, scope: &mut Scope, places: &[Place]) -> Result<()> {
        let gpus =
            places.iter().filter(|&&place| place != Place::Cpu).map(|&place| Gpu::new(place));
        let gpus = gpus.collect::<Result<Vec<_>>>()?;
        self.on_all_servers(|server| async move { server.fetch_barrier().await });
        for (name, received) in std::mem::take(&mut scope.received) {
            for &gpu in &gpus {
                let executor = self.threads.executor().clone();
                let upload = move |variable: Variable| {
                    wait_for_gpu(executor, move || gpu.upload(variable.values()).map(Arc::new))
                };
                let delivery = self.start(received.clone().and_then(upload));
                scope.delivered.insert((name.clone(), gpu.0.ordinal()), delivery);
            }
        }
        Ok(())
    }

    /// Waits for all calls so far, and returns the error of one that has failed.
    ///
    /// That error is then spent, unless a barrier has waited for the call.
    pub fn wait(&mut self) -> Result<()> {
        let mut calls = std::mem::take(&mut self.since_barrier);
        if let Some(barrier) = &self.barrier {
            calls.insert(0, barrier.clone());
        }
        futures_executor::block_on(futures_util::future::join_all(calls)).into_iter().collect()
    }

    /// Waits for all calls, and then tells all servers to go on without this trainer.
    pub fn complete(mut self) -> Result<()> {
        let earlier = self.wait();
        self.barrier = None;
        self.on_all_servers(|server| async move { server.complete().await });
        earlier.and(self.wait())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Client({} servers)", self.servers.len())
    }
}
