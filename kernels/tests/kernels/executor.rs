use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::time::Duration;

use rowferry_kernels::{ABSENT, Executor, at_each_simd_level, mix64, scatter_add, simd_level};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Enough values for every thread to take part.
const MANY: usize = 1 << 30;

#[test]
fn any_executor_expands_and_merges_like_a_plain_loop() {
    for (threads, width, count, rows) in [(1, 3, 10, 4), (2, 16, 20_000, 700), (5, 17, 30_001, 1)] {
        let executor = Executor::new(threads).unwrap();
        let pick = |n: u64| if n % 11 == 3 { ABSENT } else { (mix64(n) % rows) as u32 };
        let index: Vec<u32> = (0..count).map(pick).collect();
        let values: Vec<f32> =
            (0..count * width as u64).map(|n| (mix64(n) % 999) as f32 / 7.0).collect();

        let mut expected = vec![0.0; rows as usize * width];
        for (row, &at) in values.chunks(width).zip(&index).filter(|(_, at)| **at != ABSENT) {
            let sums = expected[at as usize * width..].iter_mut();
            for (sum, value) in sums.zip(row) {
                *sum += value;
            }
        }
        let mut merged = executor.zeros(rows as usize, width);
        executor.by_target((&values, width), &index, (&mut merged, width), |values, index, out| {
            scatter_add(values, width, index, 1.0, out)
        });
        assert!(merged == expected, "{threads} threads");

        let row = |&at: &u32| match at {
            ABSENT => vec![0.0; width],
            _ => merged[at as usize * width..][..width].to_vec(),
        };
        assert!(executor.expand(&merged, width, &index).into_iter().eq(index.iter().flat_map(row)));
    }
}

#[test]
fn a_program_on_the_only_thread_can_wait_for_a_spawned_task() {
    let executor = Executor::new(1).unwrap();
    let answer = executor.install(|| {
        assert_eq!(executor.install(rayon::current_num_threads), 1);
        let (sender, receiver) = mpsc::channel();
        executor.spawn(|| panic!("this must spare the next task"));
        executor.spawn(move || sender.send(7).unwrap());
        receiver.recv_timeout(TIMEOUT)
    });
    assert_eq!(answer, Ok(7));
}

#[test]
fn tasks_that_fill_the_pool_can_share_passes_under_one_lock() {
    let executor = Arc::new(Executor::new(2).unwrap());
    let lock = Arc::new(Mutex::new(()));
    let (sender, receiver) = mpsc::channel();
    for _ in 0..50 {
        let shared = executor.clone();
        let lock = lock.clone();
        let sender = sender.clone();
        executor.spawn(move || {
            let _held = lock.lock().unwrap();
            shared.for_each(MANY, 0..4, |task| sender.send(task).unwrap());
        });
    }
    let sum: u32 = (0..200).map(|_| receiver.recv_timeout(TIMEOUT).unwrap()).sum();
    assert_eq!(sum, 50 * 6);
}

#[test]
fn a_pass_has_all_threads_and_gives_its_caller_a_helpers_panic() {
    let executor = Executor::new(3).unwrap();
    let all_three = Barrier::new(3);
    let caller = std::thread::current().id();
    let pass = || {
        executor.for_each(MANY, 0..3, |_| {
            all_three.wait();
            assert_eq!(std::thread::current().id(), caller);
        })
    };
    assert!(catch_unwind(AssertUnwindSafe(pass)).is_err());
}

#[test]
fn a_chosen_simd_level_holds_on_all_threads_and_then_ends() {
    let widest = simd_level();
    let mut levels = Vec::new();
    Executor::new(3).unwrap().install(|| {
        at_each_simd_level(|| {
            assert_eq!(rayon::broadcast(|_| simd_level()), [simd_level(); 3]);
            levels.push(simd_level());
        });
        assert_eq!(rayon::broadcast(|_| simd_level()), [widest; 3]);
    });
    assert_eq!(levels, ["baseline", "avx2", "avx512"][..levels.len()]);
    assert_eq!(levels.last(), Some(&widest));
}

#[test]
fn spawned_tasks_have_the_whole_budget_while_a_program_waits_for_them() {
    let executor = Executor::new(3).unwrap();
    executor.install(|| {
        let all_three = Arc::new(Barrier::new(3));
        let (sender, receiver) = mpsc::channel();
        for _ in 0..3 {
            let all_three = all_three.clone();
            let sender = sender.clone();
            executor.spawn(move || sender.send(all_three.wait()).unwrap());
        }
        for _ in 0..3 {
            receiver.recv_timeout(TIMEOUT).unwrap();
        }
    });
}
