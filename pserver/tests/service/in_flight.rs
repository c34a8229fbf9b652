//! What clients that stop in the middle can make a server hold.

use std::time::Instant;

use bytes::Bytes;
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use prost::Message;
use rowferry_pserver::proto::{DeclareRequest, JoinRequest, Position, PrefetchRequest};
use rowferry_pserver::{Call, limits};
use tokio::time::timeout;
use tonic::body::Body;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tower::ServiceExt;

use super::raw::{lookup, send};
use super::*;

const WIDTH: usize = 1 << 16;
/// Over half of the room for large replies.
const ROWS: usize = 160;

async fn connect(cluster: &Cluster) -> Channel {
    let address = format!("http://{}", cluster.servers[0].address());
    Endpoint::from_shared(address).unwrap().connect().await.unwrap()
}

/// Sends the start of a `Prefetch` of `length` bytes, and returns once the reply has begun.
async fn begin(channel: Channel, length: usize, start: &[u8]) -> http::Response<Body> {
    let bytes = [&[0][..], &(length as u32).to_be_bytes(), start].concat();
    let rest = stream::pending().take(usize::from(start.len() < length));
    let frames = stream::iter([Ok::<_, Status>(Frame::data(Bytes::from(bytes)))]).chain(rest);
    let request = http::Request::post("/rowferry.v1.ParameterServer/Prefetch")
        .header("content-type", "application/grpc")
        .header("authorization", format!("Bearer {TOKEN}"));
    channel.oneshot(request.body(Body::new(StreamBody::new(frames))).unwrap()).await.unwrap()
}

async fn ask_for_much(channel: Channel) -> Body {
    let request = PrefetchRequest { lookups: vec![lookup("w", ROWS)], ..Default::default() };
    begin(channel, request.encoded_len(), &request.encode_to_vec()).await.into_body()
}

async fn assert_is_whole(reply: Body) {
    assert!(reply.collect().await.unwrap().to_bytes().len() > ROWS * WIDTH * size_of::<f32>());
}

#[test]
fn rows_are_read_only_as_replies_are_and_a_client_that_reads_none_gives_way() {
    let cluster = Cluster::of(vec![empty_shard()], Duration::from_millis(100));
    let table = sgd_table(WIDTH as u32, 1.0);
    let job = cluster.worker(0, 1, &table);
    let channel = cluster.runtime.block_on(connect(&cluster));
    let mut calls: FuturesUnordered<_> = (0..3).map(|_| ask_for_much(channel.clone())).collect();
    let unread = cluster.runtime.block_on(calls.next()).unwrap();
    assert_eq!(pull(&job, &table, &Vec::from_iter(0..40)).unwrap().len(), 40);
    cluster.runtime.block_on(async {
        // Long enough for a check for stalled replies, which spares the connection that waits.
        assert!(timeout(Duration::from_millis(600), calls.next()).await.is_err());
        assert_is_whole(unread).await;
        assert_is_whole(calls.next().await.unwrap()).await;

        let abandoned = calls.next().await.unwrap();
        assert_is_whole(ask_for_much(connect(&cluster).await).await).await;
        abandoned.collect().await.unwrap_err();
    });
}

#[test]
fn many_small_replies_are_bounded_too() {
    let cluster = Cluster::start(1);
    let table = sgd_table(1 << 14, 1.0);
    let _job = cluster.worker(0, 1, &table);
    let request =
        PrefetchRequest { lookups: vec![lookup("w", 1)], ..Default::default() }.encode_to_vec();
    cluster.runtime.block_on(async {
        let mut calls = FuturesUnordered::new();
        for _ in 0..4 {
            let channel = connect(&cluster).await;
            calls.extend((0..1000).map(|_| begin(channel.clone(), request.len(), &request)));
        }
        let mut unread = Vec::new();
        while let Ok(Some(reply)) = timeout(Duration::from_secs(1), calls.next()).await {
            unread.push(reply);
        }
        // 128 MiB is 2,048 of these, and each connection's flow control lets 5 MiB leave the server.
        assert!((1..2048 + 4 * 81).contains(&unread.len()), "{}", unread.len());
    });
}

#[test]
fn large_requests_that_are_half_sent_leave_no_room_for_more_of_them() {
    let cluster = Cluster::start(1);
    let table = sgd_table(1, 1.0);
    let job = cluster.worker(0, 1, &table);
    let channel = cluster.runtime.block_on(connect(&cluster));
    let half_sent = |_| begin(channel.clone(), limits::MESSAGE_BYTES, &[0; 1000]);
    let mut calls: FuturesUnordered<_> = (0..4).map(half_sent).collect();
    for _ in 0..3 {
        let refusal = cluster.runtime.block_on(calls.next()).unwrap();
        let status = Status::from_header_map(refusal.headers()).unwrap();
        assert!(status.code() == Code::Unavailable && status.message().contains("in flight"));
        assert!(status.metadata().contains_key("grpc-retry-pushback-ms"));
    }
    assert_eq!(pull(&job, &table, &Vec::from_iter(0..100_000)).unwrap().len(), 100_000);
}

#[test]
fn a_half_sent_round_goes_once_its_job_has_been_silent_for_its_timeout() {
    for (silence, is_kept) in [(59, true), (61, false)] {
        Runtime::new().unwrap().block_on(async {
            let shard = empty_shard();
            let caller = settings(0, 1).caller;
            let position = Some(Position { shard: 0, shards: 1 });
            let join = JoinRequest {
                caller,
                workers: 1,
                position,
                timeout_ms: 60_000,
                ..Default::default()
            };
            join.answer(&shard, None).await.unwrap();
            let table = Some((*sgd_table(1, 0.0)).clone());
            DeclareRequest { table, caller }.answer(&shard, None).await.unwrap();
            let part = |part, is_last| {
                let mut request = send(0, 1, &[7], &[1.0]);
                let seat = request.seat.as_mut().unwrap();
                seat.part = part;
                seat.is_last = is_last;
                request.answer(&shard, None)
            };
            let before = Instant::now();
            part(0, false).await.unwrap();
            shard.sweep(
                if is_kept { before } else { Instant::now() } + Duration::from_secs(silence),
            );
            let end = part(1, true).await;
            assert_eq!(end.is_err_and(|it| it.message().contains("but 0 parts came")), !is_kept);
            // Either way, the job can go on.
            part(0, false).await.and(part(1, true).await).unwrap();
        });
    }
}
