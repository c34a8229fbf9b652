//! Rounds over a network that reorders, repeats and loses messages, against one plain process.

use futures_util::FutureExt;
use rowferry_kernels::mix64;
use rowferry_pserver::Call;
use rowferry_pserver::proto::{DeclareRequest, JoinRequest, Position, ScanRequest, SendRequest};

use super::raw::send;
use super::*;

const WORKERS: u32 = 4;
const ROUNDS: u64 = 12;
const PARTS: u32 = 3;
const IDS: u64 = 7;

/// Small whole numbers, so that the result is exact in any order.
fn gradient(seed: u64, worker: u32, round: u64, part: u32) -> (u64, f32) {
    let bits = mix64(seed << 32 | u64::from(worker) << 16 | round << 4 | u64::from(part));
    (bits % IDS, (bits >> 32) as u8 as f32 - 128.0)
}

fn message(seed: u64, worker: u32, round: u64, part: u32) -> SendRequest {
    let (id, value) = gradient(seed, worker, round, part);
    let mut request = send(worker, round, &[id], &[value]);
    let seat = request.seat.as_mut().unwrap();
    seat.part = part;
    seat.is_last = part == PARTS - 1;
    request
}

async fn simulate(seed: u64) -> Vec<f32> {
    let shard = empty_shard();
    let position = Some(Position { shard: 0, shards: 1 });
    let join = JoinRequest {
        caller: settings(0, 1).caller,
        workers: WORKERS,
        position,
        timeout_ms: 60_000,
        ..JoinRequest::default()
    };
    join.answer(&shard, None).await.unwrap();
    DeclareRequest { table: Some((*sgd_table(1, 0.0)).clone()), caller: None }
        .answer(&shard, None)
        .await
        .unwrap();

    let mut draws = 0;
    let mut below = |bound: usize| {
        draws += 1;
        mix64(!seed ^ draws << 20) as usize % bound
    };
    // Each worker's round, and the parts of it that have been answered.
    let mut workers = [(1, [false; PARTS as usize]); WORKERS as usize];
    let mut network: Vec<(u32, u64, u32)> = Vec::new();
    for _ in 0..1_000_000 {
        // A worker sends what it still needs answered, whether or not a copy is on its way.
        let worker = below(workers.len());
        let (round, answered) = workers[worker];
        let part = below(PARTS as usize);
        let is_ready = part < PARTS as usize - 1 || answered[..part].iter().all(|&done| done);
        if round <= ROUNDS && is_ready && !answered[part] {
            network.push((worker as u32, round, part as u32));
        }
        if network.is_empty() || below(3) == 0 {
            continue;
        }
        // Any message may arrive next; it may stay to arrive again, or be lost.
        let at = below(network.len());
        let (worker, round, part) =
            if below(4) == 0 { network[at] } else { network.swap_remove(at) };
        if below(5) == 0 {
            continue;
        }
        // A parked call is cancelled at once, and some replies are lost too.
        let reply = message(seed, worker, round, part).answer(&shard, None).now_or_never();
        let state = &mut workers[worker as usize];
        if state.0 == round && reply.map(Result::unwrap).is_some() && below(4) > 0 {
            state.1[part as usize] = true;
            if part == PARTS - 1 {
                *state = (round + 1, [false; PARTS as usize]);
            }
        }
        if workers.iter().all(|(round, _)| *round > ROUNDS) {
            let page = ScanRequest { table: "w".into(), cursor: 0 }.answer(&shard, None).await;
            let page = page.unwrap().rows.unwrap();
            let mut rows = vec![0.0; IDS as usize];
            let ids = page.ids().unwrap();
            let values = page.values::<f32>().unwrap();
            for (&id, &value) in ids.iter().zip(values.iter()) {
                rows[id as usize] = value;
            }
            return rows;
        }
    }
    panic!("seed {seed}: the rounds never ended");
}

#[test]
fn any_order_of_repeats_and_losses_ends_at_the_result_of_one_process() {
    let runtime = Runtime::new().unwrap();
    for seed in 0..40 {
        let mut expected = vec![0.0; IDS as usize];
        for (round, worker) in
            (1..=ROUNDS).flat_map(|round| (0..WORKERS).map(move |worker| (round, worker)))
        {
            for (id, value) in (0..PARTS).map(|part| gradient(seed, worker, round, part)) {
                expected[id as usize] -= 0.5 * value / WORKERS as f32;
            }
        }
        assert_eq!(
            runtime.block_on(tokio::task::unconstrained(simulate(seed))),
            expected,
            "seed {seed}"
        );
    }
}
