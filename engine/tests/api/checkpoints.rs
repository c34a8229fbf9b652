//! A job that is saved and loaded goes on as if it had never stopped.

use std::fs;
use std::path::{Path, PathBuf};

use rowferry::{Dense, ErrorKind, Job, Optimizer, Result, Table, TableBuilder, WhenFull};
use tempfile::TempDir;

use crate::steps::{pull, push, table_of};
use crate::tables::stored;
use crate::{assert_all_fail_with, assert_close, run, succeed};

type Declare = for<'job> fn(TableBuilder<'job>) -> TableBuilder<'job>;

struct Model {
    table: Table,
    head: Dense,
}

impl Model {
    fn new(job: &Job, optimizer: Optimizer, declare: Declare) -> Result<Self> {
        let table = declare(job.table("w", 3).optimizer(optimizer)).build()?;
        Ok(Self { table, head: job.dense("head", &[1.0; 4], Optimizer::adam(0.1))? })
    }

    /// Rank 0 alone has weight, so the gradients have the same bits at any number of ranks.
    fn step(&mut self, job: &Job, number: u64, ids: u64) -> Result<()> {
        let scatter = |n: u64| (n + number * 977).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33;
        let ids: Vec<u64> = (0..ids).map(|n| scatter(n) % (50 + 9 * n) % 30_000).collect();
        let rows = self.table.prefetch(&ids)?.wait()?;
        let mut step = job.step(f64::from(job.rank() == 0))?;
        let gradient: Vec<f32> = rows.expand().iter().map(|w| 30.0 * w + 0.1).collect();
        step.rows(&rows, &gradient)?;
        step.dense(&mut self.head, |weights, out| out.fill(weights[0] + gradient[0]))?;
        step.commit(0.0)
    }

    fn digest(&self, job: &Job) -> Result<u128> {
        job.flush().and_then(|()| job.barrier())?;
        Ok(self.table.summary()?.digest.wrapping_add(self.head.digest()))
    }
}

/// Resumes `folder`, and trains up to step `last` with a save after each step.
fn train(folder: &Path, ranks: usize, last: u64, optimizer: Optimizer, declare: Declare) -> u128 {
    let digests = succeed(ranks, |job| {
        let mut checkpoints = job.checkpoints(folder).resume(true).open()?;
        let mut model = Model::new(job, optimizer, declare)?;
        let saved = checkpoints.load(&mut [&mut model.head])?;
        assert!(saved.iter().all(|saved| saved.extra == saved.step.to_string().as_bytes()));
        for number in saved.map_or(0, |saved| saved.step) + 1..=last {
            // Small steps after big ones make the checkpoints incremental.
            model.step(job, number, if number % 12 < 3 { 3000 } else { 40 })?;
            checkpoints.save(number, &[&model.head], number.to_string().as_bytes())?;
        }
        model.digest(job)
    });
    assert!(digests.iter().all(|digest| *digest == digests[0]));
    digests[0]
}

fn plainly(folder: &Path, ranks: usize, last: u64) -> u128 {
    train(folder, ranks, last, Optimizer::adagrad(0.1), |table| table)
}

fn checkpoints_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<PathBuf> = paths.filter(|path| path.is_dir()).collect();
    paths.sort();
    paths
}

fn files_in(checkpoint: &Path) -> Vec<PathBuf> {
    fs::read_dir(checkpoint).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn is_full(checkpoint: &Path) -> bool {
    fs::read_to_string(checkpoint.join("manifest.json")).unwrap().contains("\"base\": null")
}

fn assert_resumes(optimizer: Optimizer, declare: Declare, shards: [usize; 3]) {
    let unbroken = TempDir::new().unwrap();
    let broken = TempDir::new().unwrap();
    let expected = train(unbroken.path(), shards[0], 14, optimizer, declare);
    train(broken.path(), shards[0], 6, optimizer, declare);
    assert!(!is_full(checkpoints_in(broken.path()).last().unwrap()));
    train(broken.path(), shards[1], 10, optimizer, declare);
    assert_eq!(train(broken.path(), shards[2], 14, optimizer, declare), expected, "{optimizer}");
}

#[test]
fn every_optimizer_resumes_with_the_same_bits_on_other_numbers_of_shards() {
    let adagrad = Optimizer::adagrad(0.1).lr_decay(0.1);
    let rowwise = Optimizer::rowwise_adagrad(0.1);
    let ftrl = Optimizer::ftrl(0.1).l1(0.01);
    for optimizer in [Optimizer::sgd(0.01), adagrad, rowwise, Optimizer::adam(0.1), ftrl] {
        assert_resumes(optimizer, |table| table, [2, 1, 3]);
    }
}

#[test]
fn heights_counts_and_ages_resume_too() {
    let adagrad = Optimizer::adagrad(0.1);
    assert_resumes(adagrad, |table| table.height(30_000), [2, 3, 1]);
    assert_resumes(adagrad, |table| table.min_count(2).max_age(11), [3, 1, 2]);
    assert_resumes(adagrad, |table| table.max_age(4), [1, 2, 3]);
}

#[test]
fn a_cap_evicts_the_same_rows_after_a_load_on_as_many_shards() {
    let adagrad = Optimizer::adagrad(0.1);
    assert_resumes(adagrad, |table| table.max_memory(150_000, WhenFull::Evict), [2; 3]);
    assert_resumes(
        adagrad,
        |t| t.min_count(2).max_age(11).max_memory(80_000, WhenFull::Evict),
        [1; 3],
    );
}

#[test]
fn sparse_adam_reaches_the_reference_values_across_a_load() {
    let folder = TempDir::new().unwrap();
    succeed(2, |job| {
        let table = table_of(job, 2, 1.0, Optimizer::adam(0.1))?;
        let weight = f64::from(job.rank() == 0);
        push(job, &table, weight, &[0, 0], &[1.0, 2.0, 3.0, -2.0])?;
        push(job, &table, weight, &[1], &[0.5, -1.0])?;
        job.checkpoints(&folder).open()?.save(2, &[], b"")
    });
    for ranks in [1, 3] {
        succeed(ranks, |job| {
            let table = table_of(job, 2, 1.0, Optimizer::adam(0.1))?;
            job.checkpoints(&folder).read_only(true).open()?.load(&mut [])?;
            push(job, &table, f64::from(job.rank() == 0), &[0], &[-1.0, 1.0])?;
            assert_close(&pull(&table, &[0, 1])?, &[0.859698, 0.936119, 0.925586, 1.074414]);
            Ok(())
        });
    }
}

#[test]
fn an_increment_holds_only_what_was_set_updated_or_deleted() {
    let folder = TempDir::new().unwrap();
    succeed(1, |job| {
        let table = table_of(job, 16, 0.0, Optimizer::sgd(1.0))?;
        let mut checkpoints = job.checkpoints(&folder).open()?;
        table.set(&(0..100_000).collect::<Vec<_>>(), &vec![1.0; 1_600_000])?;
        checkpoints.save(1, &[], b"")?;
        push(job, &table, 1.0, &(0..1000).collect::<Vec<_>>(), &vec![-1.0; 16_000])?;
        table.delete(&[5, 5000, 5001])?;
        table.set(&[5001, 1 << 60], &[7.0; 32])?;
        checkpoints.save(2, &[], b"")?;
        table.set(&[123_456], &[9.0; 16])?;
        assert_eq!(checkpoints.load(&mut [])?.unwrap().step, 2);

        let value = |id| if id == 5001 || id == 1 << 60 { 7.0 } else { 1.0 + f32::from(id < 1000) };
        let ids = (0..100_000).chain([1 << 60]).filter(|id| ![5, 5000].contains(id));
        assert!(stored(&table)? == ids.map(|id| (id, value(id))).collect());
        Ok(())
    });
    let bytes = |path: &PathBuf| files_in(path).iter().map(|f| f.metadata().unwrap().len()).sum();
    let sizes: Vec<u64> = checkpoints_in(folder.path()).iter().map(bytes).collect();
    assert!(sizes[1] < sizes[0] * 3 / 100, "{sizes:?}");
}

#[test]
fn chains_are_bounded_and_the_last_few_stay_with_two_full_ones() {
    let folder = TempDir::new().unwrap();
    succeed(1, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        table.set(&(0..9000).collect::<Vec<_>>(), &[1.0; 9000])?;
        let mut checkpoints = job.checkpoints(&folder).keep(2).max_increments(3).open()?;
        (1..=11).try_for_each(|step| checkpoints.save(step, &[], b""))
    });
    let describe =
        |path: &PathBuf| (path.file_name().unwrap().to_str().unwrap().to_owned(), is_full(path));
    let found: Vec<_> = checkpoints_in(folder.path()).iter().map(describe).collect();
    let expected = [(5, true), (9, true), (10, false), (11, false)];
    assert_eq!(
        found,
        expected.map(|(number, is_full)| (format!("checkpoint-{number:06}"), is_full))
    );
}

/// The step that loads, and why newer ones were skipped.
fn load(folder: &Path) -> Result<(u64, Vec<String>)> {
    let outcomes = run(1, |job| {
        let mut model = Model::new(job, Optimizer::adagrad(0.1), |table| table)?;
        let saved = job.checkpoints(folder).read_only(true).open()?.load(&mut [&mut model.head])?;
        Ok(saved.map(|saved| (saved.step, saved.skipped)).unwrap())
    });
    outcomes.into_iter().next().unwrap()
}

#[test]
fn any_damage_to_any_file_is_named_and_the_checkpoint_before_loads() {
    let folder = TempDir::new().unwrap();
    plainly(folder.path(), 2, 5);
    let files = files_in(checkpoints_in(folder.path()).last().unwrap());
    assert_eq!(files.len(), 4);
    for file in files {
        let whole = fs::read(&file).unwrap();
        let flipped = |at: usize| {
            let mut bytes = whole.clone();
            bytes[at] ^= 0x10;
            Some(bytes)
        };
        let flips = (0..12).map(|n| flipped(n * (whole.len() - 1) / 11));
        let cuts = [0, whole.len() / 2, whole.len() - 1].map(|len| Some(whole[..len].to_vec()));
        for damage in flips.chain(cuts).chain([Some([&whole[..], b"x"].concat()), None]) {
            damage.map_or_else(|| fs::remove_file(&file), |bytes| fs::write(&file, bytes)).unwrap();
            let (step, skipped) = load(folder.path()).unwrap();
            assert!(step == 4 && skipped[0].contains(file.to_str().unwrap()), "{step} {skipped:?}");
        }
        fs::write(&file, whole).unwrap();
    }
    assert_eq!(load(folder.path()).unwrap(), (5, Vec::new()));
}

#[test]
fn a_run_goes_on_exactly_when_the_base_of_its_increments_is_lost() {
    let folder = TempDir::new().unwrap();
    let unbroken = TempDir::new().unwrap();
    plainly(folder.path(), 2, 7);
    let base = checkpoints_in(folder.path()).into_iter().rfind(|path| is_full(path)).unwrap();
    fs::remove_file(base.join("table-0.shard-1-of-2.safetensors")).unwrap();
    assert_eq!(plainly(folder.path(), 2, 9), plainly(unbroken.path(), 2, 9));
}

#[test]
fn a_load_that_finds_nothing_whole_changes_nothing() {
    let folder = TempDir::new().unwrap();
    succeed(2, |job| {
        let mut model = Model::new(job, Optimizer::sgd(0.1), |table| table)?;
        let mut checkpoints = job.checkpoints(&folder).open()?;
        model.step(job, 1, 500)?;
        checkpoints.save(1, &[&model.head], b"")?;
        model.step(job, 2, 500)?;
        let before = model.digest(job)?;
        if job.rank() == 0 {
            let file = folder.path().join("checkpoint-000001/table-0.shard-1-of-2.safetensors");
            let mut bytes = fs::read(&file).unwrap();
            *bytes.last_mut().unwrap() ^= 1;
            fs::write(file, bytes).unwrap();
        }
        let error = checkpoints.load(&mut [&mut model.head]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Checkpoint);
        assert_all_fail_with(
            vec![Err::<(), _>(error)],
            &["no checkpoint is whole", "shard-1-of-2"],
        );
        assert_eq!(model.digest(job)?, before);
        Ok(())
    });
}

#[test]
fn other_variables_and_a_newer_format_are_refused_with_no_fallback() {
    let folder = TempDir::new().unwrap();
    plainly(folder.path(), 1, 2);
    let refused = |declare: fn(&Job) -> Result<Vec<Dense>>, phrase| {
        let outcomes = run(2, |job| {
            let mut dense = declare(job)?;
            let mut checkpoints = job.checkpoints(&folder).read_only(true).open()?;
            let outcome = checkpoints.load(&mut dense.iter_mut().collect::<Vec<_>>());
            job.barrier().and(outcome)
        });
        assert_all_fail_with(outcomes, &[phrase]);
    };
    refused(
        |job| Ok(vec![Model::new(job, Optimizer::sgd(0.1), |t| t)?.head]),
        "saved with Adagrad, but now has SGD",
    );
    refused(
        |job| Ok(vec![Model::new(job, Optimizer::adagrad(0.1), |t| t.seed(4))?.head]),
        "seed 0",
    );
    refused(
        |job| Ok(vec![job.dense("head", &[0.0; 4], Optimizer::adam(0.1))?]),
        "has table \"w\", but the job does not",
    );
    refused(|job| Ok(vec![job.dense("head", &[0.0; 5], Optimizer::adam(0.1))?]), "with 4 weights");
    refused(
        |job| Model::new(job, Optimizer::adagrad(0.1), |t| t).map(|_| Vec::new()),
        "all 1 dense",
    );

    let manifest = checkpoints_in(folder.path()).last().unwrap().join("manifest.json");
    fs::write(manifest, r#"{"rowferry_checkpoint": 3, "anything": "else"}"#).unwrap();
    assert_all_fail_with(vec![load(folder.path())], &["format version 3", "upgrade rowferry"]);
}

#[test]
fn a_folder_belongs_to_one_run_and_one_job_at_a_time() {
    let folder = TempDir::new().unwrap();
    let first = Job::init().unwrap();
    let second = Job::init().unwrap();
    let mut checkpoints = first.checkpoints(&folder).open().unwrap();
    let open = |resume| vec![second.checkpoints(&folder).resume(resume).open().map(drop)];
    assert_all_fail_with(open(true), &["another job is using"]);
    checkpoints.save(1, &[], b"").unwrap();
    let step = first.step(1.0).unwrap();
    assert_all_fail_with(vec![checkpoints.save(2, &[], b"")], &["in the middle of a step"]);
    drop((step, checkpoints));
    assert_all_fail_with(open(false), &["an earlier run"]);
    open(true).remove(0).unwrap();
}

/// Two ranks gave ids 1, 2, 3 and the last one the gradients 0 and 3, and saved. They then gave ids 1
/// and 9 the gradient 0, deleted id 3, and saved again.
///
/// `tests/golden_format.py` reads the same files by the manual alone, and has the same values.
#[test]
fn the_golden_checkpoint_of_version_1_loads_whole() {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden/checkpoint-v1");
    let declare = |job: &Job| -> Result<_> {
        let table = job.table("w", 2).initializer(rowferry::Initializer::constant(1.0));
        let table = table.optimizer(Optimizer::adagrad(0.5)).min_count(2).max_age(3).build()?;
        Ok((table, job.dense("head", &[0.0; 2], Optimizer::adagrad(0.5))?))
    };
    let step = |job: &Job, (table, head): &mut (Table, Dense), ids: &[u64], gradient: f32| {
        let rows = table.prefetch(ids)?.wait()?;
        let mut step = job.step(f64::from(job.rank() == 0))?;
        step.distinct_rows(&rows, |rows| rows.fill(gradient))?;
        step.dense(head, |_, dense| dense.fill(gradient))?;
        step.commit(0.0)
    };
    for ranks in [1, 3] {
        succeed(ranks, |job| {
            let mut model = declare(job)?;
            let saved = job
                .checkpoints(&golden)
                .read_only(true)
                .open()?
                .load(&mut [&mut model.1])?
                .unwrap();
            assert_eq!((saved.step, &saved.extra[..]), (3, &b"second"[..]));
            assert!(stored(&model.0)? == [(1, 0.5), (2, 0.5), (u64::MAX, 0.5)].into());
            job.barrier()?;
            // 4 / √(3² + 4²) shows the state, id 9 its count, and id 2 its age.
            step(job, &mut model, &[1, 9], 4.0)?;
            assert_close(&pull(&model.0, &[1, 2, 9])?, &[0.1, 0.1, 0.5, 0.5, 0.5, 0.5]);
            assert_close(model.1.weights(), &[-0.9; 2]);
            step(job, &mut model, &[1], 0.0)?;
            assert_close(&pull(&model.0, &[2])?, &[1.0; 2]);
            Ok(())
        });
    }
}

#[test]
fn a_save_does_not_build_on_a_base_that_has_lost_a_file() {
    let folder = TempDir::new().unwrap();
    succeed(1, |job| {
        let table = table_of(job, 1, 0.0, Optimizer::sgd(1.0))?;
        let mut checkpoints = job.checkpoints(&folder).keep(1).open()?;
        table.set(&[4], &[2.0])?;
        checkpoints.save(1, &[], b"")?;
        fs::remove_file(folder.path().join("checkpoint-000001/table-0.shard-0-of-1.safetensors"))
            .unwrap();
        checkpoints.save(2, &[], b"")?;
        assert_eq!(checkpoints.load(&mut [])?.unwrap().step, 2);
        assert_eq!(pull(&table, &[4])?, [2.0]);
        Ok(())
    });
}

#[test]
fn a_file_that_is_out_of_reach_is_an_error_and_no_reason_to_go_back() {
    for name in ["manifest.json", "table-0.shard-0-of-1.safetensors"] {
        let folder = TempDir::new().unwrap();
        plainly(folder.path(), 1, 2);
        // Unlike permissions, a link to itself also stops root.
        let file = folder.path().join("checkpoint-000002").join(name);
        fs::remove_file(&file).and_then(|()| std::os::unix::fs::symlink(&file, &file)).unwrap();
        assert_all_fail_with(vec![load(folder.path())], &[name, "symbolic links"]);
    }
}

#[test]
fn a_load_counts_the_rows_of_its_increments_against_a_cap() {
    let folder = TempDir::new().unwrap();
    let declare = |job: &Job, bytes| job.table("w", 1).max_memory(bytes, WhenFull::Refuse).build();
    succeed(1, |job| {
        let table = declare(job, 1 << 20)?;
        let mut checkpoints = job.checkpoints(&folder).open()?;
        checkpoints.save(1, &[], b"")?;
        table.set(&(0..10_000).collect::<Vec<_>>(), &[0.0; 10_000])?;
        checkpoints.save(2, &[], b"")
    });
    let outcomes = run(1, |job| {
        declare(job, 100_000)?;
        job.checkpoints(&folder).read_only(true).open()?.load(&mut [])
    });
    assert_all_fail_with(outcomes, &["needs 300000 bytes", "raise the cap"]);
}

#[test]
fn going_back_to_the_best_or_to_a_stash_undoes_the_steps_since() {
    let adagrad = Optimizer::adagrad(0.1);
    let straight = train(TempDir::new().unwrap().path(), 1, 6, adagrad, |it| it.min_count(2));
    for (ranks, is_stashed) in [(1, true), (3, true), (2, false)] {
        let folder = TempDir::new().unwrap();
        let digests = succeed(ranks, |job| {
            let mut checkpoints = job.checkpoints(&folder).keep(1).open()?;
            let mut stash = job.stash(&folder);
            let mut model = Model::new(job, adagrad, |table| table.min_count(2))?;
            assert!(checkpoints.load_best(&mut [&mut model.head])?.is_none());
            assert!(stash.load(&mut [&mut model.head]).is_err());
            for number in [1, 2, 3, 4, 12, 13, 14, 24, 25] {
                model.step(job, number, if number % 12 < 3 { 3000 } else { 40 })?;
                match number {
                    4 if is_stashed => stash.save(&[&model.head])?,
                    1 | 4 => checkpoints.save_best(number, &[&model.head], b"")?,
                    _ => checkpoints.save(number, &[&model.head], b"")?,
                }
            }
            if is_stashed {
                stash.load(&mut [&mut model.head])?;
            } else {
                assert_eq!(checkpoints.load_best(&mut [&mut model.head])?.unwrap().step, 4);
            }
            (5..=6).try_for_each(|number| model.step(job, number, 40))?;
            model.digest(job)
        });
        assert_eq!(digests, vec![straight; ranks]);
    }
}
