use proptest::prelude::*;

use super::*;
use FieldKind::*;

fn kind(log: Log) -> FieldKind {
    log.open().fields()[0].kind()
}

#[test]
fn a_column_gets_the_type_of_its_values() {
    let cases: [(&[&str], FieldKind); 19] = [
        (&["True", "false", "NA"], Boolean),
        (&["7", "-8.0", "1e3", "\\N", "123456789012345678901234567890"], Whole),
        (&["true", "0"], Whole),
        (&["7", "0.5", "null"], Quantity),
        (&["1.5e30", "2e31"], Quantity),
        (&["2024-03-01", "2024-03-02 00:00:00", "NaT"], Date),
        (&["2024-03-01", "2024-03-01T10:00:00Z"], Timestamp),
        (&["a", "a|b"], List),
        (&["[]", "['a']"], List),
        (&["('a',)", "(1, 2)"], List),
        (&["(none)", "(not set)"], Text),
        (&["{0A-1B}", "{\"a\": 1, \"b\": 2}"], Text),
        (&["7", "007"], Text),
        (&["NA", "DE"], Text),
        (&["7", "seven"], Text),
        (&["4.1", "4.2", "4.2.1"], Text),
        (&["16 GB", "32 GB"], Text),
        (&["[0-10)", "[10-20)"], Text),
        (&["", "NA"], Text),
    ];
    for (cells, expected) in cases {
        assert_eq!(kind(Log::new(column(cells))), expected, "{cells:?}");
    }
    assert_eq!(kind(Log::new(column([1, 2])).flag("--numeric", "x")), Quantity);
    assert_eq!(kind(Log::new(column(["1.5", "a|b"])).flag("--ids", "x")), Text);
    assert_eq!(kind(Log::new(column(["1.0", "2"])).flag("--ids", "x")), Whole);
    let damaged = (0..100).map(f64::from).chain([12.5]);
    assert!(
        Log::new(column(damaged)).open().warnings()[0]
            .contains("only because of a few values like \"12.5\"")
    );
    let names = (0..100).map(|n| format!("user{n}")).chain(["[deleted]".to_owned()]);
    assert_eq!(kind(Log::new(column(names))), Text);
}

#[test]
fn the_last_rows_count_as_much_as_the_first() {
    let many = |spell: fn(u32) -> String| Vec::from_iter((0..9000).map(spell));
    let cases = [
        (many(|_| String::new()), many(|n| format!("{n}.0")), Whole),
        (many(|n| format!("{n}")), vec!["0.5".to_owned()], Quantity),
        (many(|n| format!("{n}.0")), vec!["007".to_owned()], Text),
        (many(|_| "unknown".to_owned()), many(|n| format!("{n}.5")), Quantity),
        (many(|n| format!("{}", f64::from(n) / 2.0)), many(|n| format!("V{n}")), Text),
        (many(|n| format!("t{n}")), many(|n| format!("t{n}|u")), List),
        (many(|_| "2024-03-01".to_owned()), vec!["2024-03-01 10:00".to_owned()], Timestamp),
    ];
    for (first, last, expected) in cases {
        let text = column([first, last].concat());
        let log = Log::new(&text).tested_on(&text);
        let data = log.open();
        assert_eq!((data.fields()[0].kind(), data.train_rows()), (expected, data.test_rows()));
        let sorted = |batches: Batches| {
            let mut ids: Vec<u64> = batches.flat_map(|batch| batch.unwrap().ids).collect();
            ids.sort_unstable();
            ids
        };
        let trained = sorted(data.train_batches(Worker::ALONE, 999, Order::File, 0, 0));
        assert!(trained == sorted(data.test_batches(Worker::ALONE, 999)), "{expected:?}");
    }
}

#[test]
fn spellings_of_one_value_get_one_id_and_other_values_another() {
    let columns: [&[&[&str]]; 7] = [
        &[
            &["True", "true", "TRUE", "1", "t", "yes"],
            &["False", "0", "0.0"],
            &["", "NULL", "<NA>"],
        ],
        &[
            &["700", "700.0", "700.000", "7e2", "+700", "0.7E+3", "70000e-2"],
            &["-7", "-7.0"],
            &["0", "-0.0", "0e9"],
            &["9007199254740993", "9007199254740993.0"],
            &["9007199254740992"],
            &["", "NaN", "\\N", "N/A", "None"],
        ],
        &[
            &[
                "2024-03-25",
                "2024-03-25 00:00:00",
                "2024-03-25T00:00:00.000Z",
                "2024/3/25",
                "25.03.2024",
                "3/25/2024",
                "3/25/24",
                "25 Mar 2024",
                "25-Mar-24",
                "March 25, 2024",
                "2024-03-25T00:00+01:00",
            ],
            &["9999-12-31"],
            &["2024-04-04", "4/4/2024"],
        ],
        &[
            &[
                "2024-03-25 13:05:00",
                "2024-03-25T13:05",
                "2024-03-25T13:05:00.000000",
                "2024-03-25 13:05:00+00",
                "2024-03-25T18:35:00+05:30",
                "2024-03-25T08:05:00-0500",
                "2024-03-25 13:05:00 UTC",
                "3/25/2024 1:05 PM",
            ],
            &["2024-03-25 13:05:00.5", "2024-03-25 13:05:00.500"],
            &["2024-03-25", "3/25/2024 12:00:00 AM"],
        ],
        &[
            &["Köln", "Ko\u{308}ln"],
            &["köln"],
            &["NA"],
            &[""],
            &["7"],
            &["007"],
            &["7.0"],
            &["True"],
            &["true"],
        ],
        &[
            &[
                "a|New York",
                "a | New York",
                r#"["a","New York"]"#,
                "['a', 'New York']",
                "['a'\n 'New York']",
                "[a, New York]",
                "('a', 'New York')",
                "{'a', 'New York'}",
                "{a,\"New York\"}",
                "[np.str_('a'), np.str_('New York')]",
            ],
            &["New York", "[New York]"],
            &[
                "é😀|it's",
                r#"["\u00e9\ud83d\ude00", "it's"]"#,
                r#"['e\u0301\U0001f600' "it's"]"#,
                r"['\xe9😀', 'it\'s']",
            ],
            &["['a|b']", "[a|b]"],
            &["a|", "['a' None]", "[a, NULL]", r#"["a",null]"#],
            &["", "[]", "()", "set()", "None", "\\N"],
            &["NA", "['NA']"],
        ],
        &[
            &[
                "1|20",
                "[1,20]",
                "[ 1 20]",
                "[ 1. 20.]",
                "[1.0, 20.0]",
                "[np.int64(1), np.int64(20)]",
            ],
            &["01|20"],
            &["[True False]", "[true, false]"],
        ],
    ];
    for values in columns {
        let log = Log::new(column(values.iter().map(|spellings| spellings[0])));
        let mut seen = Vec::new();
        for spellings in values {
            let ids = log.ids_of(column([spellings[0]])).unwrap();
            for spelling in *spellings {
                assert_eq!(log.ids_of(column([spelling])).unwrap(), ids, "{spelling}");
            }
            assert!(!seen.contains(&ids), "{spellings:?}");
            seen.push(ids);
        }
    }
}

#[test]
fn an_ambiguous_date_needs_its_order_also_when_bad_rows_are_skipped() {
    let iso = Log::new(column(["2024-04-03"]));
    assert!(iso.ids_of(column(["3/4/2024"])).unwrap_err().to_string().contains("--date-order dmy"));
    assert!(iso.ids_of(column(["45385"])).unwrap_err().to_string().contains("is not a date"));
    for (order, text) in [(DateOrder::Dmy, "3/4/2024"), (DateOrder::Mdy, "4/3/2024")] {
        let mut log = Log::new(column([text]));
        log.columns.flags.skips_bad_rows = true;
        assert!(matches!(log.read().unwrap_err().problem(), Problem::AmbiguousDate { .. }));
        log.columns.date_order = Some(order);
        assert_eq!(log.read().unwrap(), iso.read().unwrap());
    }
}

#[test]
fn numbers_written_for_people_are_refused_where_text_would_teach_nothing() {
    let spellings: [fn(u32) -> String; 9] = [
        |n| if n % 2 == 0 { format!("({n}.5)") } else { format!("{n}.5") },
        |n| if n < 19 { format!("error {n}") } else { format!("{n}.5") },
        |n| format!("{n},5"),
        |n| if n == 99 { "1,234.5".to_owned() } else { format!("{n}.5") },
        |n| format!("1.{n:03},5"),
        |n| format!("1\u{a0}{n:03}"),
        |n| format!("${n}"),
        |n| format!("{n}%"),
        |n| format!("{} kg", f64::from(n) / 2.0),
    ];
    for spell in spellings {
        let log = || Log::new(column((0..100).map(spell)));
        assert!(message(log()).contains("is not a number"), "{}", spell(99));
        assert_eq!(kind(log().flag("--ids", "x")), Text);
    }
    assert!(
        Log::new(column(["1,5", "2,5"])).open().warnings().concat().contains("--decimal-comma")
    );
    for spell in [
        |n| format!("10.0.0.{n}"),
        |n| format!("1,2,{n}"),
        |n| format!("{n}-1"),
        |n| format!("{n}a"),
    ] {
        assert_eq!(kind(Log::new(column((0..100).map::<String, _>(spell)))), Text);
    }
}

#[test]
fn a_few_words_among_many_numbers_get_ids_of_their_own() {
    let log =
        Log::new(column((0..100).map(|n| format!("{n}.5")).chain(["<0.1".into(), "-".into()])));
    assert!(
        log.open().warnings().concat().contains(r#"is of type quantity, but also has "-", "<0.1""#)
    );
    let field = Field::new("x", Text);
    assert_eq!(
        log.ids_of(column(["<0.1", "-", ""])).unwrap(),
        [&b"<0.1"[..], b"-", b""].map(|it| field.id(it))
    );
    assert!(log.ids_of(column(["other"])).is_err());
}

#[test]
fn a_list_that_numpy_has_shortened_is_refused() {
    assert!(message(Log::new(column(["[  0   1 ... 998 999]"]))).contains("numpy has left out"));
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn a_list_in_json_has_the_members_that_were_written(members in prop::collection::vec("[a\"'\\\\|,\\[\\]é][a \"'\\\\|,\\[\\]\n]{0,4}a", 1..4)) {
        let field = Field::new("x", List);
        let mut ids = Vec::new();
        field.push_members(&serde_json::to_vec(&members).unwrap(), &mut ids).unwrap();
        prop_assert_eq!(ids, Vec::from_iter(members.iter().map(|member| field.id(member.as_bytes()))));
    }

    #[test]
    fn any_cells_get_a_type_or_an_error(cells in prop::collection::vec("([0-9]{1,4}|[-+/.,:eTZ |\\[\\]'\\\\u$%é１]|np\\.a\\(|Mar){0,8}", 1..6)) {
        match Log::new(column(&cells)).read() {
            Ok(batches) => prop_assert_eq!(batches[0].labels.len(), cells.len()),
            Err(error) => prop_assert!(error.misfit_column().is_some(), "{error}"),
        }
    }
}
