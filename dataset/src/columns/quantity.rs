//! A quantity's cell as one word, which gets its id once the cuts are known.
//!
//! The word is the number's bits, or else a NaN that holds an index into a table of ids. Most numbers
//! in a click log are small counts, and looking those up is much faster than searching the cuts.

const SMALL_COUNTS: u64 = 1000;
const FIRST_INDEX: u64 = 0x7ff8 << 48;

#[derive(Clone, Copy)]
pub(crate) struct Quantity(pub(crate) u64);

impl Quantity {
    pub(super) const MISSING: Quantity = Quantity(FIRST_INDEX + SMALL_COUNTS);

    /// `count` has at most three digits.
    pub(super) fn small_count(count: usize) -> Quantity {
        Quantity(FIRST_INDEX + count as u64)
    }

    /// One of its field's words.
    pub(super) fn word(place: usize) -> Quantity {
        Quantity(Self::MISSING.0 + 1 + place as u64)
    }

    pub(super) fn number(value: f64) -> Quantity {
        let count = value as u64;
        match count < SMALL_COUNTS && count as f64 == value {
            true => Quantity(FIRST_INDEX + count),
            false => Quantity(finite(value).to_bits()),
        }
    }

    /// `None` if it is missing or a word.
    pub(crate) fn value(self) -> Option<f64> {
        match self.0.wrapping_sub(FIRST_INDEX) {
            count @ ..SMALL_COUNTS => Some(count as f64),
            _ => Some(f64::from_bits(self.0)).filter(|value| !value.is_nan()),
        }
    }
}

/// JSON cannot hold an infinite cut.
pub(super) fn finite(value: f64) -> f64 {
    value.clamp(f64::MIN, f64::MAX)
}

/// The ids of one field's quantities.
#[derive(Clone, Debug, Default)]
pub(super) struct QuantityIds {
    buckets: Vec<u64>,
    indexed: Vec<u64>,
}

impl QuantityIds {
    /// `others` are the id of a missing value, and then those of the words.
    pub(super) fn new(cuts: &[f64], buckets: Vec<u64>, others: impl Iterator<Item = u64>) -> Self {
        let counts = (0..SMALL_COUNTS).map(|count| buckets[bucket(cuts, count as f64)]);
        let indexed = counts.chain(others).collect();
        QuantityIds { buckets, indexed }
    }

    #[inline]
    pub(super) fn get(&self, cuts: &[f64], Quantity(bits): Quantity) -> u64 {
        match self.indexed.get(bits.wrapping_sub(FIRST_INDEX) as usize) {
            Some(&id) => id,
            None => self.buckets[bucket(cuts, f64::from_bits(bits))],
        }
    }
}

pub(super) fn bucket(cuts: &[f64], value: f64) -> usize {
    cuts.partition_point(|&cut| cut <= value)
}
