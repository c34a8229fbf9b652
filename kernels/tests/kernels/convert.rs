use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use rowferry_kernels::{first_non_finite, narrow, scale, widen};
use rowferry_tensor::DType;

use crate::inputs::at_each_level;

#[test]
fn every_16_bit_value_widens_exactly() {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    at_each_level(1, |inputs| {
        let mut wide = vec![0.0; all.len()];
        widen(DType::F16, cast_slice(&all), &mut wide);
        let expected: Vec<_> =
            all.iter().map(|&bits| f16::from_bits(bits).to_f32_const()).collect();
        inputs.assert_same(&wide, &expected);
        widen(DType::BF16, cast_slice(&all), &mut wide);
        let expected: Vec<_> = all.iter().map(|&bits| bf16::from_bits(bits).to_f32()).collect();
        inputs.assert_same(&wide, &expected);
    });
}

#[test]
fn narrowing_rounds_as_the_half_crate_does() {
    at_each_level(300, |inputs| {
        let len = inputs.below(100);
        let values = inputs.unaligned(len, |inputs| {
            // The masks make exact ties for each type, and NaNs with only low bits set.
            let bits = inputs.bits() as u32 & inputs.pick(&[!0, !0xFFF, !0x7FFF]);
            let nan = bits & 0xFFF | 0x7F80_0000;
            let choices = [f32::from_bits(bits), f32::from_bits(nan), inputs.float()];
            inputs.pick(&choices)
        });
        let mut back = inputs.floats(len);

        let mut out = inputs.unaligned(len, |_| f16::ONE);
        narrow(DType::F16, &values, cast_slice_mut(&mut out));
        let expected: Vec<_> = values.iter().map(|&value| f16::from_f32_const(value)).collect();
        inputs.assert_same(&out, &expected);
        widen(DType::F16, cast_slice(&out), &mut back);
        inputs.assert_same(&back, &expected.into_iter().map(f16::to_f32_const).collect::<Vec<_>>());

        let mut out = inputs.unaligned(len, |_| bf16::ONE);
        narrow(DType::BF16, &values, cast_slice_mut(&mut out));
        let expected: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
        inputs.assert_same(&out, &expected);
    });
}

#[test]
fn empty_buffers_need_no_alignment() {
    narrow(DType::F16, &[], &mut Vec::new());
    widen(DType::BF16, &Vec::new(), &mut []);
}

#[test]
fn scale_matches_its_twin() {
    at_each_level(100, |inputs| {
        let len = inputs.below(200);
        let factor = inputs.float();
        let mut values = inputs.floats(len);
        let expected: Vec<_> = values.iter().map(|value| value * factor).collect();
        scale(&mut values, factor);
        inputs.assert_same(&values, &expected);
    });
}

#[test]
fn the_first_non_finite_value_is_found_anywhere() {
    at_each_level(300, |inputs| {
        let len = 1 + inputs.below(3000);
        let mut values = inputs.unaligned(len, |inputs| inputs.pick(&[f32::MAX, f32::MIN, -0.0]));
        for _ in 0..inputs.below(3) {
            values[inputs.below(len)] =
                inputs.pick(&[f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY]);
        }
        assert_eq!(first_non_finite(&values), values.iter().position(|value| !value.is_finite()));
    });
    assert_eq!(first_non_finite(&[]), None);
}
