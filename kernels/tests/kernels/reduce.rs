use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::{bf16, f16};
use rowferry_kernels::{Part, Reduction, reduce};
use rowferry_tensor::{DType, Number, ReduceOp};

use crate::inputs::{Inputs, at_each_level};

/// Reduces one value from each input.
fn reduced<T: Number>(reduction: Reduction<'_>, values: &[T]) -> T {
    let mut out = [values[0]];
    let mut parts: Vec<_> = values.chunks(1).map(|value| Part::Read(cast_slice(value))).collect();
    parts.push(Part::Write(cast_slice_mut(&mut out)));
    reduce(T::DTYPE, reduction, &mut parts);
    out[0]
}

/// Reduces `count` inputs, in a random mix of roles among some pure outputs. Every output must match
/// `twin` applied to each column of inputs.
fn check<T: Pod>(
    inputs: &mut Inputs,
    (dtype, reduction, count): (DType, Reduction<'_>, usize),
    draw: impl Fn(&mut Inputs) -> T,
    twin: impl Fn(Vec<T>) -> T,
    compare: impl Fn(&Inputs, &[T], &[T]),
) {
    #[derive(Clone, Copy, PartialEq)]
    enum Role {
        Read,
        Update,
        Write,
    }

    let len = [inputs.below(600), 256 * inputs.below(2)][inputs.below(8) / 7];
    let mut roles: Vec<_> = (0..count).map(|_| inputs.pick(&[Role::Read, Role::Update])).collect();
    for _ in 0..1 + inputs.below(2) {
        roles.insert(inputs.below(count + 1), Role::Write);
    }
    let mut buffers: Vec<_> =
        roles.iter().map(|&role| (role, inputs.unaligned(len, &draw))).collect();
    let column = |at| {
        buffers
            .iter()
            .filter(|(role, _)| *role != Role::Write)
            .map(|(_, values)| values[at])
            .collect()
    };
    let expected: Vec<T> = (0..len).map(|at: usize| twin(column(at))).collect();

    let mut parts: Vec<_> = buffers
        .iter_mut()
        .map(|(role, values)| match role {
            Role::Read => Part::Read(cast_slice(values)),
            Role::Update => Part::Update(cast_slice_mut(values)),
            Role::Write => Part::Write(cast_slice_mut(values)),
        })
        .collect();
    reduce(dtype, reduction, &mut parts);
    for (_, values) in buffers.iter().filter(|(role, _)| *role != Role::Read) {
        compare(inputs, values, &expected);
    }
}

macro_rules! float_twins {
    ($($name:ident: $stored:ty as $wide:ty, $round:expr;)*) => {$(
        #[test]
        fn $name() {
            let draw = |inputs: &mut Inputs| $round(<$wide>::from(inputs.float()) / 3.0);
            at_each_level(40, |inputs| {
                let count = 1 + inputs.below(5);
                for &op in ReduceOp::ALL {
                    let twin = |column: Vec<$stored>| {
                        let folded = column.into_iter().map(<$wide>::from).reduce(|a, b| match op {
                            ReduceOp::Sum | ReduceOp::Mean => a + b,
                            ReduceOp::Product => a * b,
                            _ if a.is_nan() || b.is_nan() => <$wide>::NAN,
                            ReduceOp::Min if b < a => b,
                            ReduceOp::Max if b > a => b,
                            _ => a,
                        });
                        let divisor = if op == ReduceOp::Mean { count } else { 1 };
                        $round(folded.unwrap() / divisor as $wide)
                    };
                    let call = (<$stored as rowferry_tensor::Element>::DTYPE, Reduction::Plain(op), count);
                    check(inputs, call, draw, twin, Inputs::assert_same);
                }

                let coefficients: Vec<_> =
                    (0..count).map(|_| inputs.ordinary() * inputs.pick(&[0.0, 1.0, 1.0])).collect();
                let twin = |column: Vec<$stored>| {
                    let counted = coefficients.iter().zip(column).filter(|(c, _)| **c != 0.0);
                    let terms = counted.map(|(&c, x)| <$wide>::from(c) * <$wide>::from(x));
                    $round(terms.reduce(|a, b| a + b).unwrap_or(0.0))
                };
                let call = (<$stored as rowferry_tensor::Element>::DTYPE, Reduction::Weighted(&coefficients), count);
                check(inputs, call, draw, twin, Inputs::assert_same);
            });
        }
    )*};
}

float_twins! {
    f32_matches_its_twin: f32 as f32, f32::from;
    f64_matches_its_twin: f64 as f64, f64::from;
    f16_matches_its_twin: f16 as f32, f16::from_f32_const;
    bf16_matches_its_twin: bf16 as f32, bf16::from_f32;
}

macro_rules! integer_twins {
    ($($name:ident: $integer:ty, $dtype:expr;)*) => {$(
        #[test]
        fn $name() {
            let draw = |inputs: &mut Inputs| inputs.bits() as $integer >> inputs.pick(&[0, 28]);
            at_each_level(40, |inputs| {
                let count = 1 + inputs.below(5);
                for &op in ReduceOp::ALL {
                    let twin = |column: Vec<$integer>| {
                        let folded = column.into_iter().reduce(match op {
                            ReduceOp::Min => <$integer>::min,
                            ReduceOp::Max => <$integer>::max,
                            ReduceOp::Product => <$integer>::wrapping_mul,
                            _ => <$integer>::wrapping_add,
                        });
                        folded.unwrap() / if op == ReduceOp::Mean { count as $integer } else { 1 }
                    };
                    let call = ($dtype, Reduction::Plain(op), count);
                    check(inputs, call, draw, twin, |_, found, expected| assert_eq!(found, expected));
                }
            });
        }
    )*};
}

integer_twins! {
    i32_matches_its_twin: i32, DType::I32;
    i64_matches_its_twin: i64, DType::I64;
}

#[test]
fn bools_reduce_to_any_or_all() {
    at_each_level(40, |inputs| {
        let count = 1 + inputs.below(4);
        for &op in ReduceOp::ALL {
            let twin = |column: Vec<u8>| match op {
                ReduceOp::Sum | ReduceOp::Max => u8::from(column.iter().any(|&byte| byte != 0)),
                _ => u8::from(!column.contains(&0)),
            };
            let draw = |inputs: &mut Inputs| inputs.pick(&[0, 0, 1, 2]);
            let call = (DType::Bool, Reduction::Plain(op), count);
            check(inputs, call, draw, twin, |_, found, expected| assert_eq!(found, expected));
        }
    });
}

#[test]
fn a_half_precision_mean_neither_overflows_nor_underflows() {
    for value in [30000.0, 2f32.powi(-24)] {
        let mean = reduced(Reduction::Plain(ReduceOp::Mean), &[f16::from_f32(value); 4]);
        assert_eq!(mean.to_f32(), value);
    }
}

#[test]
fn inputs_are_added_in_the_order_given() {
    let sum = Reduction::Plain(ReduceOp::Sum);
    assert_eq!(reduced(sum, &[1e8f32, 1.0, -1e8]), 0.0);
    assert_eq!(reduced(sum, &[1e8f32, -1e8, 1.0]), 1.0);
}

#[test]
fn an_input_without_weight_is_not_multiplied() {
    assert_eq!(reduced(Reduction::Weighted(&[0.0, 0.5]), &[f32::NAN, 3.0]), 1.5);
    assert_eq!(reduced(Reduction::Weighted(&[0.0]), &[f32::NAN]).to_bits(), 0);
}

#[test]
fn copy_matches_its_twin() {
    at_each_level(100, |inputs| {
        let start = inputs.below(64);
        let len = inputs.below(3000);
        let source: Vec<u8> = (0..start + len).map(|at| (at % 251) as u8).collect();
        let mut target = vec![255; len + 2];
        rowferry_kernels::copy(&source[start..], &mut target[1..=len]);
        assert_eq!(target, [&[255], &source[start..], &[255]].concat());
    });
}
