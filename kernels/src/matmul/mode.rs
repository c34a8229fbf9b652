//! Whether a product overwrites its target.

/// What a product does with the values already in its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `target = left · right`.
    Overwrite,
    /// `target += left · right`.
    Add,
    /// The same, with the bits of writing the product elsewhere and then adding it. That holds for
    /// an inner dimension of up to [`Mode::WHOLE_DEPTH`].
    AddWhole,
}

impl Mode {
    pub const WHOLE_DEPTH: usize = 96;
}
