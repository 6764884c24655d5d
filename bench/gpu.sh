#!/usr/bin/env bash
# All of the GPU work, offline: bench/gpu.sh [DIR [STEP...]]. Each step's limit is in seconds.
# Needs torch, nvcc, cmake, ninja, pybind11, pytest and hypothesis; see docs/benchmarks.md.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-build/gpu}
steps=" ${*:2} "
mkdir -p "$out"
export PYTHONPATH="$PWD:$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
failed=0

# Each step has a limit of its own, so that a slow one cannot cost the later ones their results.
step() {
  local name=$1 limit=$2 start=$SECONDS
  shift 2
  [[ $steps = "  " || $steps = *" $name "* ]] || return 0
  echo "=== $name" >>"$out/log.txt"
  timeout -k 2 "$limit" "$@" >>"$out/log.txt" 2>&1
  local status=$?
  echo "$name: exit $status after $((SECONDS - start)) s"
  [ $status = 0 ] || { failed=1; tail -n 20 "$out/log.txt"; }
  return $status
}

nvidia-smi --query-gpu=name,driver_version --format=csv | tee -a "$out/log.txt" || exit 1
step build 120 env CLKERNELS_REQUIRE_CUDA=1 CUDAARCHS=native python setup.py build_ext --inplace || exit 1
step check 90 python -m cltrain check
step tests 360 python -m pytest -q -m gpu
step runs 480 sh -c 'python -m bench.runs.compare --dataset made-up --model resnet18 --methods derpp \
  --device cuda --rounds 1 --without Avalanche >"$0/runs.md"' "$out"
step benchmarks 480 python -m pytest -q bench -k cuda --table "$out/comparisons.md"
step tiles 120 sh -c 'python -m bench.sweep_tiles >"$0/tiles.md"' "$out"
# Without torch's cache each tensor is an allocation of its own, which memcheck can guard.
step sanitizer 120 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
  compute-sanitizer --tool memcheck --error-exitcode 1 python -m cltrain check
exit $failed
