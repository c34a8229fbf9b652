//! What must not grow with the number of workers or shards.

use std::net::TcpStream;
use std::time::Instant;

use rowferry_kernels::mix64;
use rowferry_pserver::proto::Combine;
use rowferry_pserver::{run_scoped, shard_of};
use rowferry_serialization::{Envelope, bytes_of};
use rowferry_tensor::DType;

use super::proxy::Proxy;
use super::*;

fn word(value: i64) -> Envelope {
    Envelope::dense("", DType::I64, &[1], bytes_of(vec![value])).unwrap()
}

/// Gathers `words`, one from each worker, and returns the bytes that this took for each.
fn gather(words: &[i64]) -> usize {
    let cluster = Cluster::start(1);
    let proxy = Proxy::start(cluster.servers[0].address());
    let join = |worker| {
        let addresses = vec![Address::Remote(proxy.address.to_string())];
        let client =
            Client::new(addresses, settings(worker, words.len()), cluster.runtime.handle());
        client.inspect(|client| client.join().wait().unwrap()).unwrap()
    };
    let clients: Vec<Client> = (0..words.len()).map(join).collect();
    let before = proxy.bytes();
    let offer = |(client, &own): (&Client, _)| {
        let mut channel = client.exchange_channel("channel".to_owned());
        cluster
            .runtime
            .spawn(async move { channel.exchange(Combine::Gather, 0.0, vec![word(own)]).await })
    };
    for task in clients.iter().zip(words).map(offer).collect::<Vec<_>>() {
        let gathered = cluster.runtime.block_on(task).unwrap().unwrap().remove(0);
        let gathered = gathered.iter().map(|word| word.values::<i64>().unwrap()[0]);
        assert_eq!(gathered.collect::<Vec<_>>(), words);
    }
    (proxy.bytes() - before) / words.len()
}

#[test]
fn gathering_what_all_workers_agree_on_costs_each_the_same_at_any_size() {
    let few = gather(&[7; 2]);
    let many = gather(&[7; 24]);
    // A word for each of the other 22 workers would be more than this.
    assert!(many < few + 22 * 8, "{few} {many}");
    assert!(gather(&[[7; 23].as_slice(), &[8]].concat()) > many + 22 * 8);
}

#[test]
fn a_worker_that_waits_on_many_shards_sends_8_pings_a_second_in_all() {
    const SHARDS: usize = 16;
    let cluster = Cluster::start(1);
    cluster.client_with(settings(0, 2)).join().wait().unwrap();
    // One server stands for all shards: it parks every repeat of a call too.
    let proxy = Proxy::start(cluster.servers[0].address());
    let start = Instant::now();
    let addresses = (0..SHARDS).map(|_| Address::Remote(proxy.address.to_string())).collect();
    let client = Client::new(addresses, settings(0, 2), cluster.runtime.handle()).unwrap();
    let mut channel = client.exchange_channel("channel".to_owned());
    let exchange = channel.exchange(Combine::Sum, 0.0, vec![word(1); SHARDS]);
    run_scoped(cluster.runtime.handle(), exchange, |parked| {
        while proxy.pings() < SHARDS {
            assert!(parked.wait_for(Duration::from_millis(10)).is_none());
        }
    });
    assert!(proxy.pings() as f64 <= 8.0 * start.elapsed().as_secs_f64());
}

#[test]
fn a_busy_server_has_room_for_256_callers() {
    // Nothing drives this runtime, so the server accepts nobody.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = Server::start(empty_shard(), listener, Access::default(), runtime.handle());
    let address = server.unwrap().address();
    let call = |_| TcpStream::connect_timeout(&address, Duration::from_secs(5)).ok();
    assert_eq!((0..256).map_while(call).count(), 256);
}

#[test]
fn an_id_that_fills_half_of_every_batch_does_not_overload_its_shard() {
    const SHARDS: usize = 256;
    // The other half is spread over a billion ids by Zipf's law.
    let id = |draw: u64| match draw % 2 {
        0 => 7,
        _ => 1e9f64.powf(mix64(draw) as f64 / u64::MAX as f64) as u64,
    };
    let mut rows = [0; SHARDS];
    for worker in 0..16 {
        let batch: Vec<u64> = (worker << 16..(worker + 1) << 16).map(id).collect();
        for &id in Selection::new(&batch, SHARDS).ids() {
            rows[shard_of(id, SHARDS)] += 1;
        }
    }
    let busiest = rows.into_iter().max().unwrap();
    let mean = rows.iter().sum::<usize>() / SHARDS;
    assert!(busiest < mean * 5 / 4, "{busiest} {mean}");
}
