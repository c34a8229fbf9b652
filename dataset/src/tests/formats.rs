use csv::{QuoteStyle, Terminator, WriterBuilder};
use proptest::prelude::*;

use super::*;

const CLEAN: &str = "click,user,price,tags\n1,ann,3,a|b\n0,bob,,b\n1,,250,\n";

fn read(log: Log) -> Vec<Batch> {
    log.flag("--numeric", "price").flag("--multi", "tags").read().unwrap()
}

#[test]
fn files_as_people_save_them_read_like_the_clean_file() {
    let clean = read(Log::new(CLEAN));
    assert_eq!(clean[0].labels.len(), 3);
    for variant in [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\n\n \n,,,\n\"\",\"\",\"\",\"\"\n"),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', "\u{1}"),
        CLEAN.replace("a|b", "\"a|b\"").replace(',', "|"),
        CLEAN.replace(',', " , ").replace('|', " | "),
        CLEAN.replace(",ann,", ", \"ann\" ,"),
        CLEAN.replace("click,user", "Click,USER"),
        CLEAN.trim_end().to_owned(),
        format!("\u{feff}{CLEAN}"),
        format!("\u{feff}{}", CLEAN.replace("click", "\"click\"")),
        format!("\n\nClicks, by user\nclick\n{CLEAN}"),
        ",click,user,price,tags\n0,1,ann,3,a|b\n1,0,bob,,b\n2,1,,250,\n".to_owned(),
    ] {
        assert_eq!(read(Log::new(&variant)), clean, "{variant:?}");
    }
}

#[test]
fn each_file_has_its_own_header_separator_and_compression() {
    let second = gzip("TAGS;price;note;user;click\nb;;x;bob;0\n;250;y;;1\n");
    let split = Log::new("click,user,price,tags\n1,ann,3,a|b").and(second).flag("--drop", "note");
    assert_eq!(read(split), read(Log::new(CLEAN)));
}

#[test]
fn gzip_members_and_zstd_frames_are_one_stream() {
    let (head, tail) = CLEAN.split_at(27);
    let mut long = zstd::Encoder::new(Vec::new(), 1).unwrap();
    long.window_log(30).unwrap();
    long.write_all(tail.as_bytes()).unwrap();
    for parts in [
        [gzip(head), gzip(tail)],
        [gzip(CLEAN), vec![0; 20_000]],
        [zstd(head), zstd(tail)],
        [zstd(head), long.finish().unwrap()],
    ] {
        assert_eq!(read(Log::new(parts.concat())), read(Log::new(CLEAN)));
    }
}

#[test]
fn a_folder_is_its_files_in_natural_order() {
    let mut log = Log::new("click,user,price,tags\n");
    let lines: Vec<&str> = CLEAN.lines().collect();
    std::fs::write(log.folder.path().join("empty"), "").unwrap();
    std::fs::create_dir(log.folder.path().join("z")).unwrap();
    for (name, row) in [("day_2", 1), ("day_10", 2), ("z/a", 3), ("_SUCCESS", 0), (".day_2.crc", 0)]
    {
        std::fs::write(log.folder.path().join(name), format!("{}\n{}", lines[0], lines[row]))
            .unwrap();
    }
    log.train = vec![log.folder.path().into()];
    assert_eq!(read(log), read(Log::new(CLEAN)));
}

#[test]
fn flags_settle_names_separators_and_decimal_commas() {
    let (names, rows) = CLEAN.split_once('\n').unwrap();
    let clean = read(Log::new(CLEAN));
    for text in [rows, CLEAN, &format!("Clicks\n\n{rows}"), &rows.replace(',', ";")] {
        assert_eq!(read(Log::new(text).flag("--columns", names)), clean, "{text:?}");
    }
    for (text, flag) in [
        (rows, "--columns"),
        (&CLEAN.replace(',', "~"), "--sep"),
        (&CLEAN.replace(',', ";").replace("250", "249,5"), "--decimal-comma"),
    ] {
        let mut log = Log::new(text).flag("--numeric", "price").flag("--multi", "tags");
        assert!(log.read().unwrap_err().to_string().contains(flag));
        match flag {
            "--columns" => log = log.flag(flag, names),
            "--sep" => log.columns.separator = Some('~'),
            _ => log.columns.decimal_comma = true,
        }
        assert_eq!(read(log), clean, "{flag}");
    }
    for bad_row in ["1,ann", "1,ann,3,a,b"] {
        let mut log = Log::new(format!("{bad_row}\n{rows}")).flag("--columns", names);
        assert_eq!(log.read().unwrap_err().line(), Some(1));
        log.columns.flags.skips_bad_rows = true;
        assert_eq!(read(log), clean);
    }
    let times = Log::new("1\t12:30\n").flag("--columns", "click,time").open();
    assert_eq!(times.fields()[0].name(), "time");
}

#[test]
fn sparks_backslashes_are_read_where_a_row_is_no_proper_csv() {
    let spark = [
        r#""say \"a, b\" now",1"#,
        r#""12\"",2"#,
        r#""C:\",3"#,
        r#""[\"a\",\"b\"]",4"#,
        r#""\"",5"#,
    ];
    let proper =
        [r#""say ""a, b"" now",1"#, r#""12""",2"#, r"C:\,3", r#""[""a"",""b""]",4"#, r#""""",5"#];
    let read =
        |rows: [&str; 5]| Log::new(format!("click,a,b\n1,{}\n", rows.join("\n1,"))).read().unwrap();
    assert_eq!(read(spark), read(proper));
}

#[test]
fn json_lines_may_leave_out_and_reorder_keys() {
    let first =
        "{\"click\": 1, \"user\": \"\\u0061nn\", \"price\": 3.0, \"tags\": [\"a\", \"b\"]}\n";
    let second = "{\"tags\":[\"b\"],\"user\":\"bob\",\"Click\":false}\r\n\n";
    let third = "{\"click\":true,\"user\":null,\"price\":2.5e2,\"tags\":[]}";
    assert_eq!(read(Log::new([first, second, third].concat())), read(Log::new(CLEAN)));

    let python = Log::new(
        "{\"click\": 1, \"x\": NaN, \"y\": \"\\\" NaN\"}\n{\"click\": 1, \"x\": -Infinity}",
    );
    assert_eq!(
        python.read().unwrap(),
        Log::new("click,x,y\n1,,\"\"\" NaN\"\n1,-inf,").read().unwrap()
    );
    assert_fails(Log::new(format!("```json\n{first}")), "part0.csv, line 1: the line is no JSON");

    let rare = "{\"a\":1}\n".repeat(150) + "{\"a\":2,\"click\":\"won\"}\n";
    assert_eq!(Log::new(&rare).and(&rare).flag("--positive", "won").open().train_rows(), 272);
    Log::new("{\"a\":1}\t1\n").flag("--columns", "json,click").read().unwrap();

    let sparse = Log::new("{\"click\":1,\"b\":1}\n").and("{\"click\":1,\"a\":1,\"b\":1,\"c\":1}\n");
    assert_eq!(Vec::from_iter(sparse.open().fields().iter().map(Field::name)), ["a", "b", "c"]);
    let late = "{\"click\":1,\"a\":1}\n".repeat(10_000) + "{\"click\":0,\"b\":1}";
    assert_fails(Log::new(&late), "part0.csv, line 10001: the key \"b\" is none of");
    assert_eq!(Log::new(&late).flag("--columns", "b").open().fields().len(), 2);
    assert_eq!(Log::new(&late).flag("--drop", "b").open().fields().len(), 1);
    assert_fails(
        Log::new(format!("{first}{{\"click\": 1")),
        "part0.csv, line 2: the line is no JSON",
    );
    assert_fails(
        Log::new("{\"click\":1,\"a\":{}}"),
        "part0.csv, line 1, column 2 (\"a\"): the column holds",
    );
}

#[test]
fn criteo_layout_is_a_table_with_implied_names() {
    let names = |letter, count| (1..=count).map(|n| format!("{letter}{n}")).collect::<Vec<_>>();
    let counts = names('I', 13).join(",");
    let ids = names('C', 26).join(",");
    let line = |row: usize| {
        let cell = |column: usize| match (row + column) % 5 {
            0 => "\t".to_owned(),
            _ => format!("\t{}", row * column * column),
        };
        format!("{}{}\n", row % 2, (1..40).map(cell).collect::<String>())
    };
    let rows: String = (0..30).map(line).collect();
    let named = Log::new(format!("click,{counts},{ids}\n{}", rows.replace('\t', ",")));
    let expected = named.flag("--drop", "C3").read().unwrap();
    assert_eq!(expected[0].ids.len(), 7 * 38);
    let with_header = format!("Label,{counts},{ids}\n{}", rows.replace('\t', ","));
    for variant in [with_header, rows.clone(), rows.replace('\n', "\t\n"), rows.replace('\t', ",")]
    {
        assert_eq!(Log::criteo(variant).flag("--drop", "c3").read().unwrap(), expected);
    }
}

proptest! {
    #![proptest_config(seeded(30))]

    /// The rows are repeated, so that some lie across the end of the read buffer.
    #[test]
    fn every_dialect_gives_back_the_cells_that_were_written(
        rows in prop::collection::vec(prop::array::uniform3("[a-cé]{0,70}|[ab,;\t\" \r\n]{0,9}"), 1..20),
    ) {
        let rows: Vec<_> = rows.iter().cycle().take(2500).collect();
        let fields = ["a", "b", "c"].map(|name| Field::new(name, FieldKind::Text));
        let cells = rows.iter().flat_map(|row| fields.iter().zip(*row));
        let expected: Vec<u64> = cells.map(|(field, cell)| field.id(cell.trim().as_bytes())).collect();
        for (separator, quotes, line_end, compress) in [
            (b',', QuoteStyle::Necessary, Terminator::Any(b'\n'), false),
            (b',', QuoteStyle::Always, Terminator::CRLF, false),
            (b'\t', QuoteStyle::Necessary, Terminator::CRLF, true),
            (b';', QuoteStyle::NonNumeric, Terminator::Any(b'\n'), true),
        ] {
            let mut writer = WriterBuilder::new();
            writer.delimiter(separator).quote_style(quotes).terminator(line_end);
            let mut writer = writer.from_writer(Vec::new());
            writer.write_record(["a", "b", "click", "c"]).unwrap();
            for [a, b, c] in &rows {
                writer.write_record([a, b, "1", c]).unwrap();
            }
            let text = writer.into_inner().unwrap();
            let bytes = if compress { gzip(text) } else { text };
            let log = Log::new(&bytes).tested_on(&bytes);
            let batch = log.open().test_batches(Worker::ALONE, rows.len() + 1).next().unwrap().unwrap();
            prop_assert!(batch.ids == expected, "{separator} {quotes:?}");
        }
    }
}
