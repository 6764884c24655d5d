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
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from clkernels.backends.reference.batch import Recipe
from clkernels.backends.reference.batch_norm import Layer, Running
from clkernels.backends.reference.gradient_squares import Geometry
from clkernels.backends.reference.prompts import Pool
from clkernels.backends.triton import (
    ascent,
    batch,
    batch_norm,
    dots,
    etf,
    gradient_squares,
    ova,
    penalty,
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
# These wait for memory too. Their loops must copy ahead, and where the channels allow it, 16 bytes
# at a time.
PIPELINED = {
    "moments_kernel",
    "normalize_kernel",
    "gradient_sums_kernel",
    "input_gradient_kernel",
    "gradient_squares_kernel",
}


def run_etf_ops(rows: int, width: int, dtype: torch.dtype) -> None:
    features, vertices = torch.empty(rows, width, dtype=dtype), torch.empty(1000, width)
    scores, weight = torch.empty(rows, 1000), torch.ones(())
    labels = torch.empty(rows, dtype=torch.int64)
    etf.loss(features, vertices, labels, features, (weight, weight), 1.0, True)
    etf.classify(features, vertices.to(dtype), scores > 0)
    with mock.patch.object(etf, "MOST_SCORES", 0):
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
        (64, 3, (32, 32), 3, torch.float32, torch.channels_last),
        (40, 20, (16, 16), 3, torch.float32, torch.channels_last),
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


def run_batch_norm() -> None:
    for channels, side, dtype, layout, adds in (
        (64, 32, torch.float32, torch.channels_last, True),
        (64, 8, torch.bfloat16, torch.contiguous_format, False),
        (128, 16, torch.bfloat16, torch.channels_last, True),
        (20, 32, torch.float32, torch.channels_last, False),
        (20, 7, torch.float16, torch.channels_last, False),
    ):
        images = torch.empty(96, channels, side, side, dtype=dtype, memory_format=layout)
        vector, residual = torch.empty(channels), images if adds else None
        layer = Layer([1, 63, 32], vector, vector, relu=True)
        running = Running(vector, vector, torch.tensor(0), None if adds else 0.1)
        statistics = batch_norm.forward(images, images, residual, layer, running, 1e-5)
        batch_norm.backward(images, residual, images, images, residual, statistics, layer)


def launches() -> list[Any]:
    with mock.patch.object(triton.JITFunction, "run", autospec=True) as launch:
        run_replay_ops()
        run_batch_norm()
        run_gradient_squares()
        with mock.patch.object(gradient_squares, "precision", return_value="tf32"):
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
        run_ova_ops(4096, torch.float32)
        features, vertices = torch.empty(4096, 768), torch.empty(1000, 768)
        with mock.patch.multiple(etf, precision=lambda *_: "tf32", MOST_SCORES=0):
            etf.classify(features, vertices, None)
        # The other side of each switch. Beside meta tensors, the scalars count as the host's.
        run_ova_ops(128, torch.bfloat16, "meta")
        features, vertices = (tensor[:, :100].to("meta") for tensor in (features, vertices))
        weight, labels = torch.ones(()), features[:, 0].long()
        etf.loss(features, vertices, labels, None, (weight, weight), None, False)
        etf.classify(features, vertices, None)
        with mock.patch.object(etf, "MOST_SCORES", 0):
            etf.classify(features, vertices, None)
    return launch.call_args_list


def binary_of(call: Any, capability: int = 90) -> tuple[ASTSource, dict[str, Any]]:
    """The source and the options that Triton would compile for a launch, by its own rules."""
    kernel, *positional = call.args
    named = {name: value for name, value in call.kwargs.items() if name not in ("grid", "warmup")}
    backend = make_backend(GPUTarget("cuda", capability, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialised = kernel._pack_args(backend, named, *bind(*positional, **named))
    return ASTSource(kernel, *specialised), vars(options)


def compile_for_gpus(calls: list[Any]) -> bool:
    passed = True
    for call in {binary_of(call)[0].hash(): call for call in calls}.values():
        for capability in ARCHITECTURES + ARCHITECTURES_OF_PRODUCTS * ("PRECISION" in call.kwargs):
            passed &= fits(call, capability)
    return passed


def fits(call: Any, capability: int) -> bool:
    source, options = binary_of(call, capability)
    binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([str(CUOBJDUMP), "-res-usage", file.name], text=True)
    used = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    spilled, shared = used["STACK"] + used["LOCAL"], binary.metadata.shared
    faults = list(faults_of(call, binary.asm["ptx"]))
    passed = not spilled and not faults and shared <= MOST_SHARED_BYTES
    print(
        f"{'ok' if passed else 'FAILED'}: {source.name}, sm_{capability}: {used['REG']} registers, "
        + ", ".join([f"{spilled} bytes spilled", f"{shared} bytes shared", *faults]),
        flush=True,
    )
    return passed


def faults_of(call: Any, ptx: str) -> Iterator[str]:
    """What the compiled code of a launch lacks for its speed."""
    name = call.args[0].__name__
    wide = re.findall(r"\b(ld|st)\.global\S*\.(?:v[48]\.\w32|v[24]\.\w64)", ptx)
    for access in sorted(WIDE_ACCESSES.get(name, set()) - set(wide)):
        yield f"no 16-byte {access}"
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*\], (\w+)", ptx)
    sizes = {int(size, 0) for size in copies}
    if name in PIPELINED and has_aligned_rows(call) and sizes != {16}:
        yield f"copies ahead {min(sizes)} bytes at a time" if sizes else "no copy ahead"
    products = re.findall(r"mma\S*\.(tf32|bf16|f16)\b|kind::(tf32|f16)", ptx)
    if call.kwargs.get("PRECISION") == "16-bit" and any("tf32" in kind for kind in products):
        yield "widens 16-bit operands"


def has_aligned_rows(call: Any) -> bool:
    """Whether the images of a launch, as `launches` makes them, lie in runs of 16 bytes."""
    images = [a for a in call.args if torch.is_tensor(a) and a.dim() == 4 and a.shape[3] > 3]
    runs = (image.shape[1] if image.stride(1) == 1 else image.shape[3] for image in images)
    return all(run * images[0].element_size() % 16 == 0 for run in runs)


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
