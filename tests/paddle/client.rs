//! The order in which the client's calls run.

use std::time::Duration;

use rowferry::paddle::{Client, Scope};
use rowferry::{ErrorKind, Gpu, Place, Tensor};

use super::{Server, floats, small};
use crate::support::{
    Simulator, free_address, is_rank, is_simulated, rowferry_on_gpus, run, this_test_as_ranks,
};

fn pair(value: f32) -> Tensor {
    Tensor::from_vec(&[2], vec![value; 2]).unwrap()
}

#[test]
fn calls_queue_up_in_order_and_one_that_is_held_blocks_no_other() {
    let server = Server::start(&small("sync", 2));
    let [mut first, mut second] = [0, 1].map(|trainer| server.client(trainer));
    let mut scope = Scope::new();
    first.fetch_barrier(&mut scope, &[]).unwrap();
    // The server holds this until the second trainer has passed its barrier.
    scope.set("w@GRAD.trainer_0", pair(2.0));
    first.send(0, &scope, "w@GRAD.trainer_0").unwrap();
    first.prefetch(0, "emb", &[3], &mut scope, "row").unwrap();
    assert_eq!(floats(scope.get("row").unwrap()), [1.0; 2]);

    first.batch_barrier();
    for step in 2..=50 {
        first.fetch_barrier(&mut scope, &[]).unwrap();
        scope.set("w@GRAD.trainer_0", pair(2.0 * step as f32));
        first.send(0, &scope, "w@GRAD.trainer_0").unwrap();
        first.batch_barrier();
    }
    first.get(0, &mut scope, "w").unwrap();
    for _ in 1..=50 {
        second.fetch_barrier(&mut Scope::new(), &[]).unwrap();
        second.batch_barrier();
    }
    assert_eq!(floats(scope.get("w").unwrap()), [1.0 - 1275.0; 2]);
    first.complete().and(second.complete()).unwrap();
}

#[test]
fn a_failure_stops_the_barrier_after_it_and_every_wait_has_a_deadline() {
    let server = Server::start(&small("sync", 1));
    let mut client = server.client(0);
    let mut scope = Scope::new();
    scope.set("w@GRAD", pair(1.0));
    scope.set("emb@GRAD", pair(1.0));
    client.fetch_barrier(&mut scope, &[]).unwrap();
    client.send(0, &scope, "w@GRAD").and(client.send(0, &scope, "emb@GRAD")).unwrap();
    client.batch_barrier();
    assert!(client.wait().unwrap_err().to_string().contains("must be 4 rows of 2"));
    assert_eq!(server.raw().peek("w"), [1.0; 2]);
    assert!(client.send(1, &scope, "w@GRAD").is_err() && client.send(0, &scope, "absent").is_err());

    let hasty =
        |address: &str| Client::builder([address]).timeout(Duration::from_millis(300)).connect();
    let mut held = hasty(&server.address).unwrap();
    held.get(0, &mut scope, "w").unwrap();
    assert_eq!(scope.get("w").unwrap_err().kind(), ErrorKind::Timeout);
    assert!(hasty(&free_address()).unwrap_err().to_string().contains("cannot be reached"));
}

#[test]
fn only_a_send_from_a_busy_gpu_waits_for_it_and_the_fetch_barrier_delivers_to_every_place() {
    if !is_rank() {
        if is_simulated() {
            run(this_test_as_ranks(&mut rowferry_on_gpus("run -n 1 --"))).succeeded();
        }
        return;
    }
    let server = Server::start(&small("sync", 1));
    let mut client = server.client(0);
    let mut scope = Scope::new();
    let simulator = Simulator::get();
    let gpu = Gpu::new(Place::Cuda(0)).unwrap();
    let places = [Place::Cpu, Place::Cuda(0), Place::Cuda(1)];
    client.fetch_barrier(&mut scope, &[]).unwrap();
    simulator.stall(true);
    scope.set_cuda("w@GRAD", gpu.upload(&pair(0.25)).unwrap());
    scope.set("emb@GRAD", Tensor::from_vec(&[4, 2], vec![0.5f32; 8]).unwrap());
    client.send(0, &scope, "emb@GRAD").and(client.wait()).unwrap();
    client
        .send(0, &scope, "w@GRAD")
        .and(client.prefetch(0, "emb", &[0], &mut scope, "row"))
        .unwrap();
    client.batch_barrier();
    client.get(0, &mut scope, "w").and(client.fetch_barrier(&mut scope, &places)).unwrap();
    assert_eq!(floats(scope.get("row").unwrap()), [1.0; 2]);
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(server.raw().peek("emb"), [1.0; 8], "the barrier overtook a send");

    simulator.stall(false);
    assert_eq!(floats(scope.get("w").unwrap()), [0.75; 2]);
    for (name, expected) in [("w", 0.75f32), ("row", 1.0)] {
        for &place in &places[1..] {
            let tensor = scope.get_cuda(name, place).unwrap();
            assert_eq!((tensor.place(), tensor.to_vec().unwrap()), (place, vec![expected; 2]));
        }
    }
    assert!(scope.get_cuda("w", Place::Cuda(2)).is_err());
    client.complete().unwrap();
}
