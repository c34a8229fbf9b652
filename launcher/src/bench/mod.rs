//! `rowferry bench`. Each benchmark follows the method of its peer in `benches/peers`.

pub(crate) mod allreduce;
pub(crate) mod checkpoint;
pub(crate) mod kernels;
pub(crate) mod read;
pub(crate) mod rows;

/// The middle of `samples`, or the upper of the two in the middle.
fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
