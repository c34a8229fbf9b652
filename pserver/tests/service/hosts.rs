//! Workers that share memory within a host, and calls between hosts.

use std::io::{Read, Write};
use std::net::TcpStream;

use prost::Message;
use rowferry_kernels::mix64;
use rowferry_pserver::proto::{BundleRequest, BundledCall, PrefetchRequest};
use rowferry_pserver::{Neighbours, limits, serve_metrics, serve_neighbours, shard_of};
use rowferry_serialization::{Envelope, bytes_of};
use rowferry_shm::{Inbox, Rings};
use rowferry_tensor::DType;
use tonic::Code;

use super::proxy::Proxy;
use super::*;

/// The workers' clients, and a proxy in front of each shard.
struct Job {
    clients: Vec<Client>,
    proxies: Vec<Proxy>,
    shards: Vec<Arc<Shard>>,
    table: Arc<proto::Table>,
    cluster: Cluster,
}

impl Job {
    /// With no `servers`, each worker holds a shard.
    fn start(hosts: &[&[usize]], servers: usize, timeout: Duration) -> Self {
        let workers = hosts.concat().len();
        let shards: Vec<_> =
            (0..if servers == 0 { workers } else { servers }).map(|_| empty_shard()).collect();
        let cluster = Cluster::of(shards.clone(), Duration::from_secs(60));
        let runtime = cluster.runtime.handle();
        let proxies: Vec<_> = cluster.servers.iter().map(|it| Proxy::start(it.address())).collect();
        let mut clients = Vec::new();
        for (host, ranks) in hosts.iter().enumerate() {
            let inboxes: Vec<_> =
                ranks.iter().map(|_| Inbox::create(ranks.len()).unwrap()).collect();
            let addresses: Vec<_> = inboxes.iter().map(Inbox::address).collect();
            let held: Vec<_> = ranks.iter().map(|&rank| (servers == 0).then_some(rank)).collect();
            for (own, (&rank, inbox)) in ranks.iter().zip(inboxes).enumerate() {
                let neighbours = Neighbours::new(own, ranks.len(), &held);
                let mut settings = Settings { timeout, host, ..settings(rank, workers) };
                settings.neighbours = Some(neighbours.clone());
                settings.hosts = match servers {
                    0 => hosts.iter().filter(|it| *it != ranks).map(|it| it.to_vec()).collect(),
                    _ => (0..servers).map(|server| vec![server]).collect(),
                };
                let mut links: Vec<_> =
                    proxies.iter().map(|it| Address::Remote(it.address.to_string())).collect();
                let shard = held[own].map(|rank| shards[rank].clone());
                if let Some(shard) = &shard {
                    links[rank] = Address::Local(shard.clone());
                }
                let client = Client::new(links, settings, runtime).unwrap();
                let rings = Rings::open(inbox, own, &addresses).unwrap();
                serve_neighbours(neighbours, rings, shard, Some(&client), runtime).unwrap();
                clients.push((rank, client));
            }
        }
        clients.sort_by_key(|&(rank, _)| rank);
        let clients: Vec<_> = clients.into_iter().map(|(_, client)| client).collect();
        let table = sgd_table(4, 0.0);
        for client in &clients {
            client.join().wait().unwrap();
            client.declare((*table).clone()).wait().unwrap();
        }
        Self { clients, proxies, shards, table, cluster }
    }

    fn round(&self, ids: impl Fn(usize) -> Vec<u64>, value: impl Fn(usize) -> f32) {
        let send = |(rank, client)| push(client, &self.table, 1.0, &ids(rank), |_| value(rank));
        for sent in self.clients.iter().enumerate().map(send).collect::<Vec<_>>() {
            sent.wait().unwrap();
        }
    }

    fn calls_answered(&self, shard: usize, method: &str) -> usize {
        self.metric(shard, &format!("rowferry_call_seconds_count{{method=\"{method}\"}} "))
    }

    fn metric(&self, shard: usize, name: &str) -> usize {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        serve_metrics(self.shards[shard].clone(), listener, self.cluster.runtime.handle()).unwrap();
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).unwrap();
        page.lines().find_map(|line| line.strip_prefix(name)).map_or(0, |it| it.parse().unwrap())
    }
}

const TIMEOUT: Duration = Duration::from_secs(60);

#[test]
fn every_layout_of_hosts_sums_in_rank_order_whatever_the_size_of_the_batches() {
    let layouts: [(&[&[usize]], usize); 5] = [
        (&[&[0, 1, 2, 3]], 0),
        (&[&[0, 2], &[1, 3]], 0),
        (&[&[0], &[1, 2, 3]], 0),
        (&[&[0, 3], &[1], &[2]], 0),
        (&[&[0, 1, 3], &[2]], 2),
    ];
    // These add up to 1 in rank order, and to 0 or 2 if a host adds its own first.
    let value = |rank: usize| 4.0 * [1e8, 1.0, -1e8, 1.0][rank];
    for (hosts, servers) in layouts {
        let job = Job::start(hosts, servers, TIMEOUT);
        let mut expected = vec![0.0f32; 200_000];
        for round in 0..8 {
            // The largest is too much for a bundle, and for a ring.
            let count =
                |rank| [0, 1, 300, 300, 200_000][mix64(round * 4 + rank as u64) as usize % 5];
            job.round(|rank| (0..count(rank)).collect(), value);
            for (id, row) in (0..).zip(&mut expected) {
                let terms = (0..4).filter(|&rank| id < count(rank)).map(|rank| value(rank) / 4.0);
                *row -= terms.sum::<f32>();
            }
        }
        for (client, count) in job.clients.iter().zip([0, 1, 1000, 200_000]) {
            let rows = pull(client, &job.table, &Vec::from_iter(0..count)).unwrap();
            assert!(rows.iter().zip(&expected).all(|(row, &it)| *row == [it; 4]), "{hosts:?}");
        }
    }
}

#[test]
fn a_host_calls_one_shard_of_each_other_host() {
    let job = Job::start(&[&[0, 1, 2], &[3, 4, 5]], 0, TIMEOUT);
    let before: Vec<_> = job.proxies.iter().map(Proxy::bytes).collect();
    for _ in 0..5 {
        job.round(|_| (0..6000).collect(), |_| 1.0);
    }
    let has_rows = |(proxy, before): (&Proxy, _)| proxy.bytes() - before > 10_000usize;
    let called: Vec<bool> = job.proxies.iter().zip(before).map(has_rows).collect();
    assert_eq!(called, [false, true, false, true, false, false]);
}

#[test]
fn a_running_server_gets_a_call_from_each_host_and_not_from_each_worker() {
    let job = Job::start(&[&[0, 1, 2, 3], &[4, 5, 6, 7]], 2, TIMEOUT);
    for _ in 0..20 {
        job.round(|_| (0..100).collect(), |_| 1.0);
    }
    for server in 0..2 {
        assert_eq!(job.calls_answered(server, "Send"), 8 * 20);
        // On a busy machine, a worker may be too late to share.
        assert!((2 * 20..3 * 20).contains(&job.calls_answered(server, "Bundle")));
    }
}

#[test]
fn only_the_late_worker_of_a_host_is_blamed() {
    let job = Job::start(&[&[0, 1], &[2, 3]], 1, Duration::from_secs(3));
    let sent = [0, 1, 3].map(|rank| push(&job.clients[rank], &job.table, 1.0, &[7], |_| 1.0));
    for sent in sent {
        let error = sent.wait().unwrap_err();
        assert!(error.is_timeout() && error.to_string().contains("from ranks [2] in"), "{error}");
    }
}

#[test]
fn a_worker_whose_part_of_a_bundle_is_refused_hears_why_at_once() {
    let job = Job::start(&[&[0, 1], &[2, 3]], 0, TIMEOUT);
    let id = (0..).find(|&id| shard_of(id, 4) == 3).unwrap();
    let value = |rank| if rank == 1 { f32::NAN } else { 1.0 };
    let sent =
        [0, 1, 2, 3].map(|rank| push(&job.clients[rank], &job.table, 1.0, &[id], |_| value(rank)));
    let error = sent[1].wait_for(TIMEOUT / 2).unwrap().unwrap_err().to_string();
    assert!(error.starts_with("shard 3 at") && error.contains("NaN"), "{error}");
}

#[test]
fn a_long_look_up_holds_nothing_on_the_server_while_its_round_is_open() {
    let job = Job::start(&[&[0], &[1]], 1, TIMEOUT);
    let selection = Arc::new(Selection::new(&Vec::from_iter(0..800_000), 1));
    let (lookup, rows) = Lookup::new(job.table.clone(), selection, Precision::F32);
    let nothing = Contribution { optimizer: String::new(), weight: 1.0, gradients: Vec::new() };
    let sent = job.clients[0].send(nothing, vec![lookup]);
    while job.metric(0, "rowferry_waiting_ranks ") == 0 {
        assert!(sent.wait_for(Duration::from_millis(10)).is_none());
    }
    assert!(sent.wait_for(Duration::from_millis(500)).is_none());
    assert_eq!(job.metric(0, "rowferry_waiting_ranks "), 1);
    push(&job.clients[1], &job.table, 1.0, &[799_999], |_| 2.0).wait().unwrap();
    assert_eq!(rows.wait().unwrap().into_values().unwrap().last(), Some(&-1.0));
}

#[test]
fn a_bundle_whose_reply_is_lost_counts_once() {
    let job = Job::start(&[&[0, 1]], 1, TIMEOUT);
    job.proxies[0].swallow_replies();
    let sent = [0, 1].map(|rank| push(&job.clients[rank], &job.table, 1.0, &[7], |_| 1.0));
    while job.calls_answered(0, "Send") < 2 {
        assert!(sent[0].wait_for(Duration::from_millis(10)).is_none());
    }
    job.proxies[0].cut();
    for sent in sent {
        sent.wait().unwrap();
    }
    assert_eq!(pull(&job.clients[1], &job.table, &[7]).unwrap(), [[-1.0; 4]]);
}

#[test]
fn a_bundle_past_its_limits_or_for_another_server_is_refused() {
    let job = Job::start(&[&[0]], 1, TIMEOUT);
    let ids = Envelope::dense("w", DType::I64, &[100], bytes_of(vec![7i64; 100])).unwrap();
    let lookups = vec![proto::Lookup { ids: Some(ids), precision: 0 }];
    let request = PrefetchRequest { lookups, ..Default::default() }.encode_to_vec();
    let status = |shard, method: &str, calls, reply_bytes: usize| {
        let call =
            BundledCall { shard, method: method.to_owned(), request: request.clone().into() };
        let bundle = BundleRequest { calls: vec![call; calls], reply_bytes: reply_bytes as u64 };
        let message = bundle.encode_to_vec();
        super::raw::call_for(TIMEOUT, &job.cluster, "Bundle", message, TOKEN).unwrap().code()
    };
    assert_eq!(status(0, "Prefetch", 2, 3200), Code::Ok);
    assert_eq!(status(0, "Prefetch", 2, 3199), Code::OutOfRange);
    assert_eq!(status(0, "Prefetch", 1, limits::BUNDLE_BYTES + 1), Code::OutOfRange);
    assert_eq!(
        status(0, "Prefetch", limits::BUNDLED_CALLS + 1, limits::BUNDLE_BYTES),
        Code::OutOfRange
    );
    assert_eq!(status(1, "Prefetch", 1, 1600), Code::FailedPrecondition);
    assert_eq!(status(0, "Bundle", 1, 1600), Code::InvalidArgument);
}
