//! Takes a row through all the steps in which it had no gradient, at once.
//!
//! A record is the weights `w`, then up to two arrays of state, `m` and `v`, and last its *stamp*:
//! the step that it was stored at, as the caller counts them.

use super::dense::{LEAST_FIRST_MOMENT, flush};
use crate::rows::{ABSENT, prefetch_ahead};
use crate::simd::{assign, dispatch_rows, update};

/// The linear part of some steps: `w` becomes `ww * w + wm * m`, `m` becomes `mw * w + mm * m`, and
/// `v` becomes `vv * v`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Drift {
    pub ww: f64,
    pub wm: f64,
    pub mw: f64,
    pub mm: f64,
    pub vv: f64,
}

impl Drift {
    pub const NONE: Self = Self { ww: 1.0, wm: 0.0, mw: 0.0, mm: 1.0, vv: 1.0 };

    /// These steps, and then the `later` ones.
    #[inline]
    pub fn then(&self, later: &Self) -> Self {
        // Far below all that an f32 can show, and above the subnormals, which are slow.
        let cut = |value: f64| if value.abs() < 1e-100 { 0.0 } else { value };
        Self {
            ww: cut(later.ww * self.ww + later.wm * self.mw),
            wm: cut(later.ww * self.wm + later.wm * self.mm),
            mw: cut(later.mw * self.ww + later.mm * self.mw),
            mm: cut(later.mw * self.wm + later.mm * self.mm),
            vv: cut(later.vv * self.vv),
        }
    }
}

/// Two terms of Adam's movement. Each takes `weight * m / (sqrt(v) + eps)` from `w`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pair {
    pub weights: [f32; 2],
    pub eps: [f32; 2],
}

/// All steps since some stamp.
#[derive(Clone, Copy, Debug)]
pub struct Gap<'a> {
    pub drift: Drift,
    pub pairs: &'a [Pair],
    /// What the decay has left of the pairs' movement.
    pub pairs_left: f64,
}

#[inline(always)]
fn narrow(factor: f64) -> f32 {
    flush(factor as f32, LEAST_FIRST_MOMENT)
}

/// Moves `w`. Reads and updates share this, so that both see the same bits.
#[inline(always)]
fn move_weights(gap: &Gap<'_>, w: &mut [f32], state: &[f32]) {
    let (ww, wm) = (narrow(gap.drift.ww), narrow(gap.drift.wm));
    let width = w.len();
    if state.is_empty() {
        return update([w], [], |[w], []| [ww * w]);
    }
    let (m, v) = state.split_at(width);
    update([&mut *w], [m], |[w], [m]| [ww * w + wm * m]);
    let left = narrow(gap.pairs_left);
    let pairs = if v.is_empty() { &[] } else { gap.pairs };
    for &Pair { weights: [a, b], eps: [a_eps, b_eps] } in pairs {
        let (a, b) = (a * left, b * left);
        update([&mut *w], [m, v], |[w], [m, v]| {
            let root = v.sqrt();
            [w - (a * (m / (root + a_eps)) + b * (m / (root + b_eps)))]
        });
    }
}

/// Writes the present weights of the record at `slab[slots[i] * stride..]` to row `i` of `out`, and
/// skips [`ABSENT`]. `gap` gives the steps since a stamp, if there were any.
pub fn read_caught_up<'a>(
    gap: &dyn Fn(f32) -> Option<Gap<'a>>,
    (slab, stride): (&[f32], usize),
    width: usize,
    slots: &[u32],
    out: &mut [f32],
) {
    dispatch_rows!(width, move |width| {
        for (at, (out, &slot)) in out.chunks_exact_mut(width).zip(slots).enumerate() {
            prefetch_ahead(slab, stride, stride, slots, at);
            if slot != ABSENT {
                let record = &slab[slot as usize * stride..][..stride];
                assign(out, &record[..width]);
                if let Some(gap) = gap(record[stride - 1]) {
                    move_weights(&gap, out, &record[width..stride - 1]);
                }
            }
        }
    });
}

/// Brings the records in the distinct `slots` to the present, and gives them this `stamp`.
pub fn catch_up_rows<'a>(
    gap: &dyn Fn(f32) -> Option<Gap<'a>>,
    (slab, stride): (&mut [f32], usize),
    width: usize,
    slots: &[u32],
    stamp: f32,
) {
    let mut before = vec![0.0; width];
    dispatch_rows!(width, move |width| {
        for (at, &slot) in slots.iter().enumerate() {
            prefetch_ahead(slab, stride, stride, slots, at);
            if slot == ABSENT {
                continue;
            }
            let record = &mut slab[slot as usize * stride..][..stride];
            let Some(gap) = gap(std::mem::replace(&mut record[stride - 1], stamp)) else {
                continue;
            };
            let (w, state) = record[..stride - 1].split_at_mut(width);
            let before = &mut before[..width];
            assign(before, w);
            move_weights(&gap, w, state);
            let Some((m, v)) = state.split_at_mut_checked(width) else { continue };
            let (mw, mm) = (narrow(gap.drift.mw), narrow(gap.drift.mm));
            let vv = narrow(gap.drift.vv);
            update([m], [before], |[m], [w]| [flush(mw * w + mm * m, LEAST_FIRST_MOMENT)]);
            update([v], [], |[v], []| [flush(vv * v, f32::MIN_POSITIVE)]);
        }
    });
}
