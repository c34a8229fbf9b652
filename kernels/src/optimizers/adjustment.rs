//! What happens to a gradient between its merge and the optimizer's rule.

use crate::rows::{ABSENT, prefetch_ahead};
use crate::simd::{dispatch_rows, update};

/// Makes the gradient `g` of a weight `w` into `clamp(g + l2 * w + l1 * sign(w)) + decay * w`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Adjustment {
    /// From a term of the loss that sums the weights' magnitudes.
    pub l1: f32,
    /// From one that sums half their squares.
    pub l2: f32,
    /// The clamp is from minus this to this.
    pub limit: Option<f32>,
    /// The optimizer's own weight decay.
    pub decay: f32,
}

impl Adjustment {
    /// Whether the loss gives every row a gradient.
    pub fn has_penalty(&self) -> bool {
        self.l1 != 0.0 || self.l2 != 0.0
    }

    /// For the same gradient times `factor`.
    pub fn scaled(self, factor: f32) -> Self {
        let limit = self.limit.map(|limit| limit * factor.abs());
        Self { l1: self.l1 * factor, l2: self.l2 * factor, limit, ..self }
    }

    /// Adjusts row `i` of `gradients` for the weights at `slab[slots[i] * stride..]`.
    pub fn apply(
        self,
        slab: &[f32],
        stride: usize,
        width: usize,
        slots: &[u32],
        gradients: &mut [f32],
    ) {
        assert_eq!(gradients.len(), slots.len() * width, "`gradients` needs one row for each slot");
        let Self { l1, l2, limit, decay } = self;
        let limit = limit.unwrap_or(f32::INFINITY);
        dispatch_rows!(width, move |width| {
            for (at, (gradient, &slot)) in gradients.chunks_exact_mut(width).zip(slots).enumerate()
            {
                prefetch_ahead(slab, stride, stride, slots, at);
                if slot != ABSENT {
                    let weights = &slab[slot as usize * stride..][..width];
                    update([gradient], [weights], |[g], [w]| {
                        let sign = f32::from(w > 0.0) - f32::from(w < 0.0);
                        [(g + (l2 * w + l1 * sign)).max(-limit).min(limit) + decay * w]
                    });
                }
            }
        });
    }
}
