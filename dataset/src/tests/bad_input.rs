use std::fs::OpenOptions;

use proptest::prelude::*;

use super::*;

#[test]
fn paths_that_are_not_files() {
    let log = Log::new(numbered(0..1));
    let socket = log.folder.path().join("socket");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    let error = |train| Source::Files(Files { train, ..Files::default() }).check().unwrap_err();
    let missing = log.folder.path().join("missing.csv");
    assert_eq!(error(vec![missing.clone()]).path(), Some(&*missing));
    assert!(matches!(error(vec![missing]).problem(), Problem::Io(_)));
    let empty = TempDir::new().unwrap();
    assert!(matches!(error(vec![empty.path().into()]).problem(), Problem::EmptyFolder));
    assert!(matches!(error(vec![socket]).problem(), Problem::NotAFile));
    assert!(matches!(error(vec![]).problem(), Problem::NoFiles));
}

#[test]
fn files_without_rows() {
    assert_fails(Log::new(""), "part0.csv: the file is empty");
    assert_fails(Log::criteo(gzip("\n\n")), "part0.csv: the file is empty");
    assert_fails(
        Log::new(numbered(0..5)).tested_on("click,row"),
        "part1.csv: the file has a header but no rows",
    );
    let utf16: Vec<u8> = numbered(0..5).encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_fails(Log::new(utf16), "part0.csv: this is not UTF-8 text");
}

#[test]
fn bad_rows_are_placed_by_line_and_column() {
    // A blank line, CRLF and a cell of two lines come first, so the bad row is on line 5.
    let log = |row: &str| {
        Log::new(format!("click,a,n\r\n\r\n1,\"x\r\ny\",1\r\n{row}\n0,z,2\n0,\"z\",3\n"))
            .flag("--numeric", "n")
    };
    for (row, start) in [
        ("1,x", "column 3 (\"n\"): the row has 2 cells where 3 were expected"),
        ("1,\"x\",2,3", "column 4: the row has 4 cells where 3 were expected"),
        ("2,x,1", "column 1 (\"click\"): the label \"2\" is not one of"),
        (",x,1", "column 1 (\"click\"): the label \"\" is not one of"),
        ("1,x,\"1,5\"", "column 3 (\"n\"): \"1,5\" is not a number"),
        ("1,\"x,1", "column 2: a quote opens here and is not closed"),
        ("1,\"Weird Al,1\n0,y,2\r\n\n1,12\",3", "column 2: a quote opens here and is not closed"),
    ] {
        assert_fails(log(row), &format!("part0.csv, line 5, {start}"));
    }
}

#[test]
fn a_bad_held_out_row_is_found_by_parsing_and_not_by_the_quick_check() {
    for last_row in ["1", "maybe,7"] {
        let log = Log::new(numbered(0..500) + last_row);
        log.source().check().unwrap();
        assert_eq!(Dataset::open(&log.source(), &Alone).unwrap_err().line(), Some(502));
    }
}

#[test]
fn a_bad_number_in_a_test_file_is_found_before_training() {
    let log = Log::new(numbered(0..500)).tested_on(numbered(0..500) + "1,x\n1,2\n1,3\n");
    assert_fails(
        log.flag("--numeric", "row"),
        "part1.csv, line 502, column 2 (\"row\"): \"x\" is not",
    );
}

#[test]
fn text_is_decoded_or_refused_at_its_line() {
    let text = numbered(0..9000) + "1,Köln\n";
    let clean = Log::new(&text).read().unwrap();
    let (latin, ..) = encoding_rs::WINDOWS_1252.encode(&text);
    for bytes in [latin.to_vec(), gzip(&latin)] {
        let mut log = Log::new(&bytes);
        assert_fails(
            Log::new(&bytes),
            "part0.csv, line 9002: this is not valid UTF-8; name the file's encoding with --encoding",
        );
        log.columns.flags.encoding = Some(encoding_rs::WINDOWS_1252);
        assert_eq!(log.read().unwrap(), clean);
    }
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect();
        assert_eq!(Log::new(&utf16).read().unwrap(), clean);
        assert_fails(
            Log::new(&utf16[..utf16.len() - 1]),
            "part0.csv, line 9002: this is not valid UTF-16",
        );
    }
}

#[test]
fn formats_that_are_not_read_are_named() {
    let files: [(&[u8], &str); 7] = [
        (b"PK\x03\x04\x14\0", "a zip"),
        (b"\xfd7zXZ\0\0", "an xz"),
        (b"BZh91AY&SY", "a bz2"),
        (b"ARROW1\0\0", "an Arrow"),
        (b"ORC\n\x06\x82\xf4\x03\x03ORC\x17", "an ORC"),
        (b"[{\"click\": 1}]", "one JSON document"),
        (b"[\n  {\n", "one JSON document"),
    ];
    for (bytes, name) in files {
        assert_fails(Log::new(bytes), &format!("part0.csv: this is {name}"));
    }
    Log::new("ORCID,click\nx,1\n").read().unwrap();
}

#[test]
fn headers_and_flags_that_disagree() {
    let log = || Log::new("click,a,b\n1,2,3\n");
    let on_line_1 = |log, start: &str| assert_fails(log, &format!("part0.csv, line 1{start}"));
    on_line_1(Log::new("y;a\n1;2\n"), r#": --label names "click", but the columns are "y", "a";"#);
    on_line_1(Log::new("y,a\n1,click\n1,2"), ": --label names");
    for flag in ["--drop", "--numeric", "--multi"] {
        on_line_1(log().flag(flag, "a,c"), &format!(": {flag} names \"c\""));
    }
    on_line_1(Log::new("click,a,A\n1,2,3\n"), ", column 3 (\"A\"): column 2 has the same name");
    on_line_1(log().flag("--drop", "a,b"), ": no column is left");
    on_line_1(Log::criteo("click,a\n1,2\n"), ": without --label the file must have Criteo's 40");
    assert_fails(log().flag("--drop", "click"), "\"click\" is named by both --label and --drop");
    assert_fails(
        log().and("click,a\n1,2\n"),
        "part1.csv, line 1: the model reads the column \"b\"",
    );
    assert_fails(
        log().and("click,a,b,c\n1,2,3,4\n"),
        "part1.csv, line 1, column 4 (\"c\"): the model, which has the first",
    );
}

#[test]
fn positive_must_match_a_training_row_and_hides_no_second_header() {
    let joined = Log::new(numbered(0..3).repeat(2)).flag("--positive", "1");
    assert_fails(joined, "part0.csv, line 5, column 1 (\"click\"): the label \"click\"");
    let mut short = Log::new("y,a\ny,1\nn,2\n".repeat(2));
    short.columns.label = Some("y".into());
    assert_fails(short, "part0.csv, line 4, column 1 (\"y\"): the label \"y\"");
    let only_held_out = format!("click,a\n{}won,x\n", "lost,x\ndrew,x\n".repeat(5));
    assert_eq!(
        message(Log::new(only_held_out).flag("--positive", "won")),
        "part0.csv, column 1 (\"click\"): no training row has a label in --positive \"won\"; \
         the first labels are \"lost\", \"drew\", \"won\""
    );
}

#[test]
fn a_compressed_stream_cut_anywhere() {
    for whole in [gzip(numbered(0..30_000)), zstd(numbered(0..30_000))] {
        for length in [4, 12, whole.len() / 2, whole.len() - 1] {
            let error = Log::new(&whole[..length]).read().unwrap_err();
            assert!(matches!(error.problem(), Problem::Damaged { .. }), "{length}: {error}");
        }
    }
}

#[test]
fn skipped_rows_leave_the_batches_of_the_clean_file_on_every_worker() {
    let clean: String = (0..300).map(|row| format!("{},{row},{}\n", row % 2, row % 3)).collect();
    let bad = ["1,2", "maybe,2,1", "1,x,1", "1,2,-1", "1,2,", "1,2,3,4"];
    let spoil = |(at, line): (usize, &str)| match at % 7 {
        0 => format!("{}\n{}\n{line}\n", bad[at % 6], bad[at % 5]),
        _ => format!("{line}\n"),
    };
    let dirty: String = clean.lines().enumerate().map(spoil).collect();
    let [clean, dirty] = [clean, dirty + bad[0]].map(|rows| {
        let text = format!("click,n,w\n{rows}");
        let mut log = Log::new(&text).and(&text).flag("--numeric", "n");
        log.columns.weight = Some("w".into());
        log.columns.flags.skips_bad_rows = true;
        (log.open(), log)
    });
    for worker in (0..3).map(|rank| Worker { rank, world_size: 3 }) {
        let read = |data: &Dataset| {
            data.train_batches(worker, 50, Order::Shuffle, 1, 0)
                .chain(data.test_batches(worker, 50))
                .map(Result::unwrap)
                .collect::<Vec<_>>()
        };
        assert_eq!(read(&dirty.0), read(&clean.0));
    }
    assert_eq!((clean.0.skipped_rows(), dirty.0.skipped_rows()), (0, 2 * (2 * 43 + 1)));
    let report = &dirty.0.warnings()[0];
    assert!(
        report.starts_with("skipped 174 bad rows")
            && report.contains("part0.csv, line 2, column 3"),
        "{report}"
    );
}

#[test]
fn suspicious_data_is_warned_of_and_distinct_ids_are_counted() {
    let table = |label: fn(u64) -> bool| {
        let row =
            |row: u64| format!("{},{row},{},0.{}\n", u8::from(label(row)), row % 1000, row % 7);
        Log::new(format!("click,request,user,ratio\n{}", (0..20_000).map(row).collect::<String>()))
            .flag("--numeric", "ratio")
    };
    let warnings = |log: Log| {
        let data = log.open();
        data.warnings()
            .into_iter()
            .chain(data.drift_warning(data.profile().unwrap().test_weight))
            .collect::<Vec<_>>()
    };
    assert_eq!(warnings(Log::new(numbered(0..49))), [""; 0]);
    let request = "column \"request\" is different in each";
    let check = |is_click, expected: &[&str]| {
        let found = warnings(table(is_click));
        let starts = found.iter().zip(expected).all(|(found, start)| found.starts_with(start));
        assert!(starts && found.len() == expected.len(), "{found:?}");
    };
    check(|_| false, &["no training row is positive", request]);
    check(|row| row >= 18_000, &["the last 2000 rows have most of the positives", request]);
    check(|row| row >= 9_000, &[request, "100.00% of the test rows are positive, but 50.00%"]);
    check(|row| row % 5 == 0, &[request]);

    let log = table(|row| row % 5 == 0);
    let Profile { distinct, ids, .. } = log.open().profile().unwrap();
    assert!(
        distinct[0].abs_diff(20_000) < 900
            && distinct[1..] == [1000, 7]
            && ids.abs_diff(21_007) < 950,
        "{distinct:?} {ids}"
    );
}

#[test]
fn limits_hold_to_the_byte_and_column() {
    let row = |bytes: usize, quote: &str| {
        Log::new(format!("click,a\n1,{quote}{}{quote}\n", "x".repeat(bytes - 2 - 2 * quote.len())))
    };
    for quote in ["", "\""] {
        row(1 << 20, quote).read().unwrap();
        let error = row((1 << 20) + 1, quote).read().unwrap_err();
        assert!(matches!((error.problem(), error.line()), (Problem::RowTooLong, Some(2))));
    }
    for rows_after in [0, 400_000] {
        let unclosed = format!("click,a\n1,\"x\n{}", "0,y\n".repeat(rows_after));
        assert_fails(Log::new(unclosed), "part0.csv, line 2, column 2: a quote opens here");
    }
    let wide = |columns: usize| {
        let names: String = (1..columns).map(|column| format!(",c{column}")).collect();
        Log::new(format!("click{names}\n1{}\n", ",".repeat(columns - 1)))
    };
    wide(4096).read().unwrap();
    assert_fails(
        wide(4097),
        "part0.csv, line 1: the header has 4097 columns and the limit is 4096",
    );
}

#[test]
fn a_file_may_change_once_it_is_parsed_but_not_while_it_is_read() {
    let log = Log::new(numbered(0..10_000));
    let append = || {
        let mut file = OpenOptions::new().append(true).open(&log.train[0]).unwrap();
        file.write_all(b"1,1\n").unwrap();
    };
    let clean = log.read().unwrap();
    let data = log.open();
    let scan = Scan::open(&log.train, data.columns(), Purpose::Predict).unwrap();
    let during = scan.for_each(|_| {
        append();
        Ok::<_, DataError>(())
    });
    let before = scan.for_each(|_| Ok::<_, DataError>(()));
    for result in [during, before] {
        assert!(matches!(result.err().unwrap().problem(), Problem::Changed));
    }
    let batches = data.train_batches(Worker::ALONE, 7, Order::Shuffle, 0, 0).map(Result::unwrap);
    assert!(batches.zip(clean).all(|(found, clean)| found == clean));
}

#[test]
fn users_text_is_escaped_and_shortened() {
    let message = message(Log::new(format!("click,a\n\x1b[2J{},x\n", "é".repeat(9000))));
    assert!(message.contains(r#"the label "\u{1b}[2Jéé"#) && message.len() < 400, "{message}");
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn garbled_text_is_an_error_or_as_many_rows_as_were_counted(
        body in "([01],[a1|\"]{0,3}[\r\n]|[01,;\"\t\r\n \u{feff}]){0,12}",
    ) {
        let log = Log::new(format!("click,a\n{body}")).flag("--multi", "a");
        if let Ok(data) = Dataset::open(&log.source(), &Alone) {
            let rows: usize = log.read().unwrap().iter().map(|batch| batch.labels.len()).sum();
            prop_assert_eq!(rows as u64, data.train_rows() + data.test_rows());
        }
    }
}
