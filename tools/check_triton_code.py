"""Checks the Triton kernels without a GPU: compiles them, then runs them in the interpreter.

The kernels are compiled with the very arguments that the ops would launch them with.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from clkernels.backends.reference.batch import Recipe
from clkernels.backends.reference.gradient_squares import Geometry
from clkernels.backends.reference.prompts import Pool
from clkernels.backends.triton import (
    ascent,
    batch,
    dots,
    etf,
    gradient_squares,
    ova,
    penalty,
    projection,
    prompts,
    reservoir,
    squares,
)

ROOT = Path(__file__).resolve().parents[1]
CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
# What the smallest GPUs of these generations (sm_86, sm_89) give a block.
MOST_SHARED_BYTES = 99 * 1024
ARCHITECTURES = 80, 90, 120
# A matrix product takes other instructions, and so other registers, on these.
ARCHITECTURES_OF_PRODUCTS = 89, 100
# The kernels that are bound by memory, and the accesses of theirs that must move 16 bytes.
WIDE_ACCESSES = {
    "ascent_kernel": {"ld", "st"},
    "squares_kernel": {"ld", "st"},
    "penalty_kernel": {"ld"},
    "dots_kernel": {"ld"},
    "add_kernel": {"ld", "st"},
    "insert_kernel": {"ld", "st"},
    "batch_kernel": {"st"},  # a crop starts at any byte
}
POINTERS = {
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.uint8: "*u8",
}


def run_etf_ops(rows: int, width: int, dtype: torch.dtype) -> None:
    features, vertices = torch.empty(rows, width, dtype=dtype), torch.empty(1000, width)
    scores, weight = torch.empty(rows, 1000), torch.ones(())
    labels = torch.empty(rows, dtype=torch.int64)
    etf.loss(features, vertices, labels, features, (weight, weight), 1.0, True)
    etf.classify(features, vertices.to(dtype), scores > 0)
    etf.logits(features, vertices)
    etf.logits_backward(scores, features, vertices)


def run_ova_ops(rows: int, dtype: torch.dtype, device: str = "cpu") -> None:
    features = torch.empty(rows, 768, dtype=dtype, device=device)
    weight, logits = features.new_empty(200, 2, 768), features.new_empty(rows, 200)
    labels, scalar = logits[:, 0].long(), torch.ones(())
    ova.scores(features, weight, [20] * 10, scalar)
    ova.predict(features, weight, logits, [20] * 10, scalar)
    ova.loss(features, weight, labels, scalar, scalar, 1.0)


def run_prompt_ops(rows: int, dtype: torch.dtype, with_attention: bool) -> None:
    queries, keys = torch.empty(rows, 768, dtype=dtype), torch.empty(5, 100, 768)
    attention = keys if with_attention else None
    pool = Pool(queries, keys, torch.empty(5, 100, 1, 1), torch.empty(200, 768), attention, 90)
    prompts.prompt_mix_backward(torch.empty(5, rows, 10), pool, prompts.prompt_mix(pool)[1])


def run_list_ops(dtype: torch.dtype, device: str, tensors: int) -> None:
    values = [torch.empty(5000, dtype=dtype, device=device)] * tensors
    floats, scalar = [value.float() for value in values], torch.ones(())
    rng, plain = floats[0].new_zeros(2, dtype=torch.int64), dtype is torch.float32
    ascent.fisher_ascent_([values, values, floats, values * plain], [scalar] * 3, rng, not plain)
    squares.accumulate_squares_(floats, [value[None] for value in values])
    penalty.penalize([values, values, floats, values * plain], scalar, plain)
    dots.add_(values, floats, scalar)
    for count in (1, 2, 4):
        dots.gram([values] * count)


def run_replay_ops() -> None:
    images, state = torch.empty(64, 3, 32, 32, dtype=torch.uint8), torch.zeros(3, dtype=torch.int64)
    reservoir.update_([images], [images], state)
    reservoir.draw(state, 64, 32)
    cropped = Recipe(torch.ones(3), torch.ones(3), 4, True, state[:2])
    for recipe, dtype, layout in (
        (cropped, torch.float32, torch.channels_last),
        (cropped, torch.bfloat16, torch.contiguous_format),
        (Recipe(None, None, 0, False, None), torch.float16, torch.contiguous_format),
    ):
        out = torch.empty_like(images, dtype=dtype, memory_format=layout)
        batch.assemble_batch([images], [None], recipe, out)


def run_gradient_squares() -> None:
    """Convolutions in both memory formats, and a linear layer on tokens as a 1 × 1 convolution."""
    for outputs, channels, image, taps, dtype, layout in (
        (64, 64, (32, 32), 3, torch.float32, torch.channels_last),
        (40, 20, (7, 7), 3, torch.float32, torch.contiguous_format),
        (3072, 768, (1, 64), 1, torch.bfloat16, torch.channels_last),
    ):
        inputs, grads = (
            torch.empty(4, width, *image, dtype=dtype, memory_format=layout)
            for width in (channels, outputs)
        )
        total, padding = torch.empty(outputs, channels, taps, taps), (taps // 2, taps // 2)
        geometry = Geometry((1, 1), padding, padding, (1, 1))
        gradient_squares.accumulate_gradient_squares_(total, inputs, grads, geometry)


def launches() -> list[Any]:
    with mock.patch.object(triton.JITFunction, "run", autospec=True) as launch:
        run_replay_ops()
        run_gradient_squares()
        run_list_ops(torch.float32, "meta", 62)
        run_list_ops(torch.bfloat16, "cpu", 1)
        run_list_ops(torch.float16, "meta", 1)
        for (rows, width), dtype in itertools.product(
            [(64, 512), (4096, 768)], [torch.float32, torch.bfloat16]
        ):
            run_etf_ops(rows, width, dtype)
        for rows, dtype in ((128, torch.float32), (4096, torch.bfloat16)):
            run_prompt_ops(rows, dtype, with_attention=False)
            run_prompt_ops(rows, dtype, with_attention=True)
            projection.project_keys(torch.empty(rows, 768, dtype=dtype), torch.empty(201, 768))
        run_ova_ops(4096, torch.float32)
        features, vertices = torch.empty(4096, 768), torch.empty(1000, 768)
        with mock.patch.object(etf, "precision", return_value="tf32"):
            etf.logits(features, vertices)
        # The other side of each switch. Beside meta tensors, the scalars count as the host's.
        run_ova_ops(128, torch.bfloat16, "meta")
        features, vertices = (tensor[:, :100].to("meta") for tensor in (features, vertices))
        weight, labels = torch.ones(()), features[:, 0].long()
        etf.loss(features, vertices, labels, None, (weight, weight), None, False)
        etf.classify(features, vertices, None)
    return launch.call_args_list


def source_of(kernel: Any, arguments: dict[str, Any]) -> ASTSource:
    """Specialised as a launch would be: a 1 is a constant, and multiples of 16 are known."""
    constants: dict[tuple[int, ...], Any] = {}
    hints: dict[tuple[int, ...], Any] = {}

    def type_of(value: Any, path: tuple[int, ...], param: Any) -> Any:
        if isinstance(value, tuple) and not param.is_constexpr:
            return tuple(type_of(item, (*path, i), param) for i, item in enumerate(value))
        special = isinstance(value, int) and not param.do_not_specialize
        if param.is_constexpr or (special and value == 1):
            constants[path] = value
            return "constexpr"
        if isinstance(value, torch.Tensor) or (special and value % 16 == 0):
            hints[path] = [["tt.divisibility", 16]]
        if isinstance(value, torch.Tensor):
            return POINTERS[value.dtype]
        if isinstance(value, int):
            return "i32" if abs(value) < 2**31 else "i64"
        return "fp32"

    signature = {p.name: type_of(arguments[p.name], (p.num,), p) for p in kernel.params}
    return ASTSource(kernel, signature, constants, hints)


def compile_for_gpus(calls: list[Any]) -> bool:
    passed, compiled = True, set()
    for (kernel, *positional), named in calls:
        del named["grid"], named["warmup"]
        options = {name: named.pop(name) for name in named.keys() - kernel.arg_names}
        source = source_of(kernel, dict(zip(kernel.arg_names, positional, strict=False)) | named)
        if source.hash() not in compiled:
            compiled.add(source.hash())
            for capability in ARCHITECTURES + ARCHITECTURES_OF_PRODUCTS * ("PRECISION" in named):
                passed &= fits(source, options, capability)
    return passed


def fits(source: ASTSource, options: dict[str, Any], capability: int) -> bool:
    binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([str(CUOBJDUMP), "-res-usage", file.name], text=True)
    used = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    spilled, shared = used["STACK"] + used["LOCAL"], binary.metadata.shared
    wide = re.findall(r"\b(ld|st)\.global\S*\.(?:v[48]\.\w32|v[24]\.\w64)", binary.asm["ptx"])
    narrow = WIDE_ACCESSES.get(source.name, set()) - set(wide)
    passed = not spilled and not narrow and shared <= MOST_SHARED_BYTES
    print(
        f"{'ok' if passed else 'FAILED'}: {source.name}, sm_{capability}: {used['REG']} registers, "
        f"{spilled} bytes spilled, {shared} bytes shared"
        + "".join(f", no 16-byte {access}" for access in sorted(narrow)),
        flush=True,
    )
    return passed


def is_in_family(kernel: Any, family: str | None) -> bool:
    """A family's kernels are in the file of its name, or in one with `_kernels` appended."""
    return family in (None, kernel.fn.__module__.rpartition(".")[2].removesuffix("_kernels"))


def interpret(family: str | None) -> int:
    path = f"tests/ops/test_{family}.py" if family else "tests"
    tests = [sys.executable, "-m", "pytest", "-q", path, "-k", "interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    return subprocess.run(tests, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile-only", action="store_true", help="skip the interpreter")
    parser.add_argument("--only", metavar="FAMILY", help="check one op family, such as squares")
    chosen = parser.parse_args()
    calls = [call for call in launches() if is_in_family(call.args[0], chosen.only)]
    if not calls:
        parser.error(f"clkernels/backends/triton has no kernels for {chosen.only}")
    print(f"Triton {triton.__version__}")
    all_fit = compile_for_gpus(calls)
    sys.exit((not chosen.compile_only and interpret(chosen.only)) or not all_fit)
