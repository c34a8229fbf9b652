use rowferry_kernels::{Distribution, initial_rows, mix64};

use crate::inputs::at_each_level;

const WIDTH: usize = 17;
const STANDARD: Distribution = Distribution::Normal { mean: 0.0, std: 1.0 };

fn rows(
    distribution: Distribution,
    table_key: u64,
    ids: impl IntoIterator<Item = u64>,
) -> Vec<f32> {
    let ids: Vec<u64> = ids.into_iter().collect();
    let mut out = vec![f32::NAN; ids.len() * WIDTH];
    initial_rows(distribution, table_key, &ids, WIDTH, &mut out);
    out
}

fn mean(values: impl Iterator<Item = f32>) -> f64 {
    let (sum, count) =
        values.fold((0.0, 0.0), |(sum, count), value| (sum + f64::from(value), count + 1.0));
    sum / count
}

/// The specification in the module's documentation, line by line.
fn twin(distribution: Distribution, table_key: u64, id: u64, column: u32) -> f32 {
    let key = mix64(mix64(id.wrapping_add(0x9E3779B97F4A7C15)) ^ table_key);
    let a = (key as u32).wrapping_add(column.wrapping_mul(0x9E3779B9));
    let b = (a ^ (a >> 16)).wrapping_mul(0x21F0AAAD);
    let c = (b ^ (b >> 15)).wrapping_add((key >> 32) as u32).wrapping_mul(0x735A2D97);
    let bits = c ^ (c >> 15);
    let horner = |terms: &[f32], x: f32| terms.iter().rfold(0.0, |sum, term| sum * x + term);
    match distribution {
        Distribution::Constant(value) => value,
        Distribution::Uniform { low, high } => {
            (low + (high - low) * ((bits >> 8) as f32 / 16777216.0)).min(high)
        }
        Distribution::Normal { mean, std } => {
            let x = ((bits as i32 >> 7) | 1) as f32 / 16777216.0;
            let mut scaled = (1.0 - x) * (1.0 + x);
            let mut e = 0.0;
            while scaled < 1.0 {
                (scaled, e) = (scaled * 2.0, e - 1.0);
            }
            let f = scaled - 1.0;
            let log2 = [1.4419652, -0.70965916, 0.41758358, -0.19625364, 0.046378154];
            let s = ((1.0 - e) - f * horner(&log2, f)).sqrt();
            let quantile = [
                0.8299083,
                0.7029689,
                -0.7298848,
                0.61237884,
                -0.18610154,
                0.025828132,
                -0.0013762554,
            ];
            mean + std * (x * horner(&quantile, s))
        }
    }
}

#[test]
fn rows_match_the_specification() {
    at_each_level(150, |inputs| {
        let a = inputs.ordinary();
        let b = inputs.ordinary();
        let distribution = inputs.pick(&[
            Distribution::Constant(a),
            Distribution::Uniform { low: a.min(b), high: a.max(b) },
            Distribution::Normal { mean: a, std: b.abs() },
        ]);
        let width = inputs.width();
        let table_key = inputs.bits();
        let ids: Vec<u64> = (0..inputs.below(150)).map(|_| inputs.bits()).collect();
        let mut out = inputs.floats(ids.len() * width);
        initial_rows(distribution, table_key, &ids, width, &mut out);
        let row =
            |id| (0..width as u32).map(move |column| twin(distribution, table_key, id, column));
        inputs.assert_same(&out, &ids.into_iter().flat_map(row).collect::<Vec<_>>());
    });
}

/// Saved models depend on these exact values. They come from a NumPy rendering of the specification.
#[test]
fn values_never_change() {
    let golden = [
        (0, 0, [0.8994086, 1.4407802, 0.5109123], [-1.7227306, -0.47164637, -4.8671975]),
        (42, 1, [-0.030629814, 1.2457812, -0.9867994], [2.3542771, -0.8579508, 0.522067]),
        (
            u64::MAX,
            u64::MAX,
            [0.63328934, -0.15679556, 1.4241657],
            [-2.9033844, 2.0515428, -0.5030036],
        ),
    ];
    for (table_key, id, uniform, normal) in golden {
        let columns =
            |distribution| [0, 1, 16].map(|column| rows(distribution, table_key, [id])[column]);
        assert_eq!(columns(Distribution::Uniform { low: -1.0, high: 2.0 }), uniform);
        assert_eq!(columns(Distribution::Normal { mean: 0.5, std: 2.0 }), normal);
    }
}

#[test]
fn normals_have_the_right_moments_and_tails() {
    let values = rows(STANDARD, 3, 0..120_000);
    let count = values.len() as f64;
    // Each power's expected value and variance; the bounds are four standard errors.
    for (power, expected, variance) in
        [(1, 0.0, 1.0), (2, 1.0, 2.0), (3, 0.0, 15.0), (4, 3.0, 96.0)]
    {
        let found = mean(values.iter().map(|value| value.powi(power)));
        assert!(
            (found - expected).abs() < 4.0 * (variance / count).sqrt(),
            "power {power}: {found}"
        );
    }
    for (deviations, share) in [(1.0, 0.317_311), (2.0, 0.045_5), (3.0, 0.002_7), (4.0, 6.334e-5)] {
        let found = values.iter().filter(|value| value.abs() > deviations).count() as f64;
        let expected = share * count;
        assert!((found - expected).abs() < 4.0 * expected.sqrt(), "beyond {deviations}: {found}");
    }
}

#[test]
fn uniforms_fill_their_interval_evenly() {
    let mut bins = [0.0; 100];
    for value in rows(Distribution::Uniform { low: 0.0, high: 1.0 }, 3, 0..10_000) {
        bins[(f64::from(value) * 100.0) as usize] += 1.0;
    }
    let chi_squared: f64 = bins.iter().map(|found: &f64| (found - 1700.0).powi(2) / 1700.0).sum();
    // With 99 degrees of freedom, the mean is 99 and the standard deviation 14.
    assert!((50.0..155.0).contains(&chi_squared), "{chi_squared}");
}

#[test]
fn neighbouring_ids_columns_and_tables_are_uncorrelated() {
    const ROWS: u64 = 20_000;
    let values = rows(STANDARD, 0, 0..ROWS);
    let assert_unrelated = |others: &[f32], what: &str| {
        let pairs = || values.iter().zip(others);
        let error = 1.0 / (others.len() as f64).sqrt();
        let linear = mean(pairs().map(|(a, b)| a * b));
        let squares = mean(pairs().map(|(a, b)| (a * a - 1.0) * (b * b - 1.0) / 2.0));
        assert!(linear.abs().max(squares.abs()) < 4.5 * error, "{what}: {linear}, {squares}");
    };
    for lag in 1..=2 * WIDTH {
        assert_unrelated(&values[lag..], &format!("{lag} values apart"));
    }
    for bit in [0, 31, 32, 63] {
        assert_unrelated(&rows(STANDARD, 1 << bit, 0..ROWS), &format!("table key bit {bit}"));
        let ids = (0..ROWS).map(|id| id.wrapping_add(1 << bit));
        assert_unrelated(&rows(STANDARD, 0, ids), &format!("id bit {bit}"));
    }
}
