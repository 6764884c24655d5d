"""Checks the Triton kernels without a GPU: compiles them, then runs them in the interpreter.

The kernels are compiled with the very arguments that the ops would launch them with.
"""

import contextlib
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

from clkernels.backends.reference.prompts import Pool
from clkernels.backends.triton import etf, launching, ova, product, projection, prompts

ROOT = Path(__file__).resolve().parents[1]
CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
# What the smallest GPUs of these generations (sm_86, sm_89) give a block.
MOST_SHARED_BYTES = 99 * 1024
POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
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


def launches() -> list[Any]:
    launch = mock.Mock()
    with contextlib.ExitStack() as stack:
        for module in (etf, ova, product, prompts):
            stack.enter_context(mock.patch.object(module, "launch", launch))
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
        if isinstance(value, tuple):
            return tuple(type_of(item, (*path, i), param) for i, item in enumerate(value))
        special = isinstance(value, int) and not param.do_not_specialize
        if param.is_constexpr or (special and value == 1):
            constants[path] = value
            return "constexpr"
        if isinstance(value, torch.Tensor) or (special and value % 16 == 0):
            hints[path] = [["tt.divisibility", 16]]
        if isinstance(value, torch.Tensor):
            return POINTERS[value.dtype]
        return "i32" if isinstance(value, int) else "fp32"

    signature = {p.name: type_of(arguments[p.name], (p.num,), p) for p in kernel.params}
    return ASTSource(kernel, signature, constants, hints)


def compile_for_gpus(kernel: Any, _programs: int, *positional: Any, **named: Any) -> bool:
    options = launching.OPTIONS | {
        k: named.pop(k) for k in ("num_warps", "num_stages", "maxnreg") if k in named
    }
    source = source_of(kernel, dict(zip(kernel.arg_names, positional, strict=False)) | named)
    passed = True
    for capability in (80, 90):
        binary = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.asm["cubin"])
            usage = subprocess.check_output([str(CUOBJDUMP), "-res-usage", file.name], text=True)
        used = {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
        spilled, shared = used["STACK"] + used["LOCAL"], binary.metadata.shared
        fits = not spilled and shared <= MOST_SHARED_BYTES
        print(
            f"{'ok' if fits else 'FAILED'}: {kernel.__name__}, {positional[0].dtype} "
            f"{tuple(positional[0].shape)}, sm_{capability}: {used['REG']} registers, "
            f"{spilled} bytes spilled, {shared} bytes shared",
            flush=True,
        )
        passed &= fits
    return passed


def interpret() -> int:
    tests = [sys.executable, "-m", "pytest", "-q", "tests/ops", "-k", "interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    return subprocess.run(tests, cwd=ROOT, env=environment, check=False).returncode


if __name__ == "__main__":
    print(f"Triton {triton.__version__}")
    outcomes = [compile_for_gpus(*call.args, **call.kwargs) for call in launches()]
    sys.exit(interpret() or not all(outcomes))
