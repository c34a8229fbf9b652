//! The service and its client, over real gRPC on loopback.

mod client;
mod hosts;
mod in_flight;
mod leases;
mod proxy;
mod raw;
mod saving;
mod scale;
mod simulation;
mod store;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use rowferry_pserver::proto::initializer::Distribution;
use rowferry_pserver::proto::{self, Caller, Precision, Rule};
use rowferry_pserver::{
    Access, Address, Client, ClientError, Contribution, Gradient, Lookup, PendingCall, Selection,
    Server, Settings, Shard,
};
use tokio::runtime::Runtime;

const TOKEN: &str = "sesame";

struct Cluster {
    runtime: Runtime,
    servers: Vec<Server>,
}

impl Cluster {
    fn start(shards: usize) -> Self {
        Self::of((0..shards).map(|_| empty_shard()).collect(), Duration::from_secs(60))
    }

    fn of(shards: Vec<Arc<Shard>>, stall: Duration) -> Self {
        let runtime = Runtime::new().unwrap();
        let serve = |shard| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let access = Access { token: Some(TOKEN.to_owned()), ..Access::default() };
            Server::with_stall_timeout(shard, listener, access, runtime.handle(), stall).unwrap()
        };
        Self { servers: shards.into_iter().map(serve).collect(), runtime }
    }

    fn client_with(&self, settings: Settings) -> Client {
        let addresses = self.servers.iter().map(|s| Address::Remote(s.address().to_string()));
        Client::new(addresses.collect(), settings, self.runtime.handle()).unwrap()
    }

    fn worker(&self, worker: usize, workers: usize, table: &proto::Table) -> Client {
        let client = self.client_with(settings(worker, workers));
        client.join().wait().unwrap();
        client.declare(table.clone()).wait().unwrap();
        client
    }

    fn stop(self) {
        for server in self.servers {
            self.runtime.block_on(server.stop()).unwrap();
        }
    }
}

fn empty_shard() -> Arc<Shard> {
    Shard::new(
        None,
        rowferry_pserver::Storage::None,
        Arc::new(rowferry_kernels::Executor::new(2).unwrap()),
    )
}

fn settings(worker: usize, workers: usize) -> Settings {
    let job = Caller { job: 1, incarnation: 0 };
    Settings::new(Some((job, worker, workers)), TOKEN, Duration::from_secs(20))
}

fn sgd_table(width: u32, start: f32) -> Arc<proto::Table> {
    let initializer = proto::Initializer { distribution: Some(Distribution::Constant(start)) };
    let name = "w".to_owned();
    let rule = Rule::Sgd.into();
    Arc::new(proto::Table {
        name,
        width,
        rule,
        initializer: Some(initializer),
        ..Default::default()
    })
}

/// Sends the gradient `value(id)` in every column, for SGD at rate `lr`.
fn push(
    client: &Client,
    table: &Arc<proto::Table>,
    lr: f64,
    ids: &[u64],
    value: impl Fn(u64) -> f32,
) -> PendingCall<()> {
    let selection = Arc::new(Selection::new(ids, client.shards()));
    let values = selection.ids().iter().flat_map(|&id| vec![value(id); table.width as usize]);
    let optimizer = proto::Optimizer { rule: Rule::Sgd.into(), lr, ..Default::default() };
    let gradients = vec![Gradient::new(
        table.clone(),
        optimizer,
        selection.clone(),
        values.collect::<Vec<_>>().into(),
        Precision::F32,
    )];
    client.send(Contribution { optimizer: String::new(), weight: 1.0, gradients }, Vec::new())
}

fn pull(
    client: &Client,
    table: &Arc<proto::Table>,
    ids: &[u64],
) -> Result<Vec<Vec<f32>>, ClientError> {
    let selection = Arc::new(Selection::new(ids, client.shards()));
    let (lookup, pending) = Lookup::new(table.clone(), selection.clone(), Precision::F32);
    client.prefetch(vec![lookup]);
    let values = pending.wait()?.into_values()?;
    let rows: Vec<&[f32]> = values.chunks(table.width as usize).collect();
    Ok(selection.index().iter().map(|&at| rows[at as usize].to_vec()).collect())
}
