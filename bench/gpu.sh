#!/usr/bin/env bash
# All of the GPU work, offline: bench/gpu.sh [DIR]. The time limits add up to under ten minutes.
# Needs torch, nvcc, cmake, ninja, pybind11, pytest and hypothesis; see docs/benchmarks.md.
set -uo pipefail
cd "$(dirname "$0")/.."
out=${1:-build/gpu}
mkdir -p "$out"
export PYTHONPATH="$PWD:$PWD/python${PYTHONPATH:+:$PYTHONPATH}"
failed=0

# Each step has a limit of its own, so that a slow one cannot cost the later ones their results.
step() {
  local name=$1 limit=$2 start=$SECONDS
  shift 2
  echo "=== $name" >>"$out/log.txt"
  timeout -k 2 "$limit" "$@" >>"$out/log.txt" 2>&1
  local status=$?
  echo "$name: exit $status after $((SECONDS - start)) s"
  [ $status = 0 ] || { failed=1; tail -n 20 "$out/log.txt"; }
  return $status
}

nvidia-smi --query-gpu=name,driver_version --format=csv | tee "$out/log.txt" || exit 1
step build 80 env CLKERNELS_REQUIRE_CUDA=1 CUDAARCHS=native python setup.py build_ext --inplace || exit 1
step check 50 python -m cltrain check
step tests 110 python -m pytest -q -m gpu
step benchmarks 190 python -m pytest -q bench -k cuda --table "$out/comparisons.md"
step tiles 60 sh -c 'python -m bench.sweep_tiles >"$0/tiles.md"' "$out"
if command -v compute-sanitizer >/dev/null; then
  # Without torch's cache each tensor is an allocation of its own, which memcheck can guard.
  step sanitizer 80 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
    compute-sanitizer --tool memcheck --error-exitcode 1 python -m cltrain check
else
  echo "sanitizer: not run, because compute-sanitizer is not on PATH"
  failed=1
fi
exit $failed
