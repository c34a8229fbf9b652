//! Every kernel and collective on a GPU gives what its twin on the CPU gives.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rowferry::{
    Bags, CudaTensor, DType, Gpu, Job, LoDTensor, Number, Optimizer, Place, Pooling, ReduceOp,
    Tensor, bf16, f16,
};

use super::upload;
use crate::support::{is_rank, rowferry_on_gpus, run, run_on_nccl, this_test_as_ranks};

#[test]
fn collectives_match_on_nccl_and_on_ranks_that_share_a_gpu() {
    if is_rank() {
        let job = Job::init().unwrap();
        let gpu = Gpu::new(job.place()).unwrap();
        collectives(&job, gpu, |x| x as f32);
        collectives(&job, gpu, |x| x);
        collectives(&job, gpu, |x| (x * 3e8) as i32);
        collectives(&job, gpu, |x| (x * 1e18) as i64);
        collectives(&job, gpu, |x| f16::from_f64(x * 1e3));
        collectives(&job, gpu, bf16::from_f64);
        buckets(&job, gpu);
        return job.finish().unwrap();
    }
    let own = run(this_test_as_ranks(&mut run_on_nccl(3, ""))).succeeded();
    assert!(own.stderr.contains("on GPUs: allreduce over NCCL"), "{own:#?}");
    let mut sharing = rowferry_on_gpus("run -n 3 --");
    sharing.env("CUDA_VISIBLE_DEVICES", "0").env_remove("NCCL_MULTI_RANK_GPU_ENABLE");
    let said = run(this_test_as_ranks(&mut sharing)).succeeded().stderr;
    assert!(
        said.contains("through pinned memory, because rank 1 on ") && said.contains("shares one"),
        "{said}"
    );
}

/// The host's own route is the twin. Sums of these values are exact in any order, or wrap.
fn collectives<T: Number>(job: &Job, gpu: Gpu, convert: impl Fn(f64) -> T) {
    let same = |found: &CudaTensor, expected: &[T]| {
        let place = found.place();
        let found = found.to_vec::<T>().unwrap();
        assert!(
            place == job.place() && format!("{found:?}") == format!("{expected:?}"),
            "{}",
            T::DTYPE
        );
    };
    let mut random = SmallRng::seed_from_u64(job.rank() as u64);
    for len in [0, 6, 1026] {
        let mut value = |at| {
            if at == job.rank() {
                f64::NAN
            } else {
                f64::from(random.random_range(-20..20)) / 4.0 + 0.125
            }
        };
        let own: Vec<T> = (0..len).map(|at| convert(value(at))).collect();
        for &op in ReduceOp::ALL {
            let mut data = upload(gpu, &own);
            let mut expected = own.clone();
            same(
                &job.reduce_scatter_cuda(&data, op).unwrap(),
                &job.reduce_scatter(&own, op).unwrap(),
            );
            job.allreduce_cuda(&mut data, op).and(job.allreduce(&mut expected, op)).unwrap();
            same(&data, &expected);
        }
        let mut data = upload(gpu, &own);
        let mut expected = own.clone();
        let root = job.size() - 1;
        same(&job.all_to_all_cuda(&data).unwrap(), &job.all_to_all(&own).unwrap());
        job.broadcast_cuda(&mut data, root).and(job.broadcast(&mut expected, root)).unwrap();
        same(&data, &expected);
        let part = &own[..len * job.rank() / 3];
        let gathered = job.allgather_cuda(&upload(gpu, part)).unwrap();
        let expected = job.allgather(part).unwrap();
        assert_eq!(gathered.len(), expected.len());
        for (found, expected) in gathered.iter().zip(&expected) {
            same(found, expected);
        }
    }
}

/// Rank 1's NaN has no share. The other shares make sums that must be rounded on the way back.
#[allow(unsafe_code)]
fn buckets(job: &Job, gpu: Gpu) {
    let shares = [0.375, 0.0, 0.8125];
    let value = |rank: usize, at: usize| {
        if rank == 1 { f32::NAN } else { ((at * 7 + rank) % 251) as f32 - 100.0 }
    };
    let sum = |at| {
        [0, 2]
            .into_iter()
            .filter(|&rank| rank < job.size())
            .map(|rank| shares[rank] * value(rank, at))
            .sum::<f32>()
    };
    for len in [1, 4, 4099] {
        let own: Vec<f32> = (0..len).map(|at| value(job.rank(), at)).collect();
        let mut wide = upload(gpu, &own);
        let mut empty = upload::<f32>(gpu, &[]);
        let mut half = upload(gpu, &own.iter().map(|&x| f16::from_f32(x)).collect::<Vec<_>>());
        let mut brain = upload(gpu, &own.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>());
        let around = upload(gpu, &[&[5.0], &own[..], &[5.0]].concat());
        // SAFETY: these are the values of `around` but its first and last.
        let mut unaligned = unsafe { gpu.wrap(around.address() + 4, DType::F32, &[len]) }.unwrap();
        let summing =
            job.start_sum_cuda(&[&half, &wide, &empty, &unaligned, &brain], shares[job.rank()]);
        summing
            .unwrap()
            .finish(&mut [&mut half, &mut wide, &mut empty, &mut unaligned, &mut brain])
            .unwrap();

        let sums: Vec<f32> = (0..len).map(sum).collect();
        assert_eq!(wide.to_vec::<f32>().unwrap(), sums);
        assert_eq!(around.to_vec::<f32>().unwrap(), [&[5.0], &sums[..], &[5.0]].concat());
        assert!(
            half.to_vec::<f16>().unwrap().into_iter().eq(sums.iter().map(|&x| f16::from_f32(x)))
        );
        assert!(
            brain.to_vec::<bf16>().unwrap().into_iter().eq(sums.iter().map(|&x| bf16::from_f32(x)))
        );
    }
}

#[test]
fn rows_are_expanded_pooled_and_merged_with_the_bits_of_the_cpu() {
    if !is_rank() {
        return drop(run(this_test_as_ranks(&mut rowferry_on_gpus("run -n 1 --"))).succeeded());
    }
    let job = Job::init().unwrap();
    let gpus: Vec<Gpu> = (0..2).filter_map(|ordinal| Gpu::new(Place::Cuda(ordinal)).ok()).collect();
    let mut random = SmallRng::seed_from_u64(0);
    for (number, width) in [1, 3, 4, 16, 17, 64].into_iter().enumerate() {
        let declare = |name| {
            job.table(&format!("{name}{width}"), width)
                .optimizer(Optimizer::sgd(1.0))
                .build()
                .unwrap()
        };
        let on_cpu = declare("cpu");
        let on_gpu = declare("gpu");
        let lengths: Vec<usize> = (0..60 * number).map(|_| random.random_range(0..6)).collect();
        let offsets: Vec<usize> =
            (0..=lengths.len()).map(|bag| lengths[..bag].iter().sum()).collect();
        let count = offsets[lengths.len()];
        // In the longer batches, the first two ids each have several chunks of terms.
        let mut id = |at| if at % 5 > 0 { at as i64 % 2 } else { random.random_range(0..40) };
        let ids: Vec<i64> = (0..count).map(&mut id).collect();
        let mut floats = |count: usize| -> Vec<f32> {
            (0..count).map(|_| random.random_range(-9.0..9.0)).collect()
        };
        let initial = floats(40 * width);
        let weights = floats(count);
        let each = floats(count * width);
        let pooled = floats(lengths.len() * width);
        let all: Vec<u64> = (0..40).collect();
        on_cpu.set(&all, &initial).and(on_gpu.set(&all, &initial)).unwrap();

        let lists =
            LoDTensor::new(Tensor::from_vec(&[count], ids).unwrap(), vec![offsets]).unwrap();
        let bags = Bags::new(&lists, [Pooling::Sum, Pooling::Mean][number % 2]).unwrap();
        let bags = if number % 3 > 0 { bags.weighted(&weights).unwrap() } else { bags };
        let [twin, rows] =
            [&on_cpu, &on_gpu].map(|table| table.prefetch(bags.ids()).unwrap().wait().unwrap());
        for (delivered, gpu) in rows.to_gpus(&gpus).unwrap().into_iter().zip(&gpus) {
            let expanded = delivered.expand().unwrap();
            assert_eq!((expanded.place(), expanded.shape()), (gpu.place(), &[count, width][..]));
            assert_eq!(expanded.to_vec::<f32>().unwrap(), twin.expand());
            assert_eq!(
                delivered.pool(&bags).unwrap().to_vec::<f32>().unwrap(),
                twin.pool(&bags).unwrap()
            );
        }

        let mut step = job.step(1.0).unwrap();
        step.rows(&twin, &each).and(step.pooled_rows(&twin, &bags, &pooled)).unwrap();
        step.rows_cuda(&rows, &upload(gpus[0], &each)).unwrap();
        step.pooled_rows_cuda(&rows, &bags, &upload(gpus[0], &pooled)).unwrap();
        let wrong = step.rows_cuda(&rows, &upload(gpus[0], &[1.0f32; 7])).unwrap_err().to_string();
        assert!(wrong.contains(&format!("must be {count} rows of {width} f32")), "{wrong}");
        step.commit(0.0).unwrap();
        let [twin, found] =
            [&on_cpu, &on_gpu].map(|table| table.prefetch(&all).unwrap().wait().unwrap().expand());
        assert!(found == twin && (count == 0 || found != initial), "width {width}");
    }
    job.finish().unwrap();
}
