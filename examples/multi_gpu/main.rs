//! Hybrid training with one rank a GPU: rows stay on the host, and the head's gradient goes by NCCL.
//!
//!     cargo build --release --bins --example multi_gpu
//!     target/release/rowferry run -n 2 -- target/release/examples/multi_gpu

mod cpu;
#[allow(unsafe_code)]
mod gpu;

use anyhow::Result;
use rowferry::{Job, Optimizer, Place, Rows, Step};

const WIDTH: usize = 8;

/// A linear head on the rows, wherever it is computed.
trait Head {
    /// Gives `step` the rows' gradient, and takes a step of SGD on the head's mean over the ranks.
    fn train(
        &mut self,
        job: &Job,
        step: &mut Step<'_>,
        rows: &Rows,
        targets: &[f32],
        share: f32,
    ) -> Result<()>;

    fn weights(&self) -> Result<Vec<f32>>;
}

fn target(id: &u64) -> f32 {
    (id % 3) as f32
}

fn main() -> Result<()> {
    let job = Job::init()?;
    let initial = vec![0.3; WIDTH];
    let mut head: Box<dyn Head> = match job.place() {
        Place::Cpu => {
            println!("rank {} has no GPU, and runs on the CPU", job.rank());
            Box::new(cpu::CpuHead(initial))
        }
        place => {
            println!("rank {} runs on {place:?}", job.rank());
            Box::new(gpu::GpuHead::new(place, initial)?)
        }
    };
    let items = job.table("items", WIDTH).optimizer(Optimizer::adagrad(0.1)).build()?;
    for number in 0..60 {
        let examples = (number * 240..(number + 1) * 240).skip(job.rank()).step_by(job.size());
        let ids: Vec<u64> = examples.map(|example| example * 7919 % 100).collect();
        let (rows, targets) =
            (items.prefetch(&ids)?.wait()?, ids.iter().map(target).collect::<Vec<_>>());
        let mut step = job.step(ids.len() as f64)?;
        head.train(&job, &mut step, &rows, &targets, ids.len() as f32 / 240.0)?;
        step.commit(0.0)?;
    }

    if job.rank() == 0 {
        let (ids, weights): (Vec<u64>, _) = ((0..100).collect(), head.weights()?);
        let rows = items.prefetch(&ids)?.wait()?;
        let errors = rows.iter().zip(&ids).map(|(row, id)| cpu::dot(row, &weights) - target(id));
        let loss = errors.map(|error| error * error).sum::<f32>() / 100.0;
        println!("loss {loss:.5}, first weight {:.4}", weights[0]);
    }
    Ok(job.finish()?)
}
