//! `rowferry bench`. Each benchmark follows the method of its peer in `benches/peers`.

pub(crate) mod allreduce;
pub(crate) mod checkpoint;
pub(crate) mod kernels;
pub(crate) mod read;
pub(crate) mod rows;

/// Prints a measurement on one line of JSON, or else in words.
fn report<T: serde::Serialize>(
    found: &T,
    is_json: bool,
    in_words: impl FnOnce(&T) -> String,
) -> anyhow::Result<()> {
    crate::print(if is_json { serde_json::to_string(found)? } else { in_words(found) })
}

/// The middle of `samples`, or the upper of the two in the middle.
fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
