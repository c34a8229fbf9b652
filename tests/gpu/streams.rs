//! Ordering, lifetimes, the watchdog and aborts, on simulated streams that a test can hold back.

use std::time::{Duration, Instant};

use rowferry::{DType, Gpu, Job, Optimizer, Place, ReduceOp::Sum};

use super::upload;
use crate::support::{
    Finished, Simulator, is_rank, is_simulated, rowferry_on_gpus, run, this_test_as_ranks,
};

/// Runs `rank_main` on two ranks with a variable set, and returns how the job ended, unless this is one of them.
fn simulate(
    variable: &str,
    value: &str,
    rank_main: impl FnOnce(&Job, Gpu, Simulator),
) -> Option<Finished> {
    if is_rank() {
        let job = Job::init().unwrap();
        let gpu = Gpu::new(job.place()).unwrap();
        job.allreduce_cuda(&mut upload(gpu, &[1]), Sum).unwrap();
        upload(gpu, &[1]).to_vec::<i32>().and(job.barrier()).unwrap();
        rank_main(&job, gpu, Simulator::get());
        job.finish().unwrap();
        return None;
    }
    is_simulated()
        .then(|| run(this_test_as_ranks(rowferry_on_gpus("run -n 2 --").env(variable, value))))
}

#[test]
fn calls_return_while_the_gpu_is_busy_and_their_memory_lives_just_long_enough() {
    let finished = simulate("CASE", "", |job, gpu, simulator| {
        let before = simulator.count("nccl_operations");
        simulator.stall(true);
        let mut sums: Vec<_> =
            (0..20).map(|n| upload(gpu, &[(n * (job.rank() + 1)) as f32; 9])).collect();
        for sum in &mut sums {
            job.allreduce_cuda(sum, Sum).unwrap();
            // Nobody waits for these, and all their memory is dropped at once.
            drop(job.start_sum_cuda(&[&upload(gpu, &[1.0f32; 99])], 0.5).unwrap());
            drop(job.allgather_cuda(&upload(gpu, &[1i64; 5])).unwrap());
            job.start_sum_cuda(&[sum], 1.0).unwrap().finish(&mut [sum]).unwrap();
        }
        job.barrier().unwrap();
        assert_eq!(simulator.count("nccl_operations"), before, "NCCL ran ahead of its input");
        simulator.stall(false);
        for (n, sum) in sums.into_iter().enumerate() {
            assert_eq!(sum.to_vec::<f32>().unwrap(), [6.0 * n as f32; 9]);
        }
        let last = upload(gpu, &[1]);
        last.to_vec::<i32>().unwrap();
        assert_eq!(
            (simulator.count("live_allocations"), simulator.count("nccl_operations")),
            (1, before + 100)
        );
    });
    if let Some(finished) = finished {
        finished.succeeded();
    }
}

#[test]
fn only_distinct_rows_cross_the_bus() {
    let finished = simulate("CASE", "", |job, gpu, simulator| {
        let table = job.table("w", 256).optimizer(Optimizer::sgd(1.0)).build().unwrap();
        let rows = table.prefetch(&[7, 8, 9].repeat(1000)).unwrap().wait().unwrap();
        let traffic = || [simulator.count("uploaded_bytes"), simulator.count("downloaded_bytes")];
        let before = traffic();
        let mut step = job.step(1.0).unwrap();
        step.rows_cuda(&rows, &rows.to_gpus(&[gpu]).unwrap()[0].expand().unwrap()).unwrap();
        step.commit(0.0).unwrap();
        let [up, down] = [0, 1].map(|way| traffic()[way] - before[way]);
        // Three rows each way. Up there also go 3,000 positions twice, and some short lists.
        assert!((0..1024).contains(&(up - 3 * 1024 - 2 * 12_000)), "{up}");
        assert_eq!(down, 3 * 1024);
    });
    if let Some(finished) = finished {
        finished.succeeded();
    }
}

#[test]
fn a_graph_capture_survives_the_watchdog_and_takes_no_call_of_ours() {
    let finished = simulate("CASE", "", |job, gpu, simulator| {
        let captured = simulator.new_stream(gpu);
        let mut refused = upload(captured, &[1.0f32]);
        let mut data = upload(gpu, &[1.0f32]);
        simulator.stall(true);
        job.allreduce_cuda(&mut data, Sum).unwrap();

        simulator.capture(captured, true);
        let before = simulator.count("event_queries");
        let start = Instant::now();
        while simulator.count("event_queries") < before + 2 {
            assert!(start.elapsed() < Duration::from_secs(30), "the watchdog never looked");
            std::thread::sleep(Duration::from_millis(10));
        }
        let refusals = [
            job.allreduce_cuda(&mut refused, Sum).unwrap_err(),
            job.start_sum_cuda(&[&refused], 1.0).unwrap_err(),
            refused.to_vec::<f32>().unwrap_err(),
            captured.zeros(DType::F32, &[1]).unwrap_err(),
        ];
        for refusal in refusals {
            assert!(refusal.to_string().contains("is capturing a CUDA graph"), "{refusal}");
        }
        simulator.capture(captured, false);

        simulator.stall(false);
        job.allreduce_cuda(&mut refused, Sum).unwrap();
        assert_eq!([data, refused].map(|sum| sum.to_vec::<f32>().unwrap()), [[2.0]; 2]);
    });
    if let Some(finished) = finished {
        finished.succeeded();
    }
}

/// Rank 0 is blocked on its GPU, outside any call on the job, when the watchdog must act.
fn assert_is_aborted(job: &Job, gpu: Gpu, simulator: &Simulator) {
    let mut data = upload(gpu, &[1.0f32]);
    let start = Instant::now();
    let _ = job.named("stuck").allreduce_cuda(&mut data, Sum);
    while simulator.count("aborts") == 0 {
        assert!(start.elapsed() < Duration::from_secs(30));
        std::thread::sleep(Duration::from_millis(10));
    }
    simulator.stall(false);
    data.to_vec::<f32>().unwrap();
    job.barrier().unwrap_err();
    eprintln!("rank {} got its GPU back", job.rank());
}

#[test]
fn a_network_error_aborts_the_communicator_and_ends_the_job() {
    let finished = simulate("CASE", "", |job, gpu, simulator| {
        if job.rank() == 0 {
            simulator.cause("break_network");
        }
        assert_is_aborted(job, gpu, &simulator);
    });
    let phrases = [
        "error: rank 0 on ",
        "on the GPU: stuck",
        "network error",
        "rank 0 got its",
        "rank 1 got its",
    ];
    if let Some(finished) = finished {
        finished.failed_with(&phrases);
    }
}

#[test]
fn a_collective_that_is_overdue_is_aborted_and_named() {
    let finished = simulate("ROWFERRY_TIMEOUT", "4", |job, gpu, simulator| {
        simulator.stall(job.rank() == 1);
        assert_is_aborted(job, gpu, &simulator);
    });
    let phrases =
        ["on the GPU: stuck", "did not finish it in 4s", "rank 0 got its", "rank 1 got its"];
    if let Some(finished) = finished {
        finished.failed_with(&phrases);
    }
}

#[test]
fn a_call_that_nccl_never_completes_is_aborted_and_named() {
    let finished = simulate("ROWFERRY_TIMEOUT", "4", |job, gpu, simulator| {
        simulator.cause("block_calls");
        assert_is_aborted(job, gpu, &simulator);
    });
    if let Some(finished) = finished {
        finished.failed_with(&["on the GPU: stuck", "did not finish it in 4s"]);
    }
}

#[test]
fn calls_that_differ_in_length_or_place_are_errors_before_nccl_sees_them() {
    let mismatch = |job: &Job, gpu, _| {
        let outcome = match (job.rank(), &*std::env::var("CASE").unwrap()) {
            (0, _) => job.allreduce_cuda(&mut upload(gpu, &[1; 4]), Sum),
            (_, "length") => job.allreduce_cuda(&mut upload(gpu, &[1; 3]), Sum),
            (_, "place") => job.allreduce(&mut [1; 4], Sum),
            _ => job.allreduce_cuda(&mut upload(Gpu::new(Place::Cuda(5)).unwrap(), &[1; 4]), Sum),
        };
        outcome.unwrap();
    };
    let cases = [
        ("length", "3 × i32"),
        ("place", "ranks disagree"),
        ("gpu", "on GPU 5, but rank 1 has GPU 1"),
    ];
    for (case, phrase) in cases {
        let Some(finished) = simulate("CASE", case, mismatch) else { return };
        assert!(!finished.failed_with(&["4 × i32", phrase]).stderr.contains("simulator:"));
    }
}
