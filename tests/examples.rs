//! The programs in `examples/` run, and do what they say.

use crate::support::{example, rowferry, run};

pub fn losses(stdout: &str) -> Vec<f64> {
    stdout.lines().map(|line| line.rsplit_once("loss ").unwrap().1.parse().unwrap()).collect()
}

#[test]
fn hybrid_learns_the_same_alone_and_on_several_ranks() {
    let alone = losses(&run(&mut std::process::Command::new(example("hybrid"))).succeeded().stdout);
    assert!(alone.len() == 5 && alone[4] < alone[0] / 10.0, "{alone:?}");

    let launched = run(rowferry("run -n 3 --servers 2 --").arg(example("hybrid"))).succeeded();
    assert!(launched.stdout.starts_with("[0] step 20"), "{launched:#?}");
    for phrase in ["plan for 3 workers", "shared memory, because", "head", "2 servers", "items"] {
        assert!(launched.stderr.contains(phrase), "{launched:#?}");
    }
    let together = losses(&launched.stdout);
    assert_eq!(together.len(), alone.len());
    assert!(
        together.iter().zip(&alone).all(|(a, b)| (a - b).abs() < 1e-4),
        "{together:?} {alone:?}"
    );
}
