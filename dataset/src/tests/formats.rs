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
    for parts in [[gzip(head), gzip(tail)], [zstd(head), zstd(tail)]] {
        assert_eq!(read(Log::new(parts.concat())), read(Log::new(CLEAN)));
    }
}

#[test]
fn a_folder_is_its_files_in_natural_order() {
    let mut log = Log::new("click,user,price,tags\n");
    let lines: Vec<&str> = CLEAN.lines().collect();
    std::fs::write(log.folder.path().join("empty"), "").unwrap();
    std::fs::create_dir(log.folder.path().join("z=1")).unwrap();
    for (name, row) in
        [("day_2", 1), ("day_10", 2), ("z=1/a", 3), ("_SUCCESS", 0), (".day_2.crc", 0)]
    {
        std::fs::write(log.folder.path().join(name), format!("{}\n{}", lines[0], lines[row]))
            .unwrap();
    }
    log.train = vec![log.folder.path().into()];
    assert!(log.open().warnings()[0].contains("\"z\" is only in the folders' names"));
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
        log.columns.skips_bad_rows = true;
        assert_eq!(read(log), clean);
    }
    let times = Log::new("1\t12:30\n").flag("--columns", "click,time").open();
    assert_eq!(times.fields()[0].name(), "time");
}

#[test]
fn libsvm_features_fill_slots_and_then_a_list() {
    let train = "# comment\n+1 qid:4 3:1 7:0.25 9:0 # more\r\n-1\n0\t7:1.0\n";
    let log = Log::criteo(train).tested_on(format!("{train}1 1:1 2:-3 3:1 0:4:1\n"));
    let batch = log.open().test_batches(Worker::ALONE, 9).next().unwrap().unwrap();
    let tokens = ["3", "7:+:-4", "", "", "7", "", "1", "2:-:3", "", "", "", "3", "0:4"];
    assert_eq!(
        batch.ids,
        tokens.map(|token| Field::new("feature", FieldKind::Id).id(token.as_bytes()))
    );
    assert_eq!((batch.labels, batch.bag_offsets), (vec![1.0, 0.0, 0.0, 1.0], vec![0, 1, 2, 3, 5]));
    let bad = Log::criteo(format!("{train}1 7\n")).read().unwrap_err();
    assert!(matches!((bad.problem(), bad.line()), (Problem::BadFeature { .. }, Some(5))), "{bad}");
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
        let fields = ["a", "b", "c"].map(|name| Field::new(name, FieldKind::Id));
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
