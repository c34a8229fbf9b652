//! Whether a product overwrites its target.

/// What a product does with the values already in its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `target = left · right`.
    Overwrite,
    /// `target += left · right`.
    Add,
}
