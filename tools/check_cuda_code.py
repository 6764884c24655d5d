"""Checks the CUDA kernels without a GPU: compiles them, then runs them on the host, sanitized."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pybind11

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "emulated"


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def compile_for_gpus(source: Path) -> None:
    ptx = BUILD / f"{source.stem}.ptx"
    for architecture in ("sm_80", "sm_90"):
        nvcc = ["nvcc", "-std=c++17", "-O3", "-Werror", "all-warnings", f"-arch={architecture}"]
        output_of(*nvcc, "-ptx", source, "-o", ptx)
        report = output_of(*nvcc, "-cubin", "-Xptxas", "-v", ptx, "-o", ptx.with_suffix(".cubin"))
        if any(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", report))):
            sys.exit(f"{source.name} uses local memory on {architecture}:\n{report}")
        accesses = set(re.findall(r"\b(ld|st)\.global\S*\.(?:v4\.\w32|v2\.\w64)", ptx.read_text()))
        wanted = {"st"} if source.stem == "batch" else {"ld", "st"}  # a crop starts at any byte
        if "packet.cuh" in source.read_text() and not wanted <= accesses:
            sys.exit(f"{source.name} lacks 16-byte loads or stores on {architecture}")
        registers = ", ".join(re.findall(r"Used (\d+) registers", report))
        print(f"{source.name}, {architecture}: no local memory; registers: {registers}", flush=True)


def emulate() -> int:
    settings = {
        "CLKERNELS_CUDA": "EMULATED",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = (f"-D{name}={value}" for name, value in settings.items())
    output_of("cmake", "-G", "Ninja", "-S", ROOT / "csrc", "-B", BUILD, *definitions)
    output_of("cmake", "--build", BUILD, "--target", "_cuda")
    # Preloaded, the sanitizer also guards torch's allocations. It needs C++'s library beside it.
    libraries = (output_of("g++", f"-print-file-name={n}") for n in ("libasan.so", "libstdc++.so"))
    environment = os.environ | {
        "CLKERNELS_EMULATOR": str(next(BUILD.glob("_cuda.*"))),
        "LD_PRELOAD": " ".join(path.strip() for path in libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    # Only Python's streams are captured, or a sanitizer's report would be lost as it aborts.
    tests = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "tests/ops", "-k", "emulated"]
    return subprocess.run(tests, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    BUILD.mkdir(parents=True, exist_ok=True)
    for path in sorted(ROOT.glob("csrc/cuda/*.cu")):
        compile_for_gpus(path)
    sys.exit(emulate())
