//! `rowferry train` learns what it should, and gets the same result however it is spread.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{public_data, rowferry, run};

/// A small CSV log in which both fields say something about the click.
pub struct Log {
    folder: TempDir,
    has_fixed_steps: bool,
}

impl Log {
    /// 1,793 training rows, so the last batch of 64 has one example and leaves workers empty.
    const ROWS: u64 = 1992;

    pub fn new() -> Self {
        Self::edited(|_, line| line)
    }

    /// For tests that name steps and checkpoints: 3 epochs of 8 steps, and nothing after them.
    pub fn of_24_steps() -> Self {
        Self { has_fixed_steps: true, ..Self::new() }
    }

    pub fn edited(edit: impl Fn(u64, String) -> String) -> Self {
        let mut text = "click,user,item,tags\n".to_owned();
        for row in 0..Self::ROWS {
            let noise = row.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 20;
            let user = noise % 23;
            let item = noise / 23 % 11;
            let click = u8::from(user % 5 + item % 3 + noise / 253 % 4 > 4);
            let line = format!("{click},u{user},i{item},t{}|t{}", row % 7, row % 300);
            writeln!(text, "{}", edit(row + 2, line)).unwrap();
        }
        let log = Self { folder: TempDir::new().unwrap(), has_fixed_steps: false };
        std::fs::write(log.path(), text).unwrap();
        log
    }

    pub fn path(&self) -> PathBuf {
        self.folder.path().join("log.csv")
    }

    pub fn arguments(&self) -> String {
        let path = self.path().display().to_string();
        let fixed = format!("--batch 256 --no-valid --test {path}");
        let steps = if self.has_fixed_steps { &fixed } else { "" };
        format!("train {path} --label click --multi tags --epochs 3 --json {steps}")
    }

    pub fn saving_to(&self, out: &Path, flags: &str) -> Command {
        let mut command = rowferry(&format!("{} {flags} --out", self.arguments()));
        command.arg(out);
        command
    }

    pub fn train(&self, flags: &str) -> Value {
        run(&mut rowferry(&format!("{} {flags}", self.arguments()))).json().remove(0)
    }
}

pub fn auc(report: &Value) -> f64 {
    report["auc"].as_f64().unwrap()
}

#[test]
fn the_digest_is_the_same_for_any_servers_threads_and_run() {
    let log = Log::new();
    let first = log.train("-n 2 --batch 1500 --threads 1");
    for flags in
        ["--threads 1", "--threads 2", "--servers 1", "--servers 3", "--collective pserver"]
    {
        let report = log.train(&format!("-n 2 --batch 1500 {flags}"));
        assert_eq!(report["digest"], first["digest"], "{flags}");
    }
    assert_ne!(log.train("-n 2 --batch 1500 --seed 1")["digest"], first["digest"]);
}

#[test]
fn shared_memory_and_the_fallback_give_the_same_digest_on_three_workers() {
    let log = Log::new();
    for wire in ["f32", "bf16"] {
        let shared = log.train(&format!("-n 3 --wire {wire}"));
        let fallback = log.train(&format!("-n 3 --wire {wire} --collective pserver --servers 2"));
        assert_eq!(
            (&shared["collective"], &fallback["collective"]),
            (&"shm".into(), &"pserver".into())
        );
        assert_eq!(shared["digest"], fallback["digest"], "{wire}");
        assert!(auc(&shared) > 0.75, "{shared}");
    }
}

#[test]
fn one_two_and_three_workers_agree_also_when_a_worker_has_no_examples() {
    let log = Log::new();
    let alone = log.train("");
    assert!(auc(&alone) > 0.75, "{alone}");
    assert_eq!((&alone["steps"], &alone["rows"]), (&86.into(), &(23 + 11 + 300).into()));
    for workers in [2, 3] {
        let report = log.train(&format!("-n {workers}"));
        assert_eq!((&report["workers"], &report["rows"]), (&workers.into(), &alone["rows"]));
        assert!((auc(&report) - auc(&alone)).abs() < 0.002, "{report} {alone}");
        let logloss = |report: &Value| report["logloss"].as_f64().unwrap();
        assert!((logloss(&report) - logloss(&alone)).abs() < 1e-4, "{report} {alone}");
    }
}

#[test]
fn the_demo_has_a_pairwise_signal_that_only_pairwise_models_learn() {
    let train = |model| {
        run(&mut rowferry(&format!("train --demo -n 2 --json --model {model}"))).json().remove(0)
    };
    let linear = train("lr");
    let best = linear["best_auc"].as_f64().unwrap();
    assert!(auc(&linear) < best - 0.15, "{linear}");
    for report in ["fm", "deepfm"].map(train) {
        assert!((best - 0.03..best + 0.005).contains(&auc(&report)), "{report}");
    }
}

#[test]
fn public_sets_reach_the_auc_of_pytorch_from_their_files_as_they_are() {
    let adult = "--test adult.test.gz --label income --positive >50K,>50K. --numeric age,fnlwgt,gain,loss,hours \
        --columns age,workclass,fnlwgt,education,edu_num,marital,occupation,relationship,race,sex,gain,loss,hours,country,income";
    let bank = "--label y --drop duration --numeric age,campaign,pdays";
    // PyTorch's AUC with seeds 0 to 2, and that of LightGBM's defaults.
    let sets = [
        ("criteo-sample.tsv.gz", "--servers 1", [0.7430, 0.7477, 0.7396], 0.7310),
        (
            "movietweetings-100k.csv.gz",
            "--label liked --multi genres",
            [0.7667, 0.7645, 0.7684],
            0.7552,
        ),
        ("avazu-10k.csv.gz", "--label click --drop id", [0.7246, 0.7140, 0.7272], 0.6945),
        ("adult.data.gz", adult, [0.9210, 0.9201, 0.9205], 0.9279),
        ("bank-additional-full.csv.gz", bank, [0.6346, 0.6225, 0.6317], 0.5970),
    ];
    for (file, flags, pytorch, lightgbm) in sets {
        let Some(path) = public_data(file) else { return };
        let train = |seed| {
            run(rowferry(&format!("train {file} {flags} --json --seed {seed}"))
                .current_dir(path.parent().unwrap()))
        };
        let ours = [0, 1, 2].map(|seed| auc(&train(seed).json()[0]));
        let [mean, reference] = [ours, pytorch].map(|scores| scores.iter().sum::<f64>() / 3.0);
        println!("{file}: {mean:.4}, and PyTorch has {reference:.4}");
        assert!(mean >= reference && mean >= lightgbm - 0.003, "{file}: {ours:?}");
    }
}

#[test]
fn bad_input_is_placed_by_file_line_and_column() {
    run(&mut rowferry("train absent.tsv -n 2")).failed_with(&["absent.tsv"]);
    let cases = [("1,u1", "column 3 (\"item\")"), ("maybe,u1,i1,t1", "column 1 (\"click\")")];
    for (bad, column) in cases {
        let log = Log::edited(|number, line| if number == 1500 { bad.to_owned() } else { line });
        let failure = run(&mut rowferry(&format!("{} -n 2", log.arguments())));
        let failure = failure.failed_with(&["log.csv", "line 1500", column]);
        assert_eq!((failure.stderr.matches("line 1500").count(), failure.stdout.as_str()), (1, ""));
    }
}

#[test]
fn a_diverging_run_stops_with_an_error() {
    let log = Log::new();
    let flags = format!("{} -n 2 --row-lr 1e30", log.arguments());
    run(&mut rowferry(&flags)).failed_with(&["no row was changed by this step"]);
    run(&mut rowferry(&format!("{} --batch 2000", flags.replace("--epochs 3", ""))))
        .failed_with(&["diverged"]);
}

#[test]
fn a_model_too_large_for_the_host_is_refused() {
    let hidden = ["16384"; 4000].join(",");
    run(&mut rowferry(&format!("train --demo --hidden {hidden}"))).failed_with(&["lower --hidden"]);
}

#[test]
fn the_plan_and_the_progress_go_to_stderr() {
    let log = Log::new();
    let stderr = run(&mut rowferry(&format!("{} -n 2", log.arguments()))).succeeded().stderr;
    let phrases = [
        "mlp.0            13056 values",
        "embeddings       17 values a row",
        "1793 rows to train on",
        "settings: --model deepfm --dim 16 --hidden 256 --norm batch --dropout 0.1",
        "validating on 193 rows",
        "epoch 3: validation AUC 0.",
    ];
    assert!(phrases.iter().all(|phrase| stderr.contains(phrase)), "{stderr}");
}

#[test]
fn a_file_sorted_by_a_rare_label_is_learnt_whole_and_useless_validation_ends_the_search() {
    let labelled = |is_click: fn(u64) -> bool| {
        Log::edited(|line, text| format!("{}{}", u8::from(is_click(line)), &text[1..]))
    };
    let train = |log: &Log, flags: &str| {
        let words = format!("train {} --label click --json {flags}", log.path().display());
        run(&mut rowferry(&words)).json().remove(0)
    };
    let sorted = labelled(|line| line > 1850);
    let out = TempDir::new().unwrap();
    let report = train(&sorted, &format!("--model lr --out {}", out.path().display()));
    assert!(report["warnings"][0].as_str().unwrap().contains("most of the positives"));
    let scores = run(rowferry("eval --json").arg(out.path()).arg(sorted.path())).json().remove(0);
    assert!((0.8..1.25).contains(&scores["predicted_over_actual"].as_f64().unwrap()), "{scores}");

    let no_clicks = labelled(|_| false);
    assert_eq!(train(&no_clicks, "")["epochs"], 1.0);
    let report = train(&Log::new(), &format!("--valid {}", no_clicks.path().display()));
    assert!(report["warnings"][0].as_str().unwrap().contains("--valid has only one label"));
}

#[test]
fn the_weights_of_init_stay_if_no_epoch_beats_them_on_the_rows_of_valid() {
    let log = Log::new();
    let noise = Log::edited(|line, text| format!("{}{}", line % 2, &text[1..]));
    let out = TempDir::new().unwrap();
    let [log, noise, out] =
        [log.path(), noise.path(), out.path().to_owned()].map(|it| it.display().to_string());
    run(&mut rowferry(&format!("train {log} --label click --out {out}"))).succeeded();
    let report = run(&mut rowferry(&format!("train {noise} --init {out} --valid {log} --json")))
        .json()
        .remove(0);
    assert_eq!(report["validation"]["step"], 0);
    let again = run(&mut rowferry(&format!("train {log} --init {out} --json"))).json().remove(0);
    assert!(again["warnings"][0].as_str().unwrap().contains("has learnt these very rows"));
}
