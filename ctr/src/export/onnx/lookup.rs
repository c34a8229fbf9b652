//! The part of the graph that gives each id its row.
//!
//! Ids are hashes, and are stored in order. So their top bits name a bucket of a few of them, and a
//! binary search of a fixed number of steps does the rest.

use rowferry::SavedTable;
use rowferry_kernels::{Distribution, QUANTILE};

use super::graph::{Graph, Value};
use super::proto::{Attribute, FLOAT};

/// Each has one more entry than it needs, so that a search may end just outside.
pub(super) const IDS: &str = "table.ids";
pub(super) const ROWS: &str = "table.rows";
/// Where each bucket starts among those.
pub(super) const STARTS: &str = "table.starts";

#[derive(Clone, Copy)]
pub(super) struct Buckets {
    pub bits: u32,
    pub longest: u64,
}

/// Adds an axis, with the row of each of `ids`.
pub(super) fn rows<'a>(
    graph: &'a Graph,
    table: &SavedTable,
    buckets: Buckets,
    ids: &Value<'a>,
) -> Value<'a> {
    let flat = ids.binary("Reshape", &graph.ints(&[-1]));
    let pick = |tensor, places: &Value| graph.named(tensor).binary("GatherElements", places);
    let bucket = flat.shift_right((u64::BITS - buckets.bits).into());
    let mut place = pick(STARTS, &bucket);
    let last = pick(STARTS, &bucket.add(&graph.int(1))).sub(&graph.int(1));
    for power in (0..buckets.longest.next_power_of_two().ilog2()).rev() {
        let probe = place.add(&graph.int(1 << power)).binary("Min", &last);
        let is_reached = pick(IDS, &probe).binary("LessOrEqual", &flat);
        place = is_reached.with("Where", &[&probe, &place], Vec::new());
    }
    let unseen =
        pick(IDS, &place).binary("Equal", &flat).unary("Not").unary("NonZero").unary("Transpose");
    let untrained = untrained_rows(graph, table, &flat.binary("Gather", &unseen));
    let stored = graph.named(ROWS).binary("Gather", &place);
    let rows = stored.with("ScatterND", &[&unseen, &untrained], Vec::new());
    let shape = ids.unary("Shape").concat(&graph.ints(&[table.width() as i64]), 0);
    rows.with("Reshape", &[&shape], vec![Attribute::int("allowzero", 1)])
}

/// The rule of `rowferry_kernels::initial_rows`, for a column of ids.
fn untrained_rows<'a>(graph: &'a Graph, table: &SavedTable, ids: &Value<'a>) -> Value<'a> {
    let Distribution::Normal { mean, std } = table.spec().distribution else {
        unreachable!("`write` has checked the distribution");
    };
    let xor = |left: &Value<'a>, right: &Value| left.binary("BitwiseXor", right);
    let fold = |x: &Value<'a>, bits| xor(x, &x.shift_right(bits));
    let mix64 = |x: Value<'a>| {
        let x = fold(&x, 30).mul(&graph.int(0xBF58_476D_1CE4_E5B9));
        fold(&fold(&x, 27).mul(&graph.int(0x94D0_49BB_1331_11EB)), 31)
    };
    let low_half = |x: Value<'a>| x.binary("BitwiseAnd", &graph.int(u32::MAX.into()));
    let mixed = mix64(ids.add(&graph.int(0x9E37_79B9_7F4A_7C15)));
    let key = mix64(xor(&mixed, &graph.int(table.spec().key())));
    let steps: Vec<i64> = (0..table.width() as i64).map(|column| column * 0x9E37_79B9).collect();
    let a = low_half(low_half(key.clone()).add(&graph.ints(&steps)));
    let b = low_half(fold(&a, 16).mul(&graph.int(0x21F0_AAAD)));
    let c = low_half(low_half(fold(&b, 15).add(&key.shift_right(32))).mul(&graph.int(0x735A_2D97)));

    let odd = fold(&c, 15).shift_right(7).binary("BitwiseOr", &graph.int(1));
    let signed = xor(&odd, &graph.int(1 << 24)).sub(&graph.int(1 << 24));
    let x = signed.cast(FLOAT).mul(&graph.float(0.5_f32.powi(24)));
    let one = graph.float(1.0);
    // The rule's polynomial is within 2·10⁻⁵ of this logarithm.
    let log2 =
        one.sub(&x).mul(&one.add(&x)).unary("Log").mul(&graph.float(std::f32::consts::LOG2_E));
    let s = one.sub(&log2).unary("Sqrt");
    let terms = QUANTILE.iter().rev().map(|&term| graph.float(term));
    let quantile = terms.reduce(|sum, term| sum.mul(&s).add(&term)).expect("there are terms");
    x.mul(&quantile).mul(&graph.float(std)).add(&graph.float(mean))
}
