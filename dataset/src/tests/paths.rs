use std::fs;
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::*;

/// A folder with these files, of which `paths` are trained on.
fn tree(files: &[(&str, &str)], paths: &[&str]) -> Log {
    let mut log = Log::new("");
    for (name, text) in files {
        let path = log.folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    log.train = paths.iter().map(|path| log.folder.path().join(path)).collect();
    log
}

#[test]
fn a_pattern_is_its_matches_in_natural_order() {
    let parts = [numbered(0..2), numbered(2..4), numbered(4..6)];
    let files = [
        ("d/9", &*parts[0]),
        ("d/10", &parts[1]),
        ("d/e/1", &parts[2]),
        ("d/_SUCCESS", "x"),
        ("d/.9.crc", "x"),
    ];
    let clean = Log::new(numbered(0..6)).read().unwrap();
    for paths in [&["d/*"][..], &["d/**/*"], &["d/[0-9]*", "?/e"]] {
        assert_eq!(tree(&files, paths).read().unwrap(), clean, "{paths:?}");
    }
    assert_fails(tree(&files, &["d/*.csv"]), "d/*.csv: no file matches");
    tree(&[("a[1].csv", &parts[0])], &["a[1].csv"]).read().unwrap();
}

#[test]
fn a_test_file_among_the_data_is_not_trained_on() {
    let mut log = tree(
        &[("d/1", &numbered(0..5)), ("d/2", &numbered(0..3)), ("d/3", &numbered(0..4))],
        &["d"],
    );
    log.test = ["d/2", "d/../d/3"].map(|path| log.folder.path().join(path)).into();
    assert_eq!((log.open().train_rows(), log.open().test_rows()), (5, 7));
    log.test = log.train.clone();
    assert!(log.open().warnings()[0].contains("is trained on and tested on"));
}

#[test]
fn partition_folders_are_columns_unless_they_are_only_on_the_way() {
    let files = [
        ("seed=1/t/click=0/city=K%C3%B6ln/a", "user,n\nann,1\n"),
        ("seed=1/t/click=1/city=__HIVE_DEFAULT_PARTITION__/a", "user,n\nbob,2\n"),
    ];
    let clean = Log::new("user,n,click,city\nann,1,0,Köln\nbob,2,1,\n").read().unwrap();
    for paths in [&["seed=1/t"][..], &["seed=1/t/*/*/a"], &[files[0].0, files[1].0]] {
        assert_eq!(tree(&files, paths).read().unwrap(), clean, "{paths:?}");
    }
    assert_eq!(tree(&files, &[files[0].0]).open().fields().len(), 2);
}

#[test]
fn tables_that_keep_removed_files_are_refused_by_name() {
    let rows = numbered(0..2);
    for (marker, name) in [
        ("t/_delta_log/0.json", "a Delta"),
        ("t/.hoodie/x", "a Hudi"),
        ("t/metadata/v1.metadata.json", "an Iceberg"),
    ] {
        let files = [(marker, "{}"), ("t/data/1", &rows), ("t/data/2", &rows)];
        for paths in [&["t"][..], &[""], &["t/data"], &["t/data/*"], &["t/data/1", "t/data/2"]] {
            assert!(
                message(tree(&files, paths)).contains(&format!("t: this is {name} table")),
                "{paths:?}"
            );
        }
        tree(&files, &["t/data/1"]).read().unwrap();
    }
}

#[test]
fn a_pipe_is_read_like_a_file_and_may_not_stay_silent() {
    let text = numbered(0..200_000);
    let mut log = tree(&[], &["pipe"]);
    mknodat(CWD, &log.train[0], FileType::Fifo, Mode::RWXU, 0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| fs::write(&log.train[0], &text).unwrap());
        assert_eq!(log.open().identity(), Log::new(&text).open().identity());
    });
    assert!(log.source().check_repeatable().unwrap_err().to_string().contains("--max-restarts"));
    log.columns.flags.timeout = Some(Duration::ZERO);
    assert_fails(log, "pipe: nothing has come");
}
