//! The head on the CPU.

use anyhow::Result;
use rowferry::{Job, ReduceOp, Rows, Step};

use crate::{Head, WIDTH};

pub struct CpuHead(pub Vec<f32>);

pub fn dot(row: &[f32], weights: &[f32]) -> f32 {
    row.iter().zip(weights).map(|(x, w)| x * w).sum()
}

impl Head for CpuHead {
    fn train(
        &mut self,
        job: &Job,
        step: &mut Step<'_>,
        rows: &Rows,
        targets: &[f32],
        share: f32,
    ) -> Result<()> {
        let (mut gradient, mut row_gradients) = ([0.0; WIDTH], Vec::new());
        for (row, target) in rows.iter().zip(targets) {
            let slope = 2.0 * (dot(row, &self.0) - target) / targets.len() as f32;
            gradient.iter_mut().zip(row).for_each(|(sum, x)| *sum += share * slope * x);
            row_gradients.extend(self.0.iter().map(|w| slope * w));
        }
        step.rows(rows, &row_gradients)?;
        job.allreduce(&mut gradient, ReduceOp::Sum)?;
        self.0.iter_mut().zip(gradient).for_each(|(w, g)| *w -= 0.05 * g);
        Ok(())
    }

    fn weights(&self) -> Result<Vec<f32>> {
        Ok(self.0.clone())
    }
}
