use super::*;

fn test_rows(log: Log) -> Batch {
    log.open().test_batches(Worker::ALONE, 9).next().unwrap().unwrap()
}

fn ids<const N: usize>(tokens: [&str; N]) -> [u64; N] {
    tokens.map(|token| Field::new("feature", FieldKind::Text).id(token.as_bytes()))
}

#[test]
fn in_version_1_features_fill_slots_as_they_come_and_then_a_list() {
    let train = "# comment\n+1 qid:4 3:1 7:0.25 9:0 # more\r\n-1\n0\t7:1.0\n";
    let log = Log::criteo(train).tested_on(format!("{train}1 1:1 2:-3 3:1 0:4:1\n"));
    let batch = test_rows(log.of_version_1());
    assert_eq!(
        batch.ids,
        ids(["3", "7:+:-4", "", "", "7", "", "1", "2:-:3", "", "", "", "3", "0:4"])
    );
    assert_eq!((batch.labels, batch.bag_offsets), (vec![1.0, 0.0, 0.0, 1.0], vec![0, 1, 2, 3, 5]));
    let bad = Log::criteo(format!("{train}1 7\n")).read().unwrap_err();
    assert!(matches!((bad.problem(), bad.line()), (Problem::BadFeature { .. }, Some(5))), "{bad}");
}

#[test]
fn features_fill_slots_in_the_order_of_their_indices() {
    let log = Log::criteo("1 3:1\n").and("0 9:1 12:1\n").tested_on("1 100:1 12:1 9:1 7:0 3:1.0\n");
    assert_eq!(test_rows(log).ids, ids(["3", "9", "12", "100"]));
}

#[test]
fn each_index_has_quantiles_of_its_own() {
    let lines = (0..4000)
        .map(|row| format!("1 2:{} 3:{}\n", 1e6 + f64::from(row) / 1e3, -f64::from(row + 1) / 1e9));
    let log = Log::criteo(lines.collect::<String>());
    let found =
        log.ids_of("2:1000000.5 3:-5e-7\n2:1000000.501 3:-3e-6\n2:1000003 3:-3.001e-6\n").unwrap();
    assert!(found[0] == found[2] && found[2] != found[4], "{found:?}");
    assert!(found[1] != found[3] && found[3] == found[5], "{found:?}");
}

#[test]
fn a_label_may_have_a_weight() {
    for text in ["1:0.5 3:1\n0:2 4:1\n", "+1:0.5 3:1\n-1:2 4:1\n", "1:0.5 1:1\n0:2 4:1\n"] {
        let batch = test_rows(Log::criteo(text).tested_on(text));
        assert_eq!((batch.labels, batch.weights), (vec![1.0, 0.0], vec![0.5, 2.0]), "{text}");
    }
    let weighted = Log::criteo("1:0.5 3:1\n0 4:1\n");
    for text in ["3:1\n", "1:7 3:1\n", "0 3:1\n"] {
        assert_eq!(weighted.ids_of(text).unwrap(), ids(["3", ""]), "{text}");
    }
}

#[test]
fn a_line_without_its_label_is_read_as_such_or_refused() {
    let labelled = "1 1:0.5 2:1\n0 1:0.5 3:1\n";
    assert_fails(
        Log::criteo(format!("{labelled}2:1 3:1\n")),
        "part0.csv, line 3: the line starts with the feature",
    );
    assert_fails(
        Log::criteo(format!("{labelled}1:0.5 3:1\n")),
        "part0.csv, line 3: \"1:0.5\" may be a label",
    );
    assert_fails(
        Log::criteo("1:0.5 2:1\n1:0.25 3:1\n"),
        "part0.csv, line 1: \"1:0.5\" may be a label",
    );

    let log = Log::criteo(labelled);
    assert_eq!(log.ids_of("0 2:1 3:1\n2:1 3:1\n").unwrap(), ids(["2", "3", "2", "3", "", ""]));
    assert_eq!(log.ids_of("1:0.5 3:1\n").unwrap(), ids(["1", "3", ""]));
    assert!(log.ids_of("0 2:1\n1:0.5 3:1\n").unwrap_err().to_string().contains("--line-start"));

    let mut both = Log::criteo("1:2 1:1 2:1\n0:3 3:1\n");
    assert!(both.ids_of("1:2 3:1\n").unwrap_err().to_string().contains("--line-start"));
    both.columns.flags.line_start = Some(LineStart::LabelAndWeight);
    assert_eq!(both.ids_of("1:2 3:1\n").unwrap(), ids(["3", "", ""]));
}

#[test]
fn a_blank_line_among_lines_with_no_label_is_a_row_of_zeros() {
    let log = Log::criteo("1 3:1\n0 4:1\n");
    for text in ["3:1\n\n4:1\n\n", "3:1\r\n\r\n# note\r\n4:1\r\n\r\n"] {
        assert_eq!(log.ids_of(text).unwrap(), ids(["3", "", "4", "", "", "", "", ""]), "{text:?}");
    }
}

#[test]
fn dense_rows_get_a_slot_for_each_feature_and_a_rare_feature_no_cuts() {
    let line = |length: usize| {
        (2..2 + length).fold("1".to_owned(), |line, index| format!("{line} {index}:1")) + "\n"
    };
    let slots = |text: String| Log::criteo(text).open().columns().single_fields();
    assert_eq!((slots(line(150).repeat(50)), slots(line(3).repeat(50) + &line(150))), (150, 100));
    let words = Log::criteo(
        (0..3000).map(|row| format!("1 {}:0.{row}5\n", 2 + row % 10)).collect::<String>(),
    );
    assert_eq!(words.ids_of("2:0.1\n2:0.9\n").unwrap(), ids(["2", "2", "", ""]));
}
