//! From the same weights and batch, the models compute what PyTorch's autograd does.

mod support;

use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use rowferry_ctr::model::{Kind, Norm};
use rowferry_kernels::{Executor, at_each_simd_level, simd_level};
use serde_json::json;
use support::{Case, ODD, Outcome, Shape};

const TOLERANCE: f32 = 1e-4;

const SHAPES: &[Shape] = &[
    ODD,
    Shape { multi_fields: 0, ..ODD },
    Shape { examples: 512, multi_fields: 0, dim: 16, hidden: &[400, 400], ..ODD },
    Shape { examples: 128, dim: 8, hidden: &[64, 32, 5], ..ODD },
    Shape { examples: 1, ..ODD },
    Shape { dim: 1, hidden: &[], ..ODD },
    Shape { cardinalities: &[2, 9, 30], multi_fields: 0, ..ODD }, // every field is grouped
    Shape { cardinalities: &[2000; 14], multi_fields: 0, ..ODD }, // no field is
    Shape { cardinalities: &[], ..ODD },
    Shape { norm: Norm::Batch, ..ODD },
    Shape { norm: Norm::Layer, dim: 16, hidden: &[64, 32], ..ODD },
    Shape { dropout: 0.3, ..ODD },
    Shape { norm: Norm::Batch, dropout: 0.2, dim: 16, hidden: &[128, 64], ..ODD },
    Shape { norm: Norm::Layer, dropout: 0.5, ..ODD },
    Shape { kind: Kind::DcnV2, dim: 5, ..ODD },
    Shape { kind: Kind::DcnV2, multi_fields: 0, dim: 16, norm: Norm::Batch, dropout: 0.1, ..ODD },
    Shape { kind: Kind::Fm, ..ODD },
    Shape { kind: Kind::Fm, multi_fields: 0, dim: 32, ..ODD },
    Shape { kind: Kind::Lr, ..ODD },
    Shape { kind: Kind::Lr, multi_fields: 0, ..ODD },
];

#[test]
fn logits_loss_and_all_gradients_match_pytorch_at_each_simd_level() {
    let cases: Vec<Case> = SHAPES.iter().zip(1..).map(|(shape, seed)| shape.case(seed)).collect();
    let references = run_pytorch(&cases);
    assert_eq!(references.len(), cases.len());
    let check = || {
        for ((shape, case), reference) in SHAPES.iter().zip(&cases).zip(&references) {
            let outcome = case.step(&mut shape.model());
            assert_eq!(outcome.layer_gradients.len(), reference.layer_gradients.len(), "{shape:?}");
            for ((name, actual), (_, expected)) in
                outcome.parts().into_iter().zip(reference.parts())
            {
                // The running moments are kept times the batch's size.
                let is_moments = shape.norm == Norm::Batch
                    && name == format!("layer {} gradient", shape.hidden.len() + 1);
                let size = if is_moments { shape.examples as f32 } else { 1.0 };
                let [actual, expected] =
                    [actual, expected].map(|it| Vec::from_iter(it.iter().map(|x| x / size)));
                assert_close(
                    &actual,
                    &expected,
                    &format!("{name} of {shape:?} at {}", simd_level()),
                );
            }
        }
    };
    Executor::new(2).unwrap().install(|| at_each_simd_level(check));
}

/// Most gradients are tiny, so the tolerance shrinks with the value, down to the typical one.
fn assert_close(actual: &[f32], expected: &[f32], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let typical = (expected.iter().map(|x| x * x).sum::<f32>() / expected.len() as f32).sqrt();
    assert!(typical > 0.0, "{what}: all zero in PyTorch, so the case shows nothing");
    for (position, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (actual - expected).abs() <= TOLERANCE * expected.abs().max(typical).min(1.0),
            "{what}: {actual} at {position}, where PyTorch has {expected} (typically {typical})"
        );
    }
}

/// One process serves all cases, because importing torch takes seconds.
fn run_pytorch(cases: &[Case]) -> Vec<Outcome> {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    let python = package.with_file_name(".venv").join("bin/python");
    let advice = "this test needs PyTorch in .venv, which the README's test command installs";
    assert!(python.exists(), "{} is missing: {advice}", python.display());

    let describe = |(shape, case): (&Shape, &Case)| {
        json!({
            "kind": format!("{:?}", shape.kind),
            "single_fields": shape.cardinalities.len(),
            "multi_fields": shape.multi_fields,
            "hidden": shape.hidden,
            "norm": shape.norm,
            "dropout": shape.dropout,
            "case": case,
        })
    };
    let request: Vec<_> = SHAPES.iter().zip(cases).map(describe).collect();
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&serde_json::to_vec(&request).unwrap()).unwrap();
    file.rewind().unwrap();

    let output = Command::new(python)
        .arg(package.join("tests/torch_parity.py"))
        .stdin(Stdio::from(file))
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "torch_parity.py failed ({advice}):\n{errors}");
    serde_json::from_slice(&output.stdout).unwrap()
}
