//! The service and its client, over real gRPC on loopback.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use rowferry_pserver::proto::initializer::Distribution;
use rowferry_pserver::proto::{self, Caller, Rule};
use rowferry_pserver::{
    Address, Client, ClientError, Contribution, Gradient, Lookup, Selection, Server, Settings,
    Shard, Ticket,
};
use tokio::runtime::Runtime;

const TOKEN: &str = "sesame";

struct Cluster {
    runtime: Runtime,
    servers: Vec<Server>,
}

impl Cluster {
    fn start(shards: usize) -> Self {
        let runtime = Runtime::new().unwrap();
        let serve = |_| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            Server::start(Shard::new(), listener, TOKEN, runtime.handle()).unwrap()
        };
        Self { servers: (0..shards).map(serve).collect(), runtime }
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

fn settings(worker: usize, workers: usize) -> Settings {
    let (caller, timeout) = (Caller { job: 1, incarnation: 0 }, Duration::from_secs(20));
    Settings { caller, worker, workers, token: TOKEN.to_owned(), timeout }
}

fn sgd_table(width: u32, start: f32) -> Arc<proto::Table> {
    let initializer = proto::Initializer { distribution: Some(Distribution::Constant(start)) };
    let (name, rule) = ("w".to_owned(), Rule::Sgd.into());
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
) -> Ticket<()> {
    let selection = Arc::new(Selection::new(ids, client.shards()));
    let values = selection.ids().iter().flat_map(|&id| vec![value(id); table.width as usize]);
    let optimizer = proto::Optimizer { rule: Rule::Sgd.into(), lr, ..Default::default() };
    let gradients =
        vec![Gradient::new(table.clone(), optimizer, selection.clone(), values.collect())];
    client.send(Contribution { optimizer: String::new(), weight: 1.0, gradients }, Vec::new())
}

fn pull(
    client: &Client,
    table: &Arc<proto::Table>,
    ids: &[u64],
) -> Result<Vec<Vec<f32>>, ClientError> {
    let selection = Arc::new(Selection::new(ids, client.shards()));
    let (lookup, ticket) = Lookup::new(table.clone(), selection.clone());
    client.prefetch(vec![lookup]);
    let values = ticket.wait()?.into_values()?;
    let rows: Vec<&[f32]> = values.chunks(table.width as usize).collect();
    Ok(selection.index().iter().map(|&at| rows[at as usize].to_vec()).collect())
}

#[test]
fn an_asynchronous_prefetch_returns_the_rows_in_order_and_the_server_stops_cleanly() {
    let (cluster, table) = (Cluster::start(1), sgd_table(10, 0.0));
    let client = cluster.worker(0, 1, &table);
    push(&client, &table, 1.0, &(0..10).collect::<Vec<_>>(), |id| -(id as f32)).wait().unwrap();

    let (lookup, ticket) = Lookup::new(table, Arc::new(Selection::new(&[0, 2, 4, 6, 8], 1)));
    client.prefetch(vec![lookup]);
    let values = ticket.wait().unwrap().into_values().unwrap();

    assert_eq!(*values, [[0.0; 10], [2.0; 10], [4.0; 10], [6.0; 10], [8.0; 10]].concat());
    let address = cluster.servers[0].address();
    cluster.stop();
    assert!(std::net::TcpStream::connect(address).is_err());
}

#[test]
fn ten_megabytes_go_both_ways_with_default_settings() {
    let (cluster, table) = (Cluster::start(1), sgd_table(128, 0.0));
    let client = cluster.worker(0, 1, &table);
    let ids: Vec<u64> = (0..20_000).collect();
    push(&client, &table, 1.0, &ids, |id| -(id as f32)).wait().unwrap();
    let rows = pull(&client, &table, &ids).unwrap();
    assert!(rows.iter().zip(ids).all(|(row, id)| *row == [id as f32; 128]));
}

#[test]
fn a_prefetch_after_a_send_waits_for_the_other_worker_and_sees_the_update() {
    let (cluster, table) = (Cluster::start(2), sgd_table(1, 1.0));
    let (first, second) = (cluster.worker(0, 2, &table), cluster.worker(1, 2, &table));
    let _sent = push(&first, &table, 0.1, &[], |_| 0.0);
    let (lookup, ticket) = Lookup::new(table.clone(), Arc::new(Selection::new(&[5], 2)));
    first.prefetch(vec![lookup]);
    assert!(ticket.wait_for(Duration::from_millis(100)).is_none());
    assert_eq!(pull(&second, &table, &[5]).unwrap(), [[1.0]]);

    push(&second, &table, 0.1, &[5], |_| 2.0).wait().unwrap();
    assert_eq!(*ticket.wait().unwrap().into_values().unwrap(), [0.9]);
}

#[test]
fn a_wrong_token_is_refused() {
    let cluster = Cluster::start(1);
    let client = cluster.client_with(Settings { token: "sesamf".to_owned(), ..settings(0, 1) });
    assert!(client.join().wait().unwrap_err().to_string().contains("token is wrong"));
}

#[test]
fn a_round_that_never_fills_names_the_missing_rank() {
    let (cluster, table) = (Cluster::start(1), sgd_table(1, 1.0));
    let client =
        cluster.client_with(Settings { timeout: Duration::from_millis(200), ..settings(0, 2) });
    client.join().wait().unwrap();
    client.declare((*table).clone()).wait().unwrap();
    let error = push(&client, &table, 0.1, &[1], |_| 1.0).wait().unwrap_err();
    assert!(error.is_timeout() && error.to_string().contains("ranks [1]"), "{error}");
}

#[test]
fn stopping_the_server_wakes_a_parked_send() {
    let (cluster, table) = (Cluster::start(1), sgd_table(1, 1.0));
    let client = cluster.worker(0, 2, &table);
    let parked = push(&client, &table, 0.1, &[1], |_| 1.0);
    assert!(parked.wait_for(Duration::from_millis(200)).is_none());
    let Cluster { runtime, mut servers } = cluster;
    runtime.block_on(servers.remove(0).stop()).unwrap();
    assert!(parked.wait().unwrap_err().to_string().contains("shutting down"));
}

#[test]
fn a_closed_port_fails_in_time_and_is_named() {
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let runtime = Runtime::new().unwrap();
    let client =
        Client::new(vec![Address::Remote(address.clone())], settings(0, 1), runtime.handle());
    let outcome = client.unwrap().join().wait_for(Duration::from_secs(15));
    let error = outcome.expect("the call hung").unwrap_err().to_string();
    assert!(error.contains(&address) && error.contains("cannot be reached"), "{error}");
}
