//! A program for a cluster. It has no word of MPI in it, and finds its ranks under any launcher:
//!
//!     cargo build --release --example mpirun
//!     mpirun -n 4 --bind-to none target/release/examples/mpirun

use rowferry::{Initializer, Job, Optimizer, ReduceOp, Result};

fn main() -> Result<()> {
    let job = Job::init()?;

    // Dense values go by the best collective that all ranks have.
    let mut sum = [job.rank() as i64 + 1];
    job.allreduce(&mut sum, ReduceOp::Sum)?;

    // Rows go by gRPC to whichever rank holds them. Each rank pushes its own row down by 1.
    let table = job.table("rows", 1).initializer(Initializer::constant(0.0));
    let table = table.optimizer(Optimizer::sgd(job.size() as f64)).build()?;
    let own = table.prefetch(&[job.rank() as u64])?.wait()?;
    let mut step = job.step(1.0)?;
    step.rows(&own, &[1.0])?;
    step.commit(0.0)?;

    if job.rank() == 0 {
        let ids: Vec<u64> = (0..job.size() as u64).collect();
        let total: f32 = table.prefetch(&ids)?.wait()?.expand().iter().sum();
        println!("{}", job.plan());
        println!("1 + … + {} = {}, and the rows add up to {total:.1}", job.size(), sum[0]);
    }
    job.finish()
}
