//! The constants come from Python's `xxhash` and `math`, following `docs/columns.md`.

use super::*;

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
        log.of_version_1().flag("--multi", "tags").flag("--numeric", "PRICE").flag("--drop", "note")
    });
    let singles = [0x8aba9a3f44c013ac, 0x4c68729337b3a5cd, 0xe22192cb6c353db8, 0xf58638da01199ec6];
    let ids = [&singles[..], &[A, B, NO_TAG]].concat();
    assert_eq!(
        batch,
        Batch {
            ids,
            bag_offsets: vec![0, 2, 3],
            labels: vec![1.0, 0.0],
            weights: vec![1.0; 2],
            first_place: 0
        }
    );
}

#[test]
fn typed_values_have_their_documented_tokens() {
    const MISSING: u64 = 0xdfdacc6e33583a53;
    for (cells, expected) in [
        (["7.0", "NA"], [0x92f3a4af8650e1b6, MISSING]),
        (["TRUE", ""], [0x3309207466d3f3d7, MISSING]),
        (["2024-03-01", "NaT"], [0x14f013509ae5ef3c, MISSING]),
        (["Ko\u{308}ln", ""], [0x8a995af102764f5a, MISSING]),
    ] {
        assert_eq!(in_order(&column(cells), |log| log).ids, expected, "{cells:?}");
    }
    assert_eq!(in_order(&column([0.5, 1.5]), |log| log).ids[0], 0xa3c70f68db7bb058);
}

#[test]
fn version_1_hashes_spellings_and_any_bytes() {
    let log = Log::new(b"click,x\n1,K\xf6ln\n").of_version_1();
    let tokens: [&[u8]; 4] = [b"K\xf6ln", b"7.0", b"NaN", "Ko\u{308}ln".as_bytes()];
    let text = [&b"x\n"[..], &tokens.join(&b'\n')].concat();
    assert_eq!(
        log.ids_of(text).unwrap(),
        tokens.map(|token| Field::new("x", FieldKind::Id).id(token))
    );
}

#[test]
fn in_version_1_numbers_fall_into_logarithmic_buckets() {
    let field = Field::new("x", FieldKind::Numeric);
    let log = Log::new(column([1])).flag("--numeric", "x").of_version_1();
    let id = |text: &str| log.ids_of(column([text])).ok().map(|ids| ids[0]);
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
        assert_eq!(id(text), Some(field.id(&bucket.to_le_bytes())), "{text}");
    }
    for missing in ["", "NaN", "n/a", "NULL", "?"] {
        assert_eq!(id(missing), Some(field.id(b"")), "{missing}");
    }
    for bad in ["x", "1:", "/1", "1x1", "1,5", "-"] {
        assert_eq!(id(bad), None, "{bad}");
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

/// The checksums are from checkpoints that the reader of release 0.1.0 has written.
#[test]
fn a_run_of_version_1_finds_the_checksum_of_its_data() {
    let libsvm = "# c\n+1 qid:4 7:0.25 3:1\n-1\n";
    for (mut log, skips, checksum) in [
        (Log::criteo(libsvm), false, "55196256c1f4c832"),
        (Log::criteo(format!("{libsvm}0 7:1.0 x\n")), true, "645b205cd7283fe8"),
        (Log::new("click,x\r\n1,\"a,b\"\r\n0, 7\r\nbad\r\n"), true, "074d0baec0441e79"),
    ] {
        log.columns.flags.skips_bad_rows = skips;
        let expected = (DATA_OF_VERSION_1, format!("2 training rows with checksum {checksum}"));
        let identity = log.of_version_1().open().identity();
        assert!(identity.contains(&expected), "{identity:?}");
    }
}
