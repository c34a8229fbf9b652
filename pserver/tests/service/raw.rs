//! Requests that rowferry's own client would never make.

use bytes::{Buf, BufMut};
use prost::Message;
use rowferry_pserver::limits;
use rowferry_pserver::proto::{PrefetchRequest, Seat, SendRequest, Update};
use rowferry_serialization::{Envelope, bytes_of};
use rowferry_tensor::DType;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status};

use super::*;

/// Passes messages through as they are.
struct Verbatim;

impl Codec for Verbatim {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, wire: &mut EncodeBuf<'_>) -> Result<(), Status> {
        wire.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Verbatim {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, wire: &mut DecodeBuf<'_>) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(wire.copy_to_bytes(wire.remaining()).into()))
    }
}

/// The status of a call, or `None` if it is still parked after `timeout`.
pub fn call_for(
    timeout: Duration,
    cluster: &Cluster,
    method: &str,
    message: Vec<u8>,
    token: &str,
) -> Option<Status> {
    cluster.runtime.block_on(async {
        let endpoint = Endpoint::from_shared(format!("http://{}", cluster.servers[0].address()));
        let mut grpc = tonic::client::Grpc::new(endpoint.unwrap().connect().await.unwrap());
        let mut request = Request::new(message);
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        grpc.ready().await.unwrap();
        let path = format!("/rowferry.v1.ParameterServer/{method}").parse().unwrap();
        let reply =
            tokio::time::timeout(timeout, grpc.unary(request, path, Verbatim)).await.ok()?;
        Some(reply.err().unwrap_or(Status::ok("")))
    })
}

fn call(cluster: &Cluster, method: &str, message: Vec<u8>) -> Status {
    call_for(Duration::from_secs(10), cluster, method, message, TOKEN).expect("the call hung")
}

pub fn send(worker: u32, round: u64, ids: &[u64], values: &[f32]) -> SendRequest {
    let width = values.len().checked_div(ids.len()).unwrap_or(2);
    let gradient =
        Envelope::rows("w", DType::F32, width, bytes_of(ids.to_vec()), bytes_of(values.to_vec()));
    let optimizer = proto::Optimizer { rule: Rule::Sgd.into(), lr: 0.5, ..Default::default() };
    SendRequest {
        seat: Some(Seat {
            caller: settings(0, 1).caller,
            round,
            worker,
            is_last: true,
            ..Seat::default()
        }),
        weight: 1.0,
        updates: vec![Update {
            gradient: Some(gradient.unwrap()),
            optimizer: Some(optimizer),
            ..Update::default()
        }],
        ..SendRequest::default()
    }
}

pub fn lookup(table: &str, ids: usize) -> proto::Lookup {
    let ids = Envelope::dense(table, DType::I64, &[ids], bytes_of(vec![0i64; ids])).unwrap();
    proto::Lookup { ids: Some(ids), precision: 0 }
}

/// One bag with this gradient, and these entries among the ids 2 and 3.
fn send_bag(gradient: &[f32], offsets: &[i32], index: &[i32]) -> SendRequest {
    let list = |values: &[i32]| {
        Envelope::dense("", DType::I32, &[values.len()], bytes_of(values.to_vec())).ok()
    };
    let rows = bytes_of(gradient.to_vec());
    let mut request = send(0, 1, &[2], &[1.0; 2]);
    request.updates[0].gradient = Envelope::dense("w", DType::F32, &[1, gradient.len()], rows).ok();
    request.updates[0].bags = Some(proto::Bags {
        ids: Envelope::dense("", DType::I64, &[2], bytes_of(vec![2i64, 3])).ok(),
        offsets: list(offsets),
        index: list(index),
        factors: None,
    });
    request
}

#[test]
fn a_bad_send_is_refused_whole_and_the_round_stays_open() {
    let cluster = Cluster::start(1);
    let table = Arc::new(proto::Table { height: Some(10), ..(*sgd_table(2, 1.0)).clone() });
    let client = cluster.worker(0, 1, &table);
    let good = send(0, 1, &[1], &[1.0, 1.0]);
    let with = |bad: SendRequest| SendRequest {
        updates: [good.updates.clone(), bad.updates].concat(),
        ..good.clone()
    };
    let mut other_rule = good.clone();
    other_rule.updates[0].optimizer.as_mut().unwrap().set_rule(Rule::Adagrad);
    let cases = [
        (with(send(0, 1, &[2], &[1.0; 3])), "rows of width 2"),
        (with(send(0, 1, &[2], &[1.0, f32::NAN])), "id 2 is NaN"),
        (with(send(0, 1, &[2], &[f32::INFINITY, 1.0])), "id 2 is inf"),
        (with(send(0, 1, &[10], &[1.0; 2])), "ids 0 to 9, and no id 10"),
        (with(send_bag(&[1.0; 3], &[0, 2], &[0, 1])), "a row of 2 for each bag"),
        (with(send_bag(&[1.0; 2], &[0, 3], &[0, 1])), "must rise from 0 to the 2 entries"),
        (with(send_bag(&[1.0; 2], &[], &[])), "must rise from 0 to the 0 entries"),
        (with(send_bag(&[1.0; 2], &[0, 2], &[0, 2])), "needs an id"),
        (with(send_bag(&[1.0; 2], &[0, 2], &[0, -1])), "needs an id"),
        (with(send_bag(&[1.0, f32::NAN], &[0, 2], &[0, 1])), "not finite"),
        (with(other_rule), "trained by SGD, not by Adagrad"),
        (SendRequest { weight: f64::NAN, ..good.clone() }, "weight is NaN"),
        (SendRequest { lookups: vec![lookup("absent", 1)], ..good.clone() }, "no table \"absent\""),
        (send(1, 1, &[1], &[1.0; 2]), "worker 1 is not one of"),
        (send(0, 2, &[1], &[1.0; 2]), "round 1 is open"),
    ];
    for (request, phrase) in cases {
        let status = call(&cluster, "Send", request.encode_to_vec());
        assert!(status.message().contains(phrase), "{status}");
    }
    for method in ["Send", "Terminate"] {
        let status =
            call_for(Duration::from_secs(10), &cluster, method, good.encode_to_vec(), "sesam");
        assert_eq!(status.unwrap().code(), Code::Unauthenticated);
    }
    assert_eq!(client.summarize("w").wait().unwrap().rows, 0);
    assert_eq!(call(&cluster, "Send", good.encode_to_vec()).code(), Code::Ok);
    assert_eq!(pull(&client, &table, &[1, 2]).unwrap(), [[0.5; 2], [1.0; 2]]);
}

#[test]
fn cut_or_random_bytes_change_nothing_and_the_server_keeps_serving() {
    let cluster = Cluster::start(1);
    let table = sgd_table(2, 1.0);
    let client = cluster.worker(0, 1, &table);
    let request = send(0, 1, &[1], &[1.0, 1.0]);
    // A cut between two fields leaves a valid message, which gRPC's own framing guards against.
    let whole = request.encode_to_vec();
    let head = SendRequest { updates: vec![], ..request }.encoded_len();
    for len in head + 1..whole.len() {
        assert_eq!(
            call(&cluster, "Send", whole[..len].to_vec()).code(),
            Code::InvalidArgument,
            "{len}"
        );
    }
    for seed in 0..120u64 {
        let noise = (0..seed + 4).map(|at| rowferry_kernels::mix64(seed << 32 | (at + 1)) as u8);
        let method = ["Send", "Commit", "Set", "Delete", "Exchange", "Declare"][seed as usize % 6];
        assert_ne!(call(&cluster, method, noise.collect()).code(), Code::Ok, "{seed}");
    }
    assert_eq!(client.summarize("w").wait().unwrap().rows, 0);
    push(&client, &table, 0.5, &[1], |_| 1.0).wait().unwrap();
}

#[test]
fn requests_past_the_limits_are_refused() {
    let cluster = Cluster::start(1);
    let table = sgd_table(1 << 16, 0.0);
    let client = cluster.worker(0, 1, &table);
    let wide_reply = PrefetchRequest { lookups: vec![lookup("w", 100_000)], ..Default::default() };
    let cases = [
        (wide_reply.encode_to_vec(), "ask for fewer"),
        ([0x1a, 0].repeat(limits::FIELDS + 1), "at most 131072 variables"),
        (vec![0; limits::MESSAGE_BYTES + 1], "the limit is 67108864"),
    ];
    for (request, phrase) in cases {
        let status = call(&cluster, "Prefetch", request);
        assert!(status.code() == Code::OutOfRange && status.message().contains(phrase), "{status}");
    }
    let too_wide = proto::Table { name: "x".into(), width: 65_537, ..Default::default() };
    assert!(client.declare(too_wide).wait().unwrap_err().to_string().contains("1 to 65536"));
    assert_eq!(pull(&client, &table, &[3]).unwrap()[0].len(), 1 << 16);
}

#[test]
fn two_sends_from_one_rank_do_not_complete_a_round() {
    let cluster = Cluster::start(1);
    let table = sgd_table(2, 1.0);
    let client = cluster.worker(0, 2, &table);
    for _ in 0..2 {
        let request = send(0, 1, &[1], &[2.0; 2]).encode_to_vec();
        assert!(call_for(Duration::from_millis(300), &cluster, "Send", request, TOKEN).is_none());
    }
    assert_eq!(pull(&client, &table, &[1]).unwrap(), [[1.0; 2]]);
    assert_eq!(call(&cluster, "Send", send(1, 1, &[], &[]).encode_to_vec()).code(), Code::Ok);
    assert_eq!(pull(&client, &table, &[1]).unwrap(), [[0.5; 2]]);
}

#[test]
fn a_job_that_has_restarted_shuts_its_older_self_out() {
    let cluster = Cluster::start(1);
    let table = sgd_table(2, 1.0);
    let older = cluster.worker(0, 1, &table);
    let newer = cluster.client_with(Settings {
        caller: Some(Caller { job: 1, incarnation: 1 }),
        ..settings(0, 1)
    });
    newer.join().wait().unwrap();
    let refusal = push(&older, &table, 0.5, &[1], |_| 1.0).wait().unwrap_err();
    assert!(refusal.to_string().contains("since restarted as 1"), "{refusal}");
    assert_eq!(pull(&newer, &table, &[1]).unwrap(), [[1.0; 2]]);
}
