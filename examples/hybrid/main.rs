//! Hybrid training: item vectors on the parameter servers, a linear head by allreduce.
//!
//!     cargo build --release --bins --example hybrid
//!     target/release/rowferry run -n 2 -- target/release/examples/hybrid

use rowferry::{Job, Optimizer, ReduceOp, Result};

const WIDTH: usize = 8;

/// This rank's share of a batch of 240 items. Any 64-bit number is an id.
fn batch(job: &Job, step: u64) -> Vec<u64> {
    let examples = (step * 240..(step + 1) * 240).skip(job.rank()).step_by(job.size());
    examples.map(|example| (example * 7919 % 1000) << 40).collect()
}

fn main() -> Result<()> {
    let job = Job::init()?;
    let items = job.table("items", WIDTH).optimizer(Optimizer::adagrad(0.1)).build()?;
    let mut head = job.dense("head", &[0.1; WIDTH], Optimizer::adam(0.01))?;

    let mut ids = batch(&job, 0);
    let mut fetching = items.prefetch(&ids)?;
    for number in 1..=100 {
        let rows = fetching.wait()?;
        let (mut loss, mut head_gradient, mut row_gradients) = (0.0, [0.0; WIDTH], Vec::new());
        for (row, id) in rows.iter().zip(&ids) {
            let prediction: f32 = row.iter().zip(head.weights()).map(|(x, w)| x * w).sum();
            let error = prediction - ((id >> 40) % 3) as f32;
            let slope = 2.0 * error / ids.len() as f32;
            loss += error * error / ids.len() as f32;
            head_gradient.iter_mut().zip(row).for_each(|(gradient, x)| *gradient += slope * x);
            row_gradients.extend(head.weights().iter().map(|w| slope * w));
        }

        let mut step = job.step(ids.len() as f64)?;
        step.dense(&mut head, |_weights, gradient| gradient.copy_from_slice(&head_gradient))?;
        step.rows(&rows, &row_gradients)?;
        ids = batch(&job, number);
        fetching = step.prefetch(&items, &ids)?;
        step.commit(loss)?;

        if number % 20 == 0 {
            let mut mean = [loss];
            job.allreduce(&mut mean, ReduceOp::Mean)?;
            if job.rank() == 0 {
                println!("step {number}: loss {:.6}", mean[0]);
            }
        }
    }
    job.finish()
}
