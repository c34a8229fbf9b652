#!/usr/bin/env bash
# Builds the GPU simulator if it is out of date, and prints its path.
set -euo pipefail
cd "$(dirname "$0")/../.."
out=$PWD/target/gpu-simulator
mkdir -p "$out"
exec 9>"$out/lock" && flock 9

sources=(tests/support/gpu_simulator.* kernels/src/cuda/kernels.cu examples/multi_gpu/model.cu)
if [[ ! -e $out/libcuda.so.1 || -n $(find "${sources[@]}" -newer "$out/libcuda.so.1") ]]; then
  nvidia=$(echo .venv/lib/python3*/site-packages/nvidia)
  touch "$out"/cuda_{runtime,fp16,bf16,fp8}.h
  # The first three flags inline the processor's own conversions of 16-bit floats into the kernels.
  g++ -O2 -march=native -fno-semantic-interposition \
    -std=c++20 -ffp-contract=off -fno-strict-aliasing -fwrapv -shared -fPIC -pthread \
    -I"$out" -I"$(dirname "$nvidia"/*/include/cuda.h)" -I"$nvidia/nccl/include" \
    -Wl,-soname,libcuda.so.1 -o "$out/new.so" tests/support/gpu_simulator.cpp
  mv "$out/new.so" "$out/libcuda.so.1"
fi
echo "$out/libcuda.so.1"
