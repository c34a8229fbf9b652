//! Cuts a quantity into buckets that are about equally full, and keeps frequent values apart.

use super::quantity::finite;

/// For the values that are not frequent.
const BUCKETS: usize = 32;
const MAX_FREQUENT_VALUES: usize = 96;
/// A value that occurs this much more often than the typical one is a sentinel or a default.
const SPIKE_FACTOR: usize = 8;
/// How near a frequent value another counts as the same. Float32 and spreadsheets round by less.
const TOLERANCE: f64 = 1e-6;

/// Equal values.
struct Run {
    value: f64,
    count: usize,
    is_frequent: bool,
}

/// The fewest of so many sampled `rows` that a bucket may have. One with fewer would not be learnt.
pub(crate) fn fewest(rows: usize) -> usize {
    (rows / 64).clamp(1, 16)
}

/// Where each bucket but the first starts. `values` are finite. With `is_closed`, what is far
/// outside them gets a bucket at either end, which training leaves alone.
pub(crate) fn cuts(values: &mut [f64], fewest: usize, is_closed: bool) -> Vec<f64> {
    values.sort_unstable_by(f64::total_cmp);
    let run = |equal: &[f64]| Run { value: equal[0], count: equal.len(), is_frequent: false };
    let mut runs: Vec<Run> = values.chunk_by(f64::eq).map(run).collect();
    let bucket_size = mark_frequent(&mut runs, fewest);

    let mut cuts = Vec::new();
    let mut filled = 0;
    let mut left: usize = runs.iter().filter(|run| !run.is_frequent).map(|run| run.count).sum();
    for [low, high] in runs.array_windows() {
        if !low.is_frequent {
            filled += low.count;
            left -= low.count;
        }
        if low.is_frequent || high.is_frequent || filled >= bucket_size && 2 * left >= bucket_size {
            cuts.push(cut_between(low, high));
            filled = 0;
        }
    }
    if is_closed {
        close_ends(&runs, &mut cuts);
    }
    cuts
}

/// What lies beyond a frequent value is not that value. Otherwise, and in a series of even steps
/// such as years, the bucket at the end reaches as far again as all values do.
fn close_ends(runs: &[Run], cuts: &mut Vec<f64>) {
    let (Some(first), Some(last)) = (runs.first(), runs.last()) else { return };
    let gaps: Vec<f64> = runs.array_windows().map(|[low, high]| high.value - low.value).collect();
    let step = gaps.iter().copied().fold(f64::INFINITY, f64::min) * (1.0 + TOLERANCE);
    let reach = |end: &Run, gap: Option<&f64>| {
        let is_apart = end.is_frequent && gap.is_none_or(|&gap| gap > step);
        let rounding = TOLERANCE * end.value.abs();
        if is_apart { rounding } else { rounding + (last.value - first.value) }
    };
    cuts.insert(0, finite(first.value - reach(first, gaps.first())));
    if last.value < f64::MAX {
        cuts.push(finite(last.value + reach(last, gaps.last())).max(last.value.next_up()));
    }
}

/// Returns the size of a bucket for the other values.
fn mark_frequent(runs: &mut [Run], fewest: usize) -> usize {
    let mut by_count: Vec<usize> = (0..runs.len()).collect();
    by_count.sort_by_key(|&run| std::cmp::Reverse(runs[run].count));
    let typical = by_count.get(runs.len() / 2).map_or(0, |&run| runs[run].count);
    let mut others: usize = runs.iter().map(|run| run.count).sum();
    for &run in by_count.iter().take(MAX_FREQUENT_VALUES) {
        let count = runs[run].count;
        if count >= fewest && (count >= others / BUCKETS || count >= SPIKE_FACTOR * typical) {
            runs[run].is_frequent = true;
            others -= count;
        }
    }
    // Sentinels such as -999 lie at the ends, and may be no more common than other values.
    for end in [0, runs.len().saturating_sub(1)] {
        if let Some(run) = runs.get_mut(end) {
            run.is_frequent |= run.count >= fewest;
        }
    }
    others.div_ceil(BUCKETS).max(fewest)
}

/// Between the two, so that a value which another writer has rounded stays in its bucket.
fn cut_between(low: &Run, high: &Run) -> f64 {
    let middle = low.value / 2.0 + high.value / 2.0;
    let cut = match (low.is_frequent, high.is_frequent) {
        (true, false) => middle.min(low.value + TOLERANCE * low.value.abs()),
        (false, true) => middle.max(high.value - TOLERANCE * high.value.abs()),
        _ => middle,
    };
    cut.clamp(low.value.next_up(), high.value)
}
