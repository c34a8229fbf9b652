//! What the constructors accept and refuse, and what rows add up to.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rowferry_tensor::*;

fn column<T: Element>(values: &[T]) -> Tensor {
    Tensor::from_vec(&[values.len(), 1], values.to_vec()).unwrap()
}

fn merged<T: Element>(values: &[T]) -> T {
    let rows = SelectedRows::new(vec![9; values.len()], column(values), None).unwrap();
    rows.merged().values().as_slice::<T>().unwrap()[0]
}

#[test]
fn types_know_their_names_and_sizes() {
    fn describe<T: Element>() -> (String, bool) {
        assert_eq!(T::DTYPE.size(), size_of::<T>());
        assert_eq!(column(&[T::default()]).dtype(), T::DTYPE);
        (T::DTYPE.to_string(), T::DTYPE.is_float())
    }
    assert_eq!(describe::<f32>(), ("f32".into(), true));
    assert_eq!(describe::<f64>(), ("f64".into(), true));
    assert_eq!(describe::<f16>(), ("f16".into(), true));
    assert_eq!(describe::<bf16>(), ("bf16".into(), true));
    assert_eq!(describe::<i32>(), ("i32".into(), false));
    assert_eq!(describe::<i64>(), ("i64".into(), false));
    assert_eq!(describe::<bool>(), ("bool".into(), false));
    let ops: Vec<_> = ReduceOp::ALL.iter().map(ReduceOp::to_string).collect();
    assert_eq!(ops, ["sum", "mean", "min", "max", "product"]);
}

#[test]
fn values_go_in_and_out_without_a_copy() {
    let values = vec![1i32, 2, 3, 4, 5, 258];
    let address = values.as_ptr();
    let tensor = Tensor::from_vec(&[3, 2], values).unwrap();
    assert_eq!(tensor.view::<i32>().unwrap()[[1, 1]], 4);
    assert_eq!(tensor.as_bytes()[20..], [2, 1, 0, 0]);
    let values = tensor.into_vec::<i32>().unwrap();
    assert_eq!(values.as_ptr(), address);
}

#[test]
fn the_wrong_type_or_count_is_named() {
    let tensor = column(&[1.0f32]);
    let wrong_type = TensorError::WrongType { expected: DType::I32, found: DType::F32 };
    assert_eq!(tensor.as_slice::<i32>().unwrap_err(), wrong_type);
    assert_eq!(tensor.into_vec::<i32>().unwrap_err(), wrong_type);
    let error = Tensor::from_vec(&[2, 3], vec![0i64; 5]).unwrap_err();
    assert_eq!(error.to_string(), "shape [2, 3] needs 6 values, but 5 were given");
}

#[test]
fn scalars_and_empty_tensors_are_valid() {
    assert_eq!(Tensor::from_vec(&[], vec![true]).unwrap().view::<bool>().unwrap().ndim(), 0);
    let empty = Tensor::from_vec::<f64>(&[0, 4], vec![]).unwrap();
    assert_eq!(empty.view::<f64>().unwrap().shape(), [0, 4]);
}

#[test]
fn a_shape_overflows_even_if_it_wraps_to_zero_or_holds_one() {
    for shape in [&[1 << 32, 1 << 32][..], &[1 << 61], &[0, 1 << 40, 1 << 40]] {
        let error = Tensor::from_vec::<f32>(shape, vec![]).unwrap_err();
        assert!(matches!(error, TensorError::ShapeOverflow { .. }), "{shape:?}: {error}");
    }
}

#[test]
fn offsets_must_cover_what_is_beneath_them() {
    let check = |lod: &[&[usize]]| {
        LoDTensor::new(column(&[0i64; 5]), lod.iter().map(|level| level.to_vec()).collect()).err()
    };
    assert_eq!(check(&[&[0, 2, 3], &[0, 1, 3, 5]]), None);
    assert_eq!(check(&[&[0, 0, 5, 5]]), None);
    assert_eq!(check(&[]), Some(TensorError::LodEmpty));
    assert_eq!(check(&[&[]]), Some(TensorError::LodStart { level: 0, found: None }));
    assert_eq!(check(&[&[1, 5]]), Some(TensorError::LodStart { level: 0, found: Some(1) }));
    assert_eq!(
        check(&[&[0, 6, 5]]),
        Some(TensorError::LodOrder { level: 0, previous: 6, found: 5 })
    );
    assert_eq!(
        check(&[&[0, 1], &[0, 4]]),
        Some(TensorError::LodEnd { level: 1, expected: 5, found: 4 })
    );
    assert_eq!(
        check(&[&[0, 5], &[0, 2, 5]]),
        Some(TensorError::LodEnd { level: 0, expected: 2, found: 5 })
    );
}

#[test]
fn rows_need_one_id_each_inside_the_table() {
    let check =
        |ids: &[u64], height| SelectedRows::new(ids.to_vec(), column(&[1, 2]), height).err();
    assert_eq!(check(&[u64::MAX, 0], None), None);
    assert_eq!(check(&[3, 0], Some(4)), None);
    assert_eq!(check(&[0], None), Some(TensorError::IdCount { ids: 1, rows: 2 }));
    assert_eq!(check(&[0, 4], Some(4)), Some(TensorError::IdOutOfRange { id: 4, height: 4 }));
    assert_eq!(check(&[0, 1], Some(0)), Some(TensorError::Height { height: 0 }));
    assert_eq!(check(&[0, 1], Some(1 << 63)), Some(TensorError::Height { height: 1 << 63 }));
    let scalar = Tensor::from_vec(&[], vec![1]).unwrap();
    assert_eq!(SelectedRows::new(vec![0], scalar, None), Err(TensorError::Scalar));
}

#[test]
fn each_type_merges_by_its_own_rule() {
    assert_eq!(merged(&[i32::MAX, 1]), i32::MIN);
    assert!(merged(&[false, true, false]));
    // Added in their own precision, each 1 would be rounded away.
    assert_eq!(merged(&[2048.0, 1.0, 1.0].map(f16::from_f32)).to_f32(), 2050.0);
    assert_eq!(merged(&[256.0, 1.0, 1.0].map(bf16::from_f32)).to_f32(), 258.0);
}

#[test]
fn an_absurd_dense_form_is_an_error() {
    let dense = |height| SelectedRows::new(vec![0], column(&[1.0f32]), height).unwrap().to_dense();
    assert_eq!(dense(None), Err(TensorError::Unbounded));
    assert!(matches!(dense(Some(1 << 62)), Err(TensorError::ShapeOverflow { .. })));
    assert!(matches!(dense(Some(1 << 60)), Err(TensorError::OutOfMemory { .. })));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn merged_and_dense_rows_hold_the_sum_for_each_id(
        rows in prop::collection::vec((0..6u64, prop::array::uniform3(-99..99i64)), 0..20),
        width in 0..=3usize,
    ) {
        let ids: Vec<u64> = rows.iter().map(|row| row.0).collect();
        let values = rows.iter().flat_map(|row| &row.1[..width]).copied().collect();
        let values = Tensor::from_vec(&[ids.len(), width], values).unwrap();
        let selected = SelectedRows::new(ids.clone(), values, Some(6)).unwrap();

        let sum = |id| {
            let own: Vec<_> = rows.iter().filter(|row| row.0 == id).collect();
            (0..width).map(move |column| own.iter().map(|row| row.1[column]).sum::<i64>())
        };
        let first_seen: BTreeMap<_, _> =
            ids.iter().map(|id| (ids.iter().position(|other| other == id), *id)).collect();
        let distinct: Vec<u64> = first_seen.into_values().collect();

        let (merged_ids, merged_values, _) = selected.merged().into_parts();
        prop_assert_eq!(&merged_ids, &distinct);
        let expected: Vec<_> = distinct.into_iter().flat_map(sum).collect();
        prop_assert_eq!(merged_values, Tensor::from_vec(&[merged_ids.len(), width], expected).unwrap());
        let expected = Tensor::from_vec(&[6, width], (0..6).flat_map(sum).collect()).unwrap();
        prop_assert_eq!(selected.to_dense().unwrap(), expected);
    }
}
