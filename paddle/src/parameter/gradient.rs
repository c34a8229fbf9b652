//! A trainer's gradient: checked against its parameter, and merged with the others'.

use rowferry_kernels::{dedupe, first_non_finite, scale, scatter_add};
use rowferry_serialization::sendrecv::VariableMessage;
use rowferry_serialization::{Envelope, Shared};

pub(crate) struct Gradient {
    /// None if there is a value for every row.
    pub ids: Option<Shared<u64>>,
    pub values: Shared<f32>,
}

pub(crate) fn check_ids(ids: &[u64], height: usize) -> Result<(), String> {
    let Some(&id) = ids.iter().max().filter(|&&id| id >= height as u64) else { return Ok(()) };
    Err(format!("id {} is out of range: this server's part has {height} rows", id as i64))
}

impl Gradient {
    pub(crate) fn new(
        message: VariableMessage,
        height: usize,
        width: usize,
    ) -> Result<Self, String> {
        let dims = message.dims.clone();
        // The parameter's own height is the one that counts.
        let read = || {
            let sent = Envelope::from_inline(VariableMessage { slr_height: 0, ..message })?;
            let ids = if sent.layout()?.is_rows() { Some(sent.ids()?) } else { None };
            sent.values().map(|values| Self { ids, values })
        };
        let gradient = read().map_err(|why| why.to_string())?;
        let rows = gradient.ids.as_ref().map_or(height, |ids| ids.len());
        if rows.checked_mul(width) != Some(gradient.values.len()) {
            return Err(format!(
                "its shape is {dims:?}, but must be {rows} rows of {width}; check the config"
            ));
        }
        if let Some(ids) = &gradient.ids {
            check_ids(ids, height)?;
        }
        if let Some(at) = first_non_finite(&gradient.values) {
            let value = gradient.values[at];
            return Err(format!("it holds {value}; lower the learning rate, or check the input"));
        }
        Ok(gradient)
    }

    /// The row of each gradient, in a table whose height fits 32 bits.
    pub(crate) fn slots(&self, height: usize) -> Vec<u32> {
        match &self.ids {
            Some(ids) => ids.iter().map(|&id| id as u32).collect(),
            None => (0..height as u32).collect(),
        }
    }

    /// `factor` times the sum of `terms`, for every row.
    pub(crate) fn dense_sum(terms: &[Self], factor: f32, height: usize, width: usize) -> Self {
        let mut sums = vec![0.0; height * width];
        for term in terms {
            scatter_add(&term.values, width, &term.slots(height), 1.0, &mut sums);
        }
        scale(&mut sums, factor);
        Self { ids: None, values: sums.into() }
    }

    /// The same, for each row that a term has, and once.
    pub(crate) fn sum(terms: &[Self], factor: f32, height: usize, width: usize) -> Self {
        let lists: Option<Vec<&[u64]>> = terms.iter().map(|term| term.ids.as_deref()).collect();
        let Some(lists) = lists else { return Self::dense_sum(terms, factor, height, width) };
        let (distinct, index) = dedupe(&lists.concat());
        let mut sums = vec![0.0; distinct.len() * width];
        let mut index = &index[..];
        for (term, ids) in terms.iter().zip(lists) {
            scatter_add(&term.values, width, &index[..ids.len()], 1.0, &mut sums);
            index = &index[ids.len()..];
        }
        scale(&mut sums, factor);
        Self { ids: Some(distinct.into()), values: sums.into() }
    }
}
