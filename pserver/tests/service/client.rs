//! What the client gets from real servers.

use parking_lot::Mutex;
use tonic::body::Body;
use tonic::transport::Endpoint;
use tonic::transport::server::TcpIncoming;
use tower::ServiceExt;

use super::proxy::Proxy;
use super::*;

#[test]
fn an_asynchronous_prefetch_returns_the_rows_in_order_and_the_server_stops_cleanly() {
    let cluster = Cluster::start(1);
    let table = sgd_table(10, 0.0);
    let client = cluster.worker(0, 1, &table);
    push(&client, &table, 1.0, &(0..10).collect::<Vec<_>>(), |id| -(id as f32)).wait().unwrap();

    let (lookup, pending) =
        Lookup::new(table, Arc::new(Selection::new(&[0, 2, 4, 6, 8], 1)), Precision::F32);
    client.prefetch(vec![lookup]);
    let values = pending.wait().unwrap().into_values().unwrap();

    assert_eq!(*values, [[0.0; 10], [2.0; 10], [4.0; 10], [6.0; 10], [8.0; 10]].concat());
    let address = cluster.servers[0].address();
    cluster.stop();
    assert!(std::net::TcpStream::connect(address).is_err());
}

#[test]
fn ten_megabytes_go_both_ways_with_default_settings() {
    let cluster = Cluster::start(1);
    let table = sgd_table(128, 0.0);
    let client = cluster.worker(0, 1, &table);
    let ids: Vec<u64> = (0..20_000).collect();
    push(&client, &table, 1.0, &ids, |id| -(id as f32)).wait().unwrap();
    let rows = pull(&client, &table, &ids).unwrap();
    assert!(rows.iter().zip(ids).all(|(row, id)| *row == [id as f32; 128]));
}

#[test]
fn a_prefetch_after_a_send_waits_for_the_other_worker_and_sees_the_update() {
    let cluster = Cluster::start(2);
    let table = sgd_table(1, 1.0);
    let first = cluster.worker(0, 2, &table);
    let second = cluster.worker(1, 2, &table);
    let _sent = push(&first, &table, 0.1, &[], |_| 0.0);
    let (lookup, pending) =
        Lookup::new(table.clone(), Arc::new(Selection::new(&[5], 2)), Precision::F32);
    first.prefetch(vec![lookup]);
    assert!(pending.wait_for(Duration::from_millis(100)).is_none());
    assert_eq!(pull(&second, &table, &[5]).unwrap(), [[1.0]]);

    push(&second, &table, 0.1, &[5], |_| 2.0).wait().unwrap();
    assert_eq!(*pending.wait().unwrap().into_values().unwrap(), [0.9]);
}

#[test]
fn a_wrong_token_is_refused() {
    let cluster = Cluster::start(1);
    let client = cluster.client_with(Settings { token: "sesamf".to_owned(), ..settings(0, 1) });
    assert!(client.join().wait().unwrap_err().to_string().contains("token is wrong"));
}

#[test]
fn a_round_that_never_fills_names_the_missing_rank() {
    let cluster = Cluster::start(1);
    let table = sgd_table(1, 1.0);
    let client =
        cluster.client_with(Settings { timeout: Duration::from_millis(200), ..settings(0, 2) });
    client.join().wait().unwrap();
    client.declare((*table).clone()).wait().unwrap();
    let error = push(&client, &table, 0.1, &[1], |_| 1.0).wait().unwrap_err();
    assert!(error.is_timeout() && error.to_string().contains("ranks [1]"), "{error}");
}

#[test]
fn stopping_the_server_wakes_a_parked_send() {
    let cluster = Cluster::start(1);
    let table = sgd_table(1, 1.0);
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

fn behind(proxy: &Proxy, cluster: &Cluster, table: &proto::Table) -> Client {
    let addresses = vec![Address::Remote(proxy.address.to_string())];
    let client = Client::new(addresses, settings(0, 1), cluster.runtime.handle()).unwrap();
    client.join().wait().unwrap();
    client.declare(table.clone()).wait().unwrap();
    client
}

#[test]
fn a_send_whose_reply_is_lost_is_sent_again_and_applied_once() {
    let cluster = Cluster::start(1);
    let table = sgd_table(1, 1.0);
    let proxy = Proxy::start(cluster.servers[0].address());
    let client = behind(&proxy, &cluster, &table);
    let witness = cluster.client_with(Settings { caller: None, ..settings(0, 1) });
    proxy.swallow_replies();
    let sent = push(&client, &table, 0.1, &[5], |_| 1.0);
    let is_applied = (0..1000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        pull(&witness, &table, &[5]).unwrap() == [[0.9]]
    });
    assert!(is_applied && sent.wait_for(Duration::ZERO).is_none());
    proxy.cut();
    sent.wait().unwrap();
    assert_eq!(pull(&client, &table, &[5]).unwrap(), [[0.9]]);
}

#[test]
fn traffic_follows_the_distinct_ids_and_not_the_size_of_the_table() {
    let traffic = |rows: u64, repeats: usize| {
        let cluster = Cluster::start(1);
        let table = sgd_table(16, 0.0);
        let proxy = Proxy::start(cluster.servers[0].address());
        let client = behind(&proxy, &cluster, &table);
        push(&client, &table, 1.0, &(0..rows).collect::<Vec<_>>(), |_| 1.0).wait().unwrap();
        let ids = (0..256).collect::<Vec<u64>>().repeat(repeats);
        let before = proxy.bytes();
        pull(&client, &table, &ids).unwrap();
        push(&client, &table, 1.0, &ids, |_| 1.0).wait().unwrap();
        assert_eq!(client.summarize("w").wait().unwrap().rows, rows);
        proxy.bytes() - before
    };
    // Ids and rows each way, and under 2 kB of headers.
    let payload = 2 * 256 * (8 + 64);
    for bytes in [traffic(10_000, 1), traffic(1_000_000, 1), traffic(10_000, 1000)] {
        assert!((payload..payload + 2000).contains(&bytes), "{bytes}");
    }
}

#[test]
fn a_restarted_server_is_an_error_and_not_fresh_rows() {
    let mut cluster = Cluster::start(1);
    let table = sgd_table(1, 1.0);
    let client = cluster.worker(0, 1, &table);
    push(&client, &table, 0.1, &[5], |_| 1.0).wait().unwrap();
    let address = cluster.servers[0].address();
    cluster.runtime.block_on(cluster.servers.remove(0).stop()).unwrap();
    let listener = TcpListener::bind(address).unwrap();
    let runtime = cluster.runtime.handle();
    let _empty = Server::start(empty_shard(), listener, Access::default(), runtime).unwrap();
    assert!(pull(&client, &table, &[5]).unwrap_err().to_string().contains("restarted"));
}

/// An HTTP/2 proxy that gives each of these answers once, and then passes calls on.
fn gateway(cluster: &Cluster, answers: &'static [u16]) -> Client {
    let _context = cluster.runtime.enter();
    let server = Endpoint::from_shared(format!("http://{}", cluster.servers[0].address()));
    let server = server.unwrap().connect_lazy();
    let answers = Arc::new(Mutex::new(answers.iter()));
    let pass_on = tower::service_fn(move |call: http::Request<Body>| {
        let server = server.clone();
        let answer = answers.lock().next();
        async move {
            match answer {
                Some(&status) => {
                    Ok(http::Response::builder().status(status).body(Body::empty()).unwrap())
                }
                None => server.oneshot(call).await,
            }
        }
    });
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let addresses = vec![Address::Remote(incoming.local_addr().unwrap().to_string())];
    cluster
        .runtime
        .spawn(tonic::transport::Server::builder().serve_with_incoming(pass_on, incoming));
    Client::new(addresses, settings(0, 1), cluster.runtime.handle()).unwrap()
}

#[test]
fn a_gateways_errors_are_retried_and_other_answers_are_not() {
    let cluster = Cluster::start(1);
    gateway(&cluster, &[502, 503, 504]).join().wait().unwrap();
    let error = gateway(&cluster, &[404]).join().wait().unwrap_err().to_string();
    assert!(error.contains("404") && error.contains("no rowferry server"), "{error}");
}
