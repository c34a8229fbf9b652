//! The constants come from Python's `xxhash` and `math`, following `docs/data.md`.

use super::*;
use crate::columns::DecimalMark::Point;

/// The rows of `text`, in file order.
fn in_order(text: &str, flags: impl FnOnce(Log) -> Log) -> Batch {
    let log = flags(Log::new(text).tested_on(text));
    log.open().test_batches(Worker::ALONE, 100).next().unwrap().unwrap()
}

#[test]
fn an_id_is_the_documented_hash_of_name_and_text() {
    let users = in_order("click,User\n1,42\n0,\n1,007\n0,68fd1e64\n", |log| log);
    let expected = [0x4c68729337b3a5cd, 0x79f88c3f9352a113, 0xf58638da01199ec6, 0x5291b1b3eb9393ac];
    assert_eq!(users.ids, expected);
    let long =
        in_order("click,GRÖßE\n1,\"a much longer value, of more than 16 bytes\"", |log| log);
    assert_eq!(long.ids, [0x0403803fce4db10a]);
}

#[test]
fn single_ids_come_before_bags_whatever_the_order_of_the_columns() {
    const A: u64 = 0xa6610ae8ad2bd936;
    const B: u64 = 0x3c3e352aff6d0efc;
    const NO_TAG: u64 = 0x7c64a5178424e50b;
    let text = "tags,price,click,note,user\na|b,100,1,x,42\n,,0,y,007\n";
    let batch = in_order(text, |log| {
        log.flag("--multi", "tags").flag("--numeric", "PRICE").flag("--drop", "note")
    });
    let singles = [0x8aba9a3f44c013ac, 0x4c68729337b3a5cd, 0xe22192cb6c353db8, 0xf58638da01199ec6];
    let ids = [&singles[..], &[A, B, NO_TAG]].concat();
    assert_eq!(
        batch,
        Batch { ids, bag_offsets: vec![0, 2, 3], labels: vec![1.0, 0.0], weights: vec![1.0; 2] }
    );
}

#[test]
fn numbers_fall_into_logarithmic_buckets() {
    let field = Field::new("x", FieldKind::Numeric);
    for (text, bucket) in [
        ("0", 0),
        ("0.5", 0),
        ("-1", 0),
        ("3", 1),
        ("-2", -1),
        ("100", 21),
        ("+1e2", 21),
        ("9999", 84),
        ("-1000000", -190),
        ("1e300", 477170),
        ("inf", i64::MAX),
        ("-inf", i64::MIN),
    ] {
        assert_eq!(
            field.numeric_id(text.as_bytes(), Point),
            Some(field.id(&bucket.to_le_bytes())),
            "{text}"
        );
    }
    for missing in ["", "NaN", "n/a", "NULL", "?"] {
        assert_eq!(field.numeric_id(missing.as_bytes(), Point), Some(field.id(b"")), "{missing}");
    }
    for bad in ["x", "1:", "/1", "1x1", "1,5", "-"] {
        assert_eq!(field.numeric_id(bad.as_bytes(), Point), None, "{bad}");
    }
}

#[test]
fn the_shortcut_for_small_counts_agrees_with_the_float_parser() {
    let field = Field::new("x", FieldKind::Numeric);
    for count in 0..1100 {
        let expected = field.numeric_id(format!("{count}.000").as_bytes(), Point);
        assert_eq!(field.numeric_id(format!("{count}").as_bytes(), Point), expected, "{count}");
        assert_eq!(
            field.numeric_id(format!("{count:03}").as_bytes(), Point),
            expected,
            "{count:03}"
        );
    }
}

#[test]
fn labels_are_read_in_their_common_spellings() {
    for (yes, no) in [("1", "0"), ("+1", "-1"), ("1.0", "0.0"), ("Yes", "no"), ("TRUE", "False")] {
        let batch = in_order(&format!("click,a\n{yes},x\n{no},x\n"), |log| log);
        assert_eq!(batch.labels, [1.0, 0.0], "{yes}/{no}");
    }
}

#[test]
fn with_positive_every_other_label_is_negative() {
    let text = "click,a\n>50K,x\n>50k.,x\n<=50K,x\n5.0,x\n1,x\n,x\n";
    let batch = in_order(text, |log| log.flag("--positive", ">50K,>50K.,5"));
    assert_eq!(batch.labels, [1.0, 1.0, 0.0, 1.0, 0.0, 0.0]);
}
