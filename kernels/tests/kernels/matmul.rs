use ndarray::{Array2, ArrayView2, ArrayViewMut2, ShapeBuilder, s};
use rowferry_kernels::matmul::{Mode, multiply, multiply_sparse, transpose};
use rowferry_kernels::{Executor, simd_level};

use crate::inputs::{Inputs, Unaligned, at_each_level};

/// Around the edges of registers, panels and blocks.
const ROWS: &[usize] = &[0, 1, 2, 5, 6, 7, 15, 33, 101, 263];
const DEPTHS: &[usize] = &[0, 1, 9, 64, 65, 96, 97, 165, 199];
const COLUMNS: &[usize] = &[0, 1, 7, 8, 9, 16, 17, 32, 41, 48, 63, 64, 65, 150];
const SPARSE_COLUMNS: &[usize] = &[63, 64, 65, 80, 96, 97, 112, 113, 128, 143, 144, 145, 200];

struct Operand {
    values: Unaligned<f32>,
    shape: (usize, usize),
    is_column_major: bool,
}

impl Operand {
    /// `zeros` in ten values are 0. Few are special, since each spoils a whole row or column.
    fn draw(inputs: &mut Inputs, shape: (usize, usize), zeros: usize) -> Self {
        let len = shape.0 * shape.1;
        let mut values = inputs.unaligned(len, |inputs| {
            if inputs.below(10) < zeros {
                0.0
            } else if simd_level() == "baseline" {
                // ndarray sums in an order of its own, so here the sums must be exact.
                (inputs.ordinary() * 4.0).round()
            } else {
                inputs.ordinary()
            }
        });
        for special in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            if len > 0 && inputs.below(4) == 0 {
                values[inputs.below(len)] = special;
            }
        }
        Self { values, shape, is_column_major: false }
    }

    fn view(&self) -> ArrayView2<'_, f32> {
        ArrayView2::from_shape(self.shape.set_f(self.is_column_major), &self.values).unwrap()
    }

    fn view_mut(&mut self) -> ArrayViewMut2<'_, f32> {
        ArrayViewMut2::from_shape(self.shape, &mut self.values).unwrap()
    }
}

fn twin(
    left: ArrayView2<'_, f32>,
    right: ArrayView2<'_, f32>,
    mut target: ArrayViewMut2<'_, f32>,
    mode: Mode,
    skips_zeros: bool,
) {
    let right: Vec<Vec<f32>> = right.columns().into_iter().map(|column| column.to_vec()).collect();
    for (left, target) in left.rows().into_iter().zip(target.rows_mut()) {
        let left = left.to_vec();
        for (sum, right) in target.into_iter().zip(&right) {
            if mode == Mode::Overwrite {
                *sum = 0.0;
            }
            for (&left, &right) in left.iter().zip(right) {
                if left != 0.0 || !skips_zeros {
                    *sum = left.mul_add(right, *sum);
                }
            }
        }
    }
}

/// At the baseline, the sign of a zero is ndarray's to choose.
fn assert_same(inputs: &Inputs, found: ArrayView2<'_, f32>, expected: ArrayView2<'_, f32>) {
    let zero = if simd_level() == "baseline" { 0.0 } else { -0.0 };
    let values = |matrix: ArrayView2<'_, f32>| Vec::from_iter(matrix.iter().map(|x| x + zero));
    inputs.assert_same(&values(found), &values(expected));
}

/// On a thread of no pool, and then on three.
fn alone_and_shared(cases: u64, check: fn(&mut Inputs)) {
    at_each_level(cases, check);
    Executor::new(3).unwrap().install(|| at_each_level(cases, check));
}

#[test]
fn a_dense_product_matches_its_twin_and_leaves_the_border_of_its_target() {
    alone_and_shared(250, |inputs| {
        let rows = inputs.pick(ROWS);
        let depth = inputs.pick(DEPTHS);
        let columns = inputs.pick(COLUMNS);
        let mode = inputs.pick(&[Mode::Overwrite, Mode::Add]);
        let mut left = Operand::draw(inputs, (rows, depth), 0);
        left.is_column_major = inputs.pick(&[false, true]);
        let right = Operand::draw(inputs, (depth, columns + 3), 0);
        let right = right.view().slice_move(s![.., 3..]);
        let mut target = Operand::draw(inputs, (rows + 2, columns + 20), 0);
        let inside = s![1..rows + 1, 1..columns + 1];

        let mut expected = target.view().to_owned();
        twin(left.view(), right, expected.slice_mut(inside), mode, false);
        multiply(left.view(), right, target.view_mut().slice_move(inside), mode);
        assert_same(inputs, target.view(), expected.view());
    });
}

/// A zero times a NaN shows whether the zeros were skipped.
#[test]
fn a_sparse_product_matches_its_twin_and_skips_zeros_only_where_it_pays() {
    alone_and_shared(200, |inputs| {
        let rows = inputs.pick(ROWS);
        let depth = inputs.pick(DEPTHS);
        let columns = inputs.pick(SPARSE_COLUMNS);
        let mode = inputs.pick(&[Mode::Overwrite, Mode::Add]);
        let zeros = inputs.pick(&[1, 5, 7, 9, 10]);
        let mut left = Operand::draw(inputs, (rows, depth), zeros);
        left.is_column_major = inputs.pick(&[false, true]);
        let right = Operand::draw(inputs, (depth, columns), 0);
        let mut target = Operand::draw(inputs, (rows, columns), 0);

        let has_fma = simd_level() != "baseline" || cfg!(target_arch = "aarch64");
        let kept = left.values.iter().filter(|&&value| value != 0.0).count();
        let pays = columns >= 64 && kept as f32 <= 0.68 * (rows * depth) as f32;
        let mut expected = target.view().to_owned();
        twin(left.view(), right.view(), expected.view_mut(), mode, has_fma && pays);
        multiply_sparse(left.view(), right.view(), target.view_mut(), mode);
        assert_same(inputs, target.view(), expected.view());
    });
}

#[test]
fn a_column_major_right_operand_gives_the_same_product() {
    at_each_level(1, |_| {
        let left = Array2::from_shape_fn((5, 70), |(i, j)| ((i + j) % 3 / 2 * j) as f32);
        let right = Array2::from_shape_fn((70, 70).f(), |(i, j)| (3 * i + j) as f32);
        let mut expected = Array2::zeros((5, 70));
        twin(left.view(), right.view(), expected.view_mut(), Mode::Overwrite, false);
        for product in [multiply, multiply_sparse] {
            let mut found = Array2::from_elem((5, 70), f32::NAN);
            product(left.view(), right.view(), found.view_mut(), Mode::Overwrite);
            assert_eq!(found, expected);
        }
    });
}

#[test]
fn a_transpose_matches_its_twin() {
    at_each_level(200, |inputs| {
        let rows = inputs.width();
        let columns = inputs.width();
        let source = inputs.floats(rows * columns);
        let mut found = inputs.floats(rows * columns);
        transpose(ArrayView2::from_shape((rows, columns), &source).unwrap(), &mut found);
        let expected = (0..rows * columns).map(|at| source[at % rows * columns + at / rows]);
        inputs.assert_same(&found, &Vec::from_iter(expected));
    });
}
