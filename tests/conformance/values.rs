//! The results that every route must give. Expected values are worked out here in plain f64.

use rowferry::{
    Collective, DType, Job, LoDTensor, Number, Optimizer, ReduceOp, SelectedRows, Tensor, Variable,
    bf16, f16,
};

/// Around the sizes at which a route changes its method, and not multiples of anything.
const LENGTHS: [usize; 6] = [0, 1, 37, 1025, 65_537, 300_007];

pub fn check_all(job: &Job) {
    reductions(job, |x| x as f32);
    reductions(job, |x| x);
    reductions(job, |x| x as i32);
    reductions(job, |x| x as i64);
    reductions(job, f16::from_f64);
    reductions(job, bf16::from_f64);
    half_precision_accumulates_in_f32(job);
    nan_reaches_every_rank(job);
    rounding(job);
    allocated_buffers(job);
    broadcasts(job);
    more_than_one_mpi_call(job);
    allgathers(job);
    variables(job);
    exchanges_of_parts(job);
    background_calls(job);
    for (wire, tolerance) in [(DType::F32, 1e-6), (DType::F16, 1e-3), (DType::BF16, 8e-3)] {
        weighted_gradients(job, wire, tolerance);
    }
}

/// Small whole numbers, so that every type holds every result exactly in any order.
fn value(rank: usize, at: usize) -> f64 {
    ((at * (rank + 1) + at / 251 + rank * rank) % 5) as f64 - 2.0
}

/// `value` repeats after this many elements. It is odd, unlike the sizes at which routes cut data.
const PERIOD: usize = 5 * 251;

/// Computes one period and copies it, since this code is not optimized.
fn periodic<T: Copy>(len: usize, element: impl Fn(usize) -> T) -> Vec<T> {
    let period: Vec<T> = (0..PERIOD.min(len)).map(element).collect();
    let mut all = period.repeat(len.div_ceil(PERIOD));
    all.truncate(len);
    all
}

fn values<T: Copy>(rank: usize, len: usize, convert: impl Fn(f64) -> T) -> Vec<T> {
    periodic(len, |at| convert(value(rank, at)))
}

fn reduced_value(op: ReduceOp, ranks: usize, at: usize) -> f64 {
    let all = (0..ranks).map(|rank| value(rank, at));
    match op {
        ReduceOp::Sum => all.sum(),
        ReduceOp::Mean => all.sum::<f64>() / ranks as f64,
        ReduceOp::Min => all.fold(f64::MAX, f64::min),
        ReduceOp::Max => all.fold(f64::MIN, f64::max),
        ReduceOp::Product => all.product(),
        other => panic!("no expectation for {other}"),
    }
}

fn reductions<T: Number + PartialEq>(job: &Job, convert: impl Fn(f64) -> T + Copy) {
    for &op in ReduceOp::ALL {
        for len in LENGTHS.into_iter().filter(|&len| len < 2000 || op == ReduceOp::Sum) {
            let expected = periodic(len, |at| convert(reduced_value(op, job.size(), at)));
            let mut data = values(job.rank(), len, convert);
            job.allreduce(&mut data, op).unwrap();
            assert!(data == expected, "allreduce {op} of {len} × {}", T::DTYPE);
        }
    }
}

fn half_precision_accumulates_in_f32(job: &Job) {
    let extremes = [30_000.0, 2f64.powi(-24)].map(f16::from_f64);
    let mut data = extremes;
    job.allreduce(&mut data, ReduceOp::Mean).unwrap();
    assert_eq!(data, extremes);

    // In bf16, 256 + 1 is 256, so a running sum in that type would never move.
    let mut data = [bf16::from_f32(if job.rank() == 0 { 256.0 } else { 1.0 })];
    job.allreduce(&mut data, ReduceOp::Sum).unwrap();
    assert_eq!(data, [bf16::from_f32(255.0 + job.size() as f32)]);
}

fn nan_reaches_every_rank(job: &Job) {
    for &op in ReduceOp::ALL {
        let mut data: Vec<f32> =
            (0..job.size()).map(|at| if at == job.rank() { f32::NAN } else { 1.0 }).collect();
        job.allreduce(&mut data, op).unwrap();
        assert!(data.iter().all(|x| x.is_nan()), "{op} lost a NaN: {data:?}");
    }
}

fn rounding(job: &Job) {
    let sums_in_rank_order = !matches!(job.plan().collective(), Collective::Mpi | Collective::Nccl);
    let inexact =
        |rank: usize, at: usize| ((at * 31 + rank * 17) as f32).sin() * 10f32.powi(rank as i32 % 3);
    for len in LENGTHS {
        let mut data = periodic(len, |at| inexact(job.rank(), at));
        job.allreduce(&mut data, ReduceOp::Sum).unwrap();
        assert!(job.allgather(&data).unwrap().iter().all(|other| *other == data), "ranks differ");
        let in_order =
            periodic(len, |at| (0..job.size()).fold(0.0, |sum, rank| sum + inexact(rank, at)));
        for (sum, in_order) in data.into_iter().zip(in_order) {
            assert!(sum == in_order || (!sums_in_rank_order && (sum - in_order).abs() < 1e-4));
        }
    }
}

fn allocated_buffers(job: &Job) {
    let sums = |len| periodic(len, |at| reduced_value(ReduceOp::Sum, job.size(), at) as f32);
    for len in LENGTHS {
        let own = values(job.rank(), len, |x| x as f32);
        let mut buffers = [job.buffer::<f32>(len + 8).unwrap(), job.buffer(len + 8).unwrap()];
        assert!(buffers[0].iter().all(|&x| x == 0.0));
        // The same buffer everywhere, at a different place in it, and then different buffers.
        for (which, start) in [(0, 0), (0, job.rank()), (job.rank() % 2, 0)] {
            buffers[which].fill(9.0);
            let part = &mut buffers[which][start..start + len];
            part.copy_from_slice(&own);
            job.allreduce(part, ReduceOp::Sum).unwrap();
            assert!(part == sums(len), "{len} values at {start} in buffer {which}");
            let rest = buffers[which][..start].iter().chain(&buffers[which][start + len..]);
            assert!(rest.eq(&[9.0; 8]), "values around the slice changed");
        }
        let mut private = own.clone();
        buffers[0][..len].copy_from_slice(&own);
        let mixed = if job.rank() == 0 { &mut private[..] } else { &mut buffers[0][..len] };
        job.allreduce(mixed, ReduceOp::Sum).unwrap();
        assert!(mixed == sums(len), "{len} values, private on rank 0 only");
    }
}

fn broadcasts(job: &Job) {
    for (case, len) in LENGTHS.into_iter().enumerate() {
        let root = case % job.size();
        let mut data = values(job.rank(), len, |x| x);
        job.broadcast(&mut data, root).unwrap();
        assert!(data == values(root, len, |x| x), "broadcast of {len} from {root}");
    }
}

fn more_than_one_mpi_call(job: &Job) {
    let len = 1_100_003;
    for op in [ReduceOp::Sum, ReduceOp::Max] {
        let mut data = values(job.rank(), len, |x| x as f32);
        job.allreduce(&mut data, op).unwrap();
        assert!(data == periodic(len, |at| reduced_value(op, job.size(), at) as f32), "{op}");
    }
    let mut data = values(job.rank(), len, |x| x as f32);
    job.broadcast(&mut data, 0).unwrap();
    assert!(data == values(0, len, |x| x as f32));
}

fn allgathers(job: &Job) {
    for case in 0..LENGTHS.len() {
        let of_rank =
            |rank: usize| values(rank, LENGTHS[(case + rank) % LENGTHS.len()], |x| x as i32);
        let gathered = job.allgather(&of_rank(job.rank())).unwrap();
        assert!(gathered.into_iter().eq((0..job.size()).map(of_rank)), "allgather {case}");
    }
}

fn variables(job: &Job) {
    let of_rank = |rank: usize| -> Variable {
        let flags = Tensor::from_vec(&[3, rank + 1], vec![true; 3 * rank + 3]).unwrap();
        let numbers = Tensor::from_vec(&[2, 1], vec![rank as f32, -0.5]).unwrap();
        match rank % 3 {
            0 => SelectedRows::new(vec![u64::MAX, 4], numbers, None).unwrap().into(),
            1 => LoDTensor::new(flags, vec![vec![0, 1, 3]]).unwrap().into(),
            _ => flags.into(),
        }
    };
    let gathered = job.allgather_variables(of_rank(job.rank())).unwrap();
    assert_eq!(gathered, (0..job.size()).map(of_rank).collect::<Vec<_>>());
}

fn exchanges_of_parts(job: &Job) {
    for part in LENGTHS {
        let data = values(job.rank(), part * job.size(), |x| x as f32);
        let start = job.rank() * part;
        let from = |rank| periodic(part, |at| value(rank, start + at) as f32);
        let parts: Vec<Vec<f32>> = (0..job.size()).map(from).collect();
        assert!(job.all_to_all(&data).unwrap() == parts.concat(), "all-to-all of {part}");
        for op in [ReduceOp::Sum, ReduceOp::Min] {
            let expected = periodic(part, |at| reduced_value(op, job.size(), start + at) as f32);
            assert!(job.reduce_scatter(&data, op).unwrap() == expected, "{op} of {part}");
        }
    }
}

fn background_calls(job: &Job) {
    let rank = job.rank() as i64;
    let size = job.size() as i64;
    let mut buffer = job.buffer::<i64>(100_000).unwrap();
    buffer.fill(rank + 1);
    let reduced = job.start_allreduce(buffer, ReduceOp::Sum);
    drop(job.start_allreduce(vec![0.0; 50_000], ReduceOp::Sum));
    let broadcast = job.start_broadcast(vec![rank], job.size() - 1);
    let barrier = job.start_barrier();
    let gathered = job.start_allgather(vec![rank]);
    let variables =
        job.start_allgather_variables(Tensor::from_vec(&[1], vec![rank]).unwrap().into());
    let scattered = job.start_reduce_scatter((0..size).collect(), ReduceOp::Sum);
    let exchanged = job.start_all_to_all((0..size).map(|to| 10 * rank + to).collect());
    // A blocking call waits its turn, and results may be collected in any order.
    let mut most = [rank];
    job.allreduce(&mut most, ReduceOp::Max).unwrap();
    assert_eq!(most, [size - 1]);
    assert!(exchanged.wait().unwrap().into_iter().eq((0..size).map(|from| 10 * from + rank)));
    assert_eq!(scattered.wait().unwrap(), [rank * size]);
    assert_eq!(variables.wait().unwrap()[0].values().as_slice::<i64>().unwrap(), [0]);
    assert!(gathered.wait().unwrap().concat().into_iter().eq(0..size));
    barrier.wait().unwrap();
    assert_eq!(broadcast.wait().unwrap(), [size - 1]);
    assert!(reduced.wait().unwrap().iter().all(|&sum| sum == size * (size + 1) / 2));
}

fn weighted_gradients(job: &Job, wire: DType, tolerance: f64) {
    // Rank 1 has no examples, and its gradient is 0 / 0.
    let weight = |rank: usize| if rank == 1 { 0.0 } else { rank as f64 + 2.0 };
    let len = 70_001;
    let mut dense = job.dense(&wire.to_string(), &vec![0.0; len], Optimizer::sgd(1.0)).unwrap();
    dense.set_wire(wire).unwrap();
    let own = values(job.rank(), len, |x| (x * weight(job.rank()) / weight(job.rank())) as f32);
    let mut step = job.step(weight(job.rank())).unwrap();
    step.dense(&mut dense, |_, gradient| gradient.copy_from_slice(&own)).unwrap();
    step.commit(0.0).unwrap();
    let total: f64 = (0..job.size()).map(weight).sum();
    let means = periodic(len, |at| {
        (0..job.size()).map(|rank| weight(rank) * value(rank, at)).sum::<f64>() / total
    });
    for (at, &found) in dense.weights().iter().enumerate() {
        let mean = means[at];
        assert!((f64::from(found) + mean).abs() < tolerance, "{found} at {at}, expected -{mean}");
        assert!(
            wire != DType::BF16 || bf16::from_f32(found).to_f32() == found,
            "it travelled as f32"
        );
    }
}
