//! The perceptron's first layer, which holds most of its arithmetic.
//!
//! Its output is a sum over fields of `vector · weights`. In a field with few distinct rows most
//! of these products are repeats, so such a field is *grouped*: each distinct row is multiplied
//! once, and examples add up the results. Backward, a group's deltas are added up before they are
//! multiplied. The other fields are *direct*: they are copied side by side for one plain product,
//! a tile at a time, since copying them again costs less than keeping them beyond the cache.
//!
//! Which fields are grouped depends on the batch, and a score must not. So scoring adds each field's
//! whole product in the order of the fields, which has the same bits either way.

use std::ops::Range;

use ndarray::{ArrayView2, s};
use rayon::prelude::*;
use rowferry_kernels::gather;
use rowferry_kernels::matmul::{Mode, multiply, multiply_sparse};
use rowferry_kernels::nn::{self, Batch, FmBackward};

use super::dense::{self, GradientSum};
use super::groups::{Grouper, Groups};
use super::matrix::{self, Matrix, TILE};

/// A field is grouped if its rows occur at least this often on average. With fewer repeats, the
/// products fall out of the cache and fetching them costs more than computing them.
const MIN_REPEATS: usize = 4;
const MIN_REPEATS_TO_SCORE: usize = 2;

#[derive(Default)]
pub struct FirstLayer {
    grouper: Grouper,
    /// Grouped or not, so that each keeps buffers of its own size.
    single_fields: Vec<GroupedField>,
    /// The fields that are grouped in this batch.
    grouped: Vec<usize>,
    direct: DirectFields,
}

#[derive(Default)]
struct GroupedField {
    is_grouped: bool,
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
    /// The fields' weights without gaps.
    weights: Matrix,
    transposed_weights: Matrix,
}

impl FirstLayer {
    /// Fills `outputs`, which already has its shape.
    pub fn forward(
        &mut self,
        batch: &Batch<'_>,
        variable: &[f32],
        has_relu: bool,
        outputs: &mut Matrix,
    ) {
        let width = outputs.view().ncols();
        let (weights, bias) = dense::split(variable, width);
        self.multiply_groups(batch, weights, batch.examples / MIN_REPEATS);
        self.direct.gather_weights(weights, batch.dim);
        let mut scratch = std::mem::take(&mut self.direct.vectors);
        let outputs = outputs.values_mut().chunks_mut(chunk_size() * width);
        for (examples, outputs) in matrix::ranges(batch.examples, chunk_size()).zip(outputs) {
            // A layer with no direct field still needs a slice for each tile.
            let inputs = self.direct.fields.len() * batch.dim;
            scratch.reshape(examples.len(), inputs.max(1));
            let tiles = outputs.par_chunks_mut(TILE * width).zip(scratch.par_tiles_mut());
            tiles.for_each(|(tile, (rows, vectors))| {
                let examples = examples.start + rows.start..examples.start + rows.end;
                let vectors = &mut vectors[..rows.len() * inputs];
                self.sum_groups(examples.clone(), bias, tile);
                batch.gather(examples, &self.direct.fields, vectors);
                let vectors = matrix::view(vectors, rows.len(), inputs);
                let target = matrix::view_mut(tile, rows.len(), width);
                multiply(vectors, self.direct.weights.view(), target, Mode::Add);
                if has_relu {
                    nn::relu(tile);
                }
            });
        }
        self.direct.vectors = scratch;
    }

    /// Like `forward`, but an example's outputs do not depend on the others, and no `backward` follows.
    pub fn score(
        &mut self,
        batch: &Batch<'_>,
        variable: &[f32],
        has_relu: bool,
        outputs: &mut Matrix,
    ) {
        let width = outputs.view().ncols();
        let (weights, bias) = dense::split(variable, width);
        let may_group = batch.dim <= Mode::WHOLE_DEPTH;
        self.multiply_groups(
            batch,
            weights,
            if may_group { batch.examples / MIN_REPEATS_TO_SCORE } else { 0 },
        );
        outputs.par_tiles_mut().for_each(|(examples, tile)| {
            nn::fill_rows(bias, tile);
            let mut vectors = vec![0.0; examples.len() * batch.dim];
            let mut waiting = Vec::new();
            for number in 0..batch.fields {
                if let Some(field) = self.single_fields.get(number).filter(|field| field.is_grouped)
                {
                    waiting
                        .push((&field.groups.of_example[examples.clone()], field.outputs.values()));
                    continue;
                }
                nn::add_groups(&waiting, width, tile);
                waiting.clear();
                batch.gather(examples.clone(), &[number], &mut vectors);
                let vectors = matrix::view(&vectors, examples.len(), batch.dim);
                let target = matrix::view_mut(tile, examples.len(), width);
                multiply(
                    vectors,
                    field_weights(weights, number, batch.dim),
                    target,
                    Mode::AddWhole,
                );
            }
            nn::add_groups(&waiting, width, tile);
            if has_relu {
                nn::relu(tile);
            }
        });
    }

    /// Overwrites the gradient of the layer's variable, and hands those of the vectors to `fm`,
    /// which adds them to those of their rows.
    pub fn backward(
        &mut self,
        deltas: ArrayView2<'_, f32>,
        variable: &[f32],
        gradient: &mut [f32],
        sum: &mut GradientSum,
        fm: &mut FmBackward<'_>,
    ) {
        let FirstLayer { single_fields, grouped, direct, .. } = self;
        let batch = fm.batch;
        let width = deltas.ncols();
        let (weights, _) = dense::split(variable, width);
        let (weight_gradients, bias_gradient) = gradient.split_at_mut(weights.len());
        let DirectFields { fields, vectors, vector_gradients, transposed_weights, .. } = direct;
        transposed_weights.transpose_from(direct.weights.view());

        // The two take about equally long and write nothing in common, which suits two cores better
        // than sharing each tile does.
        rayon::join(
            || sum_over_examples(batch, deltas, fields, vectors, sum, single_fields),
            || propagate(deltas, transposed_weights, fields, vector_gradients, fm),
        );

        bias_gradient.copy_from_slice(sum.bias());
        let size = batch.dim * width;
        for (place, field) in fields.iter().enumerate() {
            let inputs = place * batch.dim..(place + 1) * batch.dim;
            sum.write_weights(inputs, &mut weight_gradients[field * size..][..size]);
        }
        let fields = single_fields.par_iter_mut().zip(weight_gradients.par_chunks_mut(size));
        fields.enumerate().filter(|(_, (field, _))| field.is_grouped).for_each(
            |(number, (field, gradient))| {
                field.backward(field_weights(weights, number, batch.dim), gradient)
            },
        );
        for &number in &*grouped {
            let GroupedField { groups, vectors, .. } = &mut single_fields[number];
            fm.by_group(&groups.rows, &groups.of_example, vectors.values_mut());
        }
    }

    /// Groups the fields that have up to `limit` distinct rows in this batch, and multiplies those.
    fn multiply_groups(&mut self, batch: &Batch<'_>, weights: ArrayView2<'_, f32>, limit: usize) {
        self.single_fields.resize_with(batch.single_fields, GroupedField::default);
        self.grouped.clear();
        self.direct.fields.clear();
        for (number, field) in self.single_fields.iter_mut().enumerate() {
            field.is_grouped = self.grouper.group(batch, number, limit, &mut field.groups);
            if field.is_grouped {
                self.grouped.push(number);
            } else {
                self.direct.fields.push(number);
            }
        }
        self.direct.fields.extend(batch.single_fields..batch.fields);
        let fields = self.single_fields.par_iter_mut().enumerate();
        fields.filter(|(_, field)| field.is_grouped).for_each(|(number, field)| {
            field.multiply(batch, field_weights(weights, number, batch.dim))
        });
    }

    /// Sets each example's output to the bias plus the products of its groups.
    fn sum_groups(&self, examples: Range<usize>, bias: &[f32], outputs: &mut [f32]) {
        let mut fields = Vec::with_capacity(self.grouped.len());
        for &number in &self.grouped {
            let field = &self.single_fields[number];
            fields.push((&field.groups.of_example[examples.clone()], field.outputs.values()));
        }
        nn::sum_groups(bias, &fields, outputs);
    }
}

impl GroupedField {
    fn multiply(&mut self, batch: &Batch<'_>, weights: ArrayView2<'_, f32>) {
        self.vectors.reshape(self.groups.rows.len(), batch.dim);
        self.outputs.reshape(self.groups.rows.len(), weights.ncols());
        // Past the first row's linear term, which an empty batch lacks.
        let source = batch.rows.get(1..).unwrap_or_default();
        gather(source, batch.dim + 1, batch.dim, &self.groups.rows, self.vectors.values_mut());
        multiply(self.vectors.view(), weights, self.outputs.view_mut(), Mode::Overwrite);
    }

    /// Overwrites the gradient of the field's weights, and replaces the vectors with theirs.
    fn backward(&mut self, weights: ArrayView2<'_, f32>, gradient: &mut [f32]) {
        let deltas = self.outputs.view();
        let target = matrix::view_mut(gradient, weights.nrows(), weights.ncols());
        multiply(self.vectors.view().t(), deltas, target, Mode::Overwrite);
        self.transposed_weights.transpose_from(weights);
        multiply(deltas, self.transposed_weights.view(), self.vectors.view_mut(), Mode::Overwrite);
    }

    /// Adds a tile's deltas to the sums of their groups, which the first tile starts from zero.
    fn add_deltas(&mut self, examples: Range<usize>, deltas: ArrayView2<'_, f32>) {
        if examples.start == 0 {
            self.outputs.values_mut().fill(0.0);
        }
        let groups = &self.groups.of_example[examples];
        let sums = self.outputs.values_mut();
        nn::add_to_groups(matrix::values(deltas), deltas.ncols(), groups, sums);
    }
}

impl DirectFields {
    /// Copies the fields' weights side by side.
    fn gather_weights(&mut self, weights: ArrayView2<'_, f32>, dim: usize) {
        self.weights.reshape(self.fields.len() * dim, weights.ncols());
        let targets = self.weights.values_mut().chunks_exact_mut(dim * weights.ncols());
        for (&field, target) in self.fields.iter().zip(targets) {
            target.copy_from_slice(matrix::values(field_weights(weights, field, dim)));
        }
    }
}

/// Sums the gradient of the direct `fields`' weights, and the deltas of each group.
fn sum_over_examples(
    batch: &Batch<'_>,
    deltas: ArrayView2<'_, f32>,
    fields: &[usize],
    vectors: &mut Matrix,
    sum: &mut GradientSum,
    single_fields: &mut [GroupedField],
) {
    let inputs = fields.len() * batch.dim;
    sum.reset(inputs, deltas.ncols());
    for examples in matrix::ranges(deltas.nrows(), TILE) {
        let deltas = deltas.slice(s![examples.clone(), ..]);
        rayon::join(
            || {
                vectors.reshape(examples.len(), inputs);
                batch.gather(examples.clone(), fields, vectors.values_mut());
                sum.add(vectors.view(), deltas);
            },
            || {
                let grouped = single_fields.par_iter_mut().filter(|field| field.is_grouped);
                grouped.for_each(|field| field.add_deltas(examples.clone(), deltas));
            },
        );
    }
}

/// Takes the deltas back to the vectors of the direct `fields`, and hands the result to `fm`.
fn propagate(
    deltas: ArrayView2<'_, f32>,
    transposed_weights: &Matrix,
    fields: &[usize],
    gradients: &mut Matrix,
    fm: &mut FmBackward<'_>,
) {
    let weights = transposed_weights.view();
    for examples in matrix::ranges(deltas.nrows(), chunk_size()) {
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
fn chunk_size() -> usize {
    TILE * rayon::current_num_threads()
}

/// The rows of the layer's weights that one field's vector meets.
fn field_weights(weights: ArrayView2<'_, f32>, field: usize, dim: usize) -> ArrayView2<'_, f32> {
    weights.slice_move(s![field * dim..(field + 1) * dim, ..])
}
