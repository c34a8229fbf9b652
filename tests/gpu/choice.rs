//! Finding the libraries, choosing a route, and saying why.

use std::process::Command;

use crate::support::{
    command, example, is_rank, is_simulated, python_environment, rowferry, rowferry_on_gpus, run,
    run_on_nccl, this_test_as_ranks, with_real_nvrtc,
};

#[test]
fn the_real_nvrtc_compiles_every_kernel_for_sm_80_and_sm_90() {
    if !is_rank() {
        let mut child = command("env");
        return drop(
            run(this_test_as_ranks(child.env("VIRTUAL_ENV", python_environment()))).succeeded(),
        );
    }
    for architecture in [80, 90] {
        let code = rowferry_kernels::cuda::compile(architecture).unwrap();
        let text = String::from_utf8_lossy(&code);
        let has = |kernel: &&str| text.contains(&format!(".text.{kernel}\0"));
        assert!(
            code.starts_with(b"\x7fELF") && ["pack", "unpack", "fold", "sum_rows"].iter().all(has)
        );
    }
    assert!(
        rowferry_kernels::cuda::compile(1)
            .unwrap_err()
            .to_string()
            .contains("cannot compile for sm_1")
    );
}

/// Loading resolves every function that is ever called.
#[test]
fn the_real_nccl_loads_from_where_pip_puts_it() {
    let shown = run(rowferry("doctor").env("VIRTUAL_ENV", python_environment())).succeeded().stdout;
    let line = shown.lines().find(|line| line.starts_with("NCCL")).unwrap();
    assert!(line.contains(" 2.") && line.ends_with("libnccl.so.2)"), "{shown}");
}

#[test]
fn the_doctor_compiles_the_kernels() {
    let shown = run(rowferry("doctor").env("VIRTUAL_ENV", python_environment())).succeeded().stdout;
    assert!(shown.contains(", which compiles the kernels for sm_"), "{shown}");
}

#[test]
fn the_doctor_lists_the_visible_gpus() {
    if !is_simulated() {
        return;
    }
    let shown =
        run(rowferry_on_gpus("doctor").env("CUDA_VISIBLE_DEVICES", "5,2")).succeeded().stdout;
    let phrases = [
        "CUDA driver    13.0",
        "0: Simulated GPU 5, sm_90",
        "1: Simulated GPU 2",
        "2.30.7",
        "over NCCL",
    ];
    assert!(
        phrases.iter().all(|phrase| shown.contains(phrase)) && !shown.contains("2: Sim"),
        "{shown}"
    );
}

#[test]
fn auto_says_why_it_has_no_nccl_and_asking_for_it_is_an_error() {
    if !is_simulated() {
        return;
    }
    let cases = [
        (
            "ROWFERRY_CUDA_LIBRARY",
            "/absent/libcuda.so.1",
            "has no GPU: ROWFERRY_CUDA_LIBRARY: /absent",
        ),
        ("ROWFERRY_CUDA_LIBRARY", "libc.so.6", "libc.so.6 lacks cuInit"),
        ("CUDA_VISIBLE_DEVICES", "", "no CUDA-capable device"),
        ("CUDA_VISIBLE_DEVICES", "3", "has no GPU of its own"),
        ("ROWFERRY_NCCL_LIBRARY", "none", "has no NCCL: ROWFERRY_NCCL_LIBRARY is `none`"),
        ("ROWFERRY_NCCL_LIBRARY", "libc.so.6", "lacks ncclGetVersion"),
        (
            "ROWFERRY_NVRTC_LIBRARY",
            "none",
            "has no GPU: its kernels need NVRTC, and ROWFERRY_NVRTC",
        ),
    ];
    for (variable, value, why) in cases {
        let start = |flags| {
            run(rowferry_on_gpus(&format!("run -n 2 {flags} --"))
                .env(variable, value)
                .arg(example("mpirun")))
        };
        let auto = start("").succeeded().stdout;
        assert!(auto.contains("over shared memory") && auto.contains(why), "{auto}");
        assert!(
            !start("--collective nccl")
                .failed_with(&["`nccl` was asked for", why])
                .stderr
                .contains("panicked")
        );
    }
    run(&mut rowferry("train --demo --collective nccl")).failed_with(&["computes on the CPU"]);
}

#[test]
fn the_example_learns_the_same_on_gpus_and_on_the_cpu() {
    let learn = |command: &mut Command, place: &str| {
        let said = run(command.arg(example("multi_gpu"))).succeeded().stdout;
        assert!(said.contains(place), "{said}");
        let numbers = said.lines().find(|line| line.contains("loss")).unwrap().split([' ', ',']);
        numbers.filter_map(|word| word.parse().ok()).collect::<Vec<f64>>()
    };
    let on_cpu = learn(
        rowferry("run -n 2 --").env("ROWFERRY_CUDA_LIBRARY", "none"),
        "has no GPU, and runs on the CPU",
    );
    let on_gpus = learn(with_real_nvrtc(&mut run_on_nccl(2, "")), "rank 0 runs on Cuda(0)");
    assert!(on_cpu.len() == 2 && on_cpu[0] < 0.01, "{on_cpu:?}");
    assert!(
        on_cpu.iter().zip(&on_gpus).all(|(a, b)| (a - b).abs() < 2e-4),
        "{on_cpu:?} {on_gpus:?}"
    );
}

#[test]
fn the_kernel_benchmark_runs_every_kernel_or_says_that_there_is_no_gpu() {
    assert_eq!(run(&mut rowferry_on_gpus("bench kernels --size 64KiB --json")).json().len(), 8);
    run(rowferry("bench kernels").env("ROWFERRY_CUDA_LIBRARY", "none")).failed_with(&["is `none`"]);
}
