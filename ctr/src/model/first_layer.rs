//! The perceptron's first layer, which holds most of its arithmetic.
//!
//! Its output is a sum over fields of `vector · weights`. In a field with few distinct rows most
//! of these products are repeats, so such a field is *grouped*: each distinct row is multiplied
//! once, and examples add up the results. Backward, a group's deltas are added up before they are
//! multiplied. The other fields are *direct*: they are copied side by side for one plain product,
//! a tile at a time, since copying them again costs less than keeping them beyond the cache.

use std::ops::Range;

use ndarray::{ArrayView2, s};
use rayon::prelude::*;

use super::TILE;
use super::dense::{self, Activation, GradientSum};
use super::fields::Batch;
use super::fm;
use super::groups::{Grouper, Groups};
use super::matrix::{self, Matrix};
use super::product::{Mode, multiply, multiply_sparse};
use super::simd::{self, vectorized};

/// A field is grouped if its rows occur at least this often on average. With fewer repeats, the
/// products fall out of the cache and fetching them costs more than computing them.
const MIN_REPEATS: usize = 4;

#[derive(Default)]
pub struct FirstLayer {
    grouper: Grouper,
    /// One for each single field, so that each keeps buffers of its own size.
    candidates: Vec<GroupedField>,
    /// The fields that are grouped in this batch.
    grouped: Vec<usize>,
    direct: DirectFields,
}

#[derive(Default)]
struct GroupedField {
    in_use: bool,
    groups: Groups,
    /// By group: the vector, and in the end its gradient.
    vectors: Matrix,
    /// By group: the vector times the weights, and later the sum of the examples' deltas.
    outputs: Matrix,
    transposed_weights: Matrix,
}

#[derive(Default)]
struct DirectFields {
    fields: Vec<usize>,
    /// For a few tiles of examples: the fields' vectors, and their gradients.
    vectors: Matrix,
    vector_gradients: Matrix,
    /// The fields' weights without gaps, and later their gradient.
    weights: Matrix,
    transposed_weights: Matrix,
}

impl FirstLayer {
    /// Fills `outputs`, which already has its shape.
    pub fn forward(
        &mut self,
        batch: &Batch<'_>,
        variable: &[f32],
        activation: Activation,
        outputs: &mut Matrix,
    ) {
        let width = outputs.view().ncols();
        let (weights, bias) = dense::split(variable, width);
        self.choose_routes(batch);
        self.direct.gather_weights(weights, batch.dim);
        self.candidates.par_iter_mut().enumerate().filter(|(_, field)| field.in_use).for_each(
            |(number, field)| field.multiply(batch, field_weights(weights, number, batch.dim)),
        );
        let mut scratch = std::mem::take(&mut self.direct.vectors);
        for (examples, outputs) in
            waves(batch.examples).zip(outputs.values_mut().chunks_mut(wave() * width))
        {
            // A layer with no direct field still needs a slice for each tile.
            let inputs = self.direct.fields.len() * batch.dim;
            scratch.reshape(examples.len(), inputs.max(1));
            let tiles = outputs.par_chunks_mut(TILE * width).zip(scratch.par_tiles_mut());
            tiles.for_each(|(tile, (rows, vectors))| {
                let examples = examples.start + rows.start..examples.start + rows.end;
                let vectors = &mut vectors[..rows.len() * inputs];
                self.add_up_groups(examples.clone(), bias, tile);
                gather_examples(batch, examples, &self.direct.fields, vectors);
                let (vectors, target) = (
                    matrix::view(vectors, rows.len(), inputs),
                    matrix::view_mut(tile, rows.len(), width),
                );
                multiply(vectors, self.direct.weights.view(), target, Mode::Add);
                activation.apply(tile);
            });
        }
        self.direct.vectors = scratch;
    }

    /// Overwrites the gradient of the layer's variable, and hands those of the vectors to `fm`,
    /// which adds them to those of their rows.
    pub fn backward(
        &mut self,
        deltas: ArrayView2<'_, f32>,
        (variable, gradient): (&[f32], &mut [f32]),
        sum: &mut GradientSum,
        fm: &mut fm::Backward<'_, '_>,
    ) {
        let FirstLayer { candidates, grouped, direct, .. } = self;
        let (batch, width) = (fm.batch, deltas.ncols());
        let (weights, _) = dense::split(variable, width);
        let (weight_gradients, bias_gradient) = gradient.split_at_mut(weights.len());
        let DirectFields { fields, vectors, vector_gradients, transposed_weights, .. } = direct;
        transposed_weights.transpose_from(direct.weights.view());

        // The two take about equally long and write nothing in common, which suits two cores better
        // than sharing each tile does.
        rayon::join(
            || sum_over_examples(batch, deltas, (fields, vectors), sum, candidates),
            || propagate(deltas, transposed_weights, (fields, vector_gradients), fm),
        );

        sum.write(direct.weights.values_mut(), bias_gradient);
        let size = batch.dim * width;
        for (field, computed) in fields.iter().zip(direct.weights.values().chunks(size)) {
            weight_gradients[field * size..][..size].copy_from_slice(computed);
        }
        let fields = candidates.par_iter_mut().zip(weight_gradients.par_chunks_mut(size));
        fields.enumerate().filter(|(_, (field, _))| field.in_use).for_each(
            |(number, (field, gradient))| {
                field.backward(field_weights(weights, number, batch.dim), gradient)
            },
        );
        for &number in &*grouped {
            let GroupedField { groups, vectors, .. } = &mut candidates[number];
            fm.by_group(groups, vectors.values_mut());
        }
    }

    /// Decides for this batch which fields are grouped and which are direct.
    fn choose_routes(&mut self, batch: &Batch<'_>) {
        self.candidates.resize_with(batch.single_fields, GroupedField::default);
        self.grouped.clear();
        self.direct.fields.clear();
        let limit = batch.examples / MIN_REPEATS;
        for (number, field) in self.candidates.iter_mut().enumerate() {
            field.in_use = self.grouper.group(batch, number, limit, &mut field.groups);
            if field.in_use { &mut self.grouped } else { &mut self.direct.fields }.push(number);
        }
        self.direct.fields.extend(batch.single_fields..batch.fields);
    }

    /// Sets each example's output to the bias plus the products of its groups.
    fn add_up_groups<'a>(&'a self, examples: Range<usize>, bias: &[f32], outputs: &mut [f32]) {
        let fields = self.grouped.iter().map(|&number| &self.candidates[number]);
        let fields: Vec<_> =
            fields.map(|f| (&f.groups.of_example[..], f.outputs.values())).collect();
        // Four at a time, because storing the running sum costs more than adding to it.
        let (fours, rest) = fields.as_chunks::<4>();
        vectorized!(width = bias.len(), {
            for (example, output) in examples.zip(outputs.chunks_exact_mut(width)) {
                let product = |(groups, products): (&[u32], &'a [f32])| {
                    &products[groups[example] as usize * width..][..width]
                };
                simd::copy(output, bias);
                for &[a, b, c, d] in fours {
                    let products = [product(a), product(b), product(c), product(d)];
                    simd::update(output, products, |sum, [a, b, c, d]| sum + ((a + b) + (c + d)));
                }
                for &field in rest {
                    simd::add(output, product(field));
                }
            }
        })
    }
}

impl GroupedField {
    fn multiply(&mut self, batch: &Batch<'_>, weights: ArrayView2<'_, f32>) {
        self.vectors.reshape(self.groups.rows.len(), batch.dim);
        self.outputs.reshape(self.groups.rows.len(), weights.ncols());
        gather(batch, &self.groups.rows, self.vectors.values_mut());
        multiply(self.vectors.view(), weights, self.outputs.view_mut(), Mode::Overwrite);
    }

    /// Overwrites the gradient of the field's weights, and replaces the vectors with theirs.
    fn backward(&mut self, weights: ArrayView2<'_, f32>, gradient: &mut [f32]) {
        let (deltas, target) =
            (self.outputs.view(), matrix::view_mut(gradient, weights.nrows(), weights.ncols()));
        multiply(self.vectors.view().t(), deltas, target, Mode::Overwrite);
        self.transposed_weights.transpose_from(weights);
        multiply(deltas, self.transposed_weights.view(), self.vectors.view_mut(), Mode::Overwrite);
    }

    /// Adds a tile's deltas to the sums of their groups, which the first tile starts from zero.
    fn add_deltas(&mut self, examples: Range<usize>, deltas: ArrayView2<'_, f32>) {
        if examples.start == 0 {
            self.outputs.values_mut().fill(0.0);
        }
        let values = deltas.to_slice().expect("the deltas are row-major");
        let groups = &self.groups.of_example[examples];
        vectorized!(width = deltas.ncols(), {
            let sums = self.outputs.values_mut();
            for (&group, delta) in groups.iter().zip(values.chunks_exact(width)) {
                simd::add(&mut sums[group as usize * width..][..width], delta);
            }
        })
    }
}

impl DirectFields {
    /// Copies the fields' weights side by side.
    fn gather_weights(&mut self, weights: ArrayView2<'_, f32>, dim: usize) {
        self.weights.reshape(self.fields.len() * dim, weights.ncols());
        let targets = self.weights.values_mut().chunks_exact_mut(dim * weights.ncols());
        for (&field, target) in self.fields.iter().zip(targets) {
            matrix::view_mut(target, dim, weights.ncols())
                .assign(&field_weights(weights, field, dim));
        }
    }
}

/// Sums the gradient of the direct `fields`' weights, and the deltas of each group.
fn sum_over_examples(
    batch: &Batch<'_>,
    deltas: ArrayView2<'_, f32>,
    (fields, vectors): (&[usize], &mut Matrix),
    sum: &mut GradientSum,
    candidates: &mut [GroupedField],
) {
    let inputs = fields.len() * batch.dim;
    sum.reset(inputs, deltas.ncols());
    for examples in matrix::tiles(deltas.nrows()) {
        let deltas = deltas.slice(s![examples.clone(), ..]);
        rayon::join(
            || {
                vectors.reshape(examples.len(), inputs);
                gather_examples(batch, examples.clone(), fields, vectors.values_mut());
                sum.add(vectors.view(), deltas);
            },
            || {
                let grouped = candidates.par_iter_mut().filter(|field| field.in_use);
                grouped.for_each(|field| field.add_deltas(examples.clone(), deltas));
            },
        );
    }
}

/// Takes the deltas back to the vectors of the direct `fields`, and hands the result to `fm`.
fn propagate(
    deltas: ArrayView2<'_, f32>,
    transposed_weights: &Matrix,
    (fields, gradients): (&[usize], &mut Matrix),
    fm: &mut fm::Backward<'_, '_>,
) {
    let weights = transposed_weights.view();
    for examples in waves(deltas.nrows()) {
        gradients.reshape(examples.len(), weights.ncols());
        gradients.par_tiles_mut().for_each(|(rows, tile)| {
            let deltas = deltas.slice(s![examples.clone(), ..]).slice_move(s![rows, ..]);
            let target = matrix::view_mut(tile, deltas.nrows(), weights.ncols());
            multiply_sparse(deltas, weights, target, Mode::Overwrite);
        });
        fm.by_example(examples, fields, gradients.values());
    }
}

/// The examples that are worked on at once: a tile for each thread.
fn wave() -> usize {
    TILE * rayon::current_num_threads()
}

fn waves(examples: usize) -> impl Iterator<Item = Range<usize>> {
    (0..examples).step_by(wave()).map(move |start| start..examples.min(start + wave()))
}

/// The rows of the layer's weights that one field's vector meets.
fn field_weights(weights: ArrayView2<'_, f32>, field: usize, dim: usize) -> ArrayView2<'_, f32> {
    weights.slice_move(s![field * dim..(field + 1) * dim, ..])
}

/// Copies the vectors of `rows` to `vectors`, one after another.
fn gather(batch: &Batch<'_>, rows: &[u32], vectors: &mut [f32]) {
    vectorized!(dim = batch.dim, {
        for (&row, vector) in rows.iter().zip(vectors.chunks_exact_mut(dim)) {
            simd::copy(vector, &batch.row(row, dim)[1..]);
        }
    })
}

/// Copies the vectors of some fields of some examples to `vectors`, example by example.
fn gather_examples(
    batch: &Batch<'_>,
    examples: Range<usize>,
    fields: &[usize],
    vectors: &mut [f32],
) {
    vectorized!(dim = batch.dim, {
        let mut vectors = vectors.chunks_exact_mut(dim);
        for example in examples {
            let rows = batch.example(example);
            for (&field, vector) in fields.iter().zip(&mut vectors) {
                simd::copy(vector, &batch.row(rows[field], dim)[1..]);
            }
        }
    })
}
