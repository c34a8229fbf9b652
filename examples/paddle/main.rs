//! Classic training, with every weight on the server: fits `y = slope * x + items[id]`.
//!
//! ```sh
//! rowferry serve --listen 127.0.0.1:7164 --paddle examples/paddle/config.json &
//! cargo run --example paddle -- 127.0.0.1:7164 0 &
//! cargo run --example paddle -- 127.0.0.1:7164 1
//! ```

use anyhow::{Context, Result};
use rowferry::paddle::{Client, Scope};
use rowferry::{SelectedRows, Tensor};

const ITEMS: u64 = 16;
const BATCH: u64 = 8;

fn main() -> Result<()> {
    let argument = |at| std::env::args().nth(at).context("usage: paddle HOST:PORT TRAINER");
    let trainer: u32 = argument(2)?.parse()?;
    let mut client = Client::builder([argument(1)?]).trainer(trainer).connect()?;
    let mut scope = Scope::new();
    let gradient_of = |name| format!("{name}@GRAD.trainer_{trainer}");

    for step in 1..=200 {
        let examples = (0..BATCH).map(|at| (2 * step + u64::from(trainer)) * BATCH + at);
        let (ids, xs): (Vec<u64>, Vec<f32>) =
            examples.map(|n| (n % ITEMS, (n % 5) as f32 / 2.0 - 1.0)).unzip();
        client.get(0, &mut scope, "slope")?;
        client.fetch_barrier(&mut scope, &[])?;
        client.prefetch(0, "items", &ids, &mut scope, "rows")?;

        let slope = scope.get("slope")?.values().as_slice::<f32>()?[0];
        let rows = scope.get("rows")?;
        let error =
            |((&id, x), row): ((&u64, &f32), &f32)| slope * x + row - (3.0 * x + id as f32 / 8.0);
        let errors: Vec<f32> =
            ids.iter().zip(&xs).zip(rows.values().as_slice()?).map(error).collect();
        let by_row: Vec<f32> = errors.iter().map(|error| 2.0 * error / BATCH as f32).collect();
        let by_slope = by_row.iter().zip(&xs).map(|(gradient, x)| gradient * x).sum::<f32>();

        let by_row = Tensor::from_vec(&[ids.len(), 1], by_row)?;
        scope.set(&gradient_of("items"), SelectedRows::new(ids, by_row, Some(ITEMS))?);
        scope.set(&gradient_of("slope"), Tensor::from_vec(&[1], vec![by_slope])?);
        client.send(0, &scope, &gradient_of("items"))?;
        client.send(0, &scope, &gradient_of("slope"))?;
        client.batch_barrier();
        if step % 40 == 0 {
            let loss = errors.iter().map(|error| error * error).sum::<f32>() / BATCH as f32;
            println!("step {step}: loss {loss:.3e}");
        }
    }
    client.fetch_barrier(&mut scope, &[])?;
    Ok(client.complete()?)
}
