//! Workers, which are threads here, share the parsing and get what one gets alone.

use std::sync::mpsc::{Receiver, Sender, channel};

use proptest::prelude::*;

use super::*;

struct Channels {
    rank: usize,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

impl Peers for Channels {
    fn worker(&self) -> Worker {
        Worker { rank: self.rank, world_size: self.to.len() }
    }

    fn allgather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>, String> {
        for peer in &self.to {
            peer.send(bytes.to_vec()).map_err(|why| why.to_string())?;
        }
        self.from.iter().map(|peer| peer.recv().map_err(|why| why.to_string())).collect()
    }
}

type Outcome = Result<(Vec<Batch>, String), String>;

fn outcomes(log: &Log, workers: usize) -> Vec<Outcome> {
    let mut all: Vec<_> =
        (0..workers).map(|rank| Channels { rank, to: Vec::new(), from: Vec::new() }).collect();
    for sender in 0..workers {
        for receiver in 0..workers {
            let (to, from) = channel();
            all[sender].to.push(to);
            all[receiver].from.push(from);
        }
    }
    let read = |peers: Channels| {
        let data = Dataset::open(&log.source(), &peers).map_err(|error| error.to_string())?;
        let train = data.train_batches(Worker::ALONE, 999, Order::Shuffle, 0, 0);
        let batches = train.chain(data.test_batches(Worker::ALONE, 999)).map(Result::unwrap);
        Ok((batches.collect(), format!("{:?}", (data.identity(), data.fields(), data.warnings()))))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = all.into_iter().map(|peers| scope.spawn(|| read(peers))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[track_caller]
fn assert_as_alone(log: &Log, workers: usize) -> Outcome {
    let alone = outcomes(log, 1).remove(0);
    for shared in outcomes(log, workers) {
        assert!(shared == alone, "{:?} {:?}", shared.as_ref().err(), alone.as_ref().err());
    }
    alone
}

/// About 330 KB, which is enough for five workers.
fn rows(line_end: &str, note: impl Fn(usize) -> String) -> String {
    let padding = "x".repeat(90);
    let row = |row: usize| {
        format!("{},{row}.5,t{}|u,{padding},{}{line_end}", row % 2, row % 9, note(row))
    };
    format!("\u{feff}click,price,tags,padding,note{line_end}")
        + &(0..3000).map(row).collect::<String>()
}

proptest! {
    #![proptest_config(seeded(12))]

    /// Nearly every line feed is inside a quoted cell, whose lines look like the starts of rows.
    #[test]
    fn a_share_may_begin_inside_a_quoted_cell(workers in 2..6usize, lines in 0..9usize, line_end in "\n|\r\n|\r") {
        let note = |row| format!("\"{}é\"", "1,\"\"a\n".repeat(lines * (row % 3)));
        let text = rows(&line_end, note);
        let (batches, _) = assert_as_alone(&Log::new(&text).tested_on(&text), workers).unwrap();
        prop_assert_eq!(batches.iter().map(|batch| batch.labels.len()).sum::<usize>(), 6000);
    }

    #[test]
    fn bad_rows_have_their_true_lines(workers in 2..6usize, bad in prop::collection::btree_set(0..3000usize, 1..8), line_end in "\n|\r\n") {
        let text = rows(&line_end, |row| if bad.contains(&row) { "a,b" } else { "a" }.to_owned());
        let mut log = Log::new(rows("\n", |_| String::new())).and(text);
        let place = |row: &usize| format!("part1.csv, line {},", row + 2);
        prop_assert!(assert_as_alone(&log, workers).unwrap_err().contains(&place(bad.first().unwrap())));
        log.columns.flags.skips_bad_rows = true;
        let (_, said) = assert_as_alone(&log, workers).unwrap();
        prop_assert!(bad.iter().take(5).all(|row| said.contains(&place(row))));
    }
}

#[test]
fn files_of_any_kind_and_types_that_only_a_later_share_shows() {
    let plain = rows("\n", |_| "7.0".to_owned());
    let utf16: Vec<u8> = plain.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let objects =
        "{\"click\":1,\"price\":2.5,\"tags\":[\"u\"],\"padding\":\"x\",\"note\":7}\n".repeat(4000);
    let log = Log::new(&plain)
        .and(gzip(&plain))
        .and(utf16)
        .and(objects)
        .and(zstd(plain + "1,1,u,x,007\n"));
    assert!(assert_as_alone(&log, 7).unwrap().1.contains("note\", kind: Text"));
    let lines = (0..20_000).map(|row| format!("{} {}:{row} 9:1\n", row % 2, 2 + row % 5));
    assert_as_alone(&Log::criteo(lines.collect::<String>()), 4).unwrap();
}

#[test]
fn a_share_that_ends_after_a_files_bad_first_row_skips_it() {
    let good = numbered(0..20_000);
    let mut log =
        Log::new(&good).and(good.replacen("0,0\n", &format!("bad{}\n", " ".repeat(99)), 1));
    log.columns.flags.skips_bad_rows = true;
    assert_as_alone(&log, 2).unwrap();
    let log = log.and(format!("click,row\n{}", "bad\n".repeat(100)));
    assert!(assert_as_alone(&log, 3).unwrap_err().contains("all of the first rows are bad"));
}
