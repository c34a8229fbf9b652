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
fn gzip_members_are_one_stream() {
    let (head, tail) = CLEAN.split_at(27);
    assert_eq!(read(Log::new([gzip(head), gzip(tail)].concat())), read(Log::new(CLEAN)));
}

#[test]
fn criteo_layout_is_a_table_with_implied_names() {
    let names = |letter, count| (1..=count).map(|n| format!("{letter}{n}")).collect::<Vec<_>>();
    let (counts, ids) = (names('I', 13).join(","), names('C', 26).join(","));
    let line = |row: usize| {
        let cell = |column: usize| match (row + column) % 5 {
            0 => "\t".to_owned(),
            _ => format!("\t{}", row * column * column),
        };
        format!("{}{}\n", row % 2, (1..40).map(cell).collect::<String>())
    };
    let rows: String = (0..30).map(line).collect();
    let named = Log::new(format!("click,{counts},{ids}\n{}", rows.replace('\t', ",")));
    let expected = named.flag("--numeric", &counts).flag("--drop", "C3").read().unwrap();
    assert_eq!(expected[0].ids.len(), 7 * 38);
    for variant in [rows.clone(), rows.replace('\n', "\t\n"), rows.replace('\t', ",")] {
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
            let batch = log.open().test_batches(ALONE, rows.len() + 1).next().unwrap().unwrap();
            prop_assert!(batch.ids == expected, "{separator} {quotes:?}");
        }
    }
}
