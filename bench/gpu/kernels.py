"""The step `kernels`: what only a GPU can show of the Triton kernels, at a real model's sizes."""

import collections
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

import clkernels as ck
from bench.gpu.machine import Machine
from bench.gpu.table import Row, Rows, aimed, checked
from clkernels.backends.triton import etf
from clkernels.ops.batch_norm import segment_batch_norm
from cltrain.training import devices

# The channels and the side of ResNet-18's four stages on CIFAR, and DER++'s three batches.
STAGES, SEGMENTS = [(64, 32), (128, 16), (256, 8), (512, 4)], [32, 32, 32]
DTYPES = torch.float32, torch.bfloat16


def rows(machine: Machine) -> Rows:
    with ck.use_backend(machine.backends[-1]), devices.tf32(machine.device, True):
        for part in (own_shapes, rounding, products, batch_norm, gradient_squares):
            yield from part(machine)


def _images(machine: Machine, samples: int, channels: int, side: int, **options: Any) -> Tensor:
    shape = samples, side if machine.is_gpu else 2, side if machine.is_gpu else 2, channels
    return torch.randn(shape, device=machine.device, **options).movedim(3, 1)


def _normalizing(
    machine: Machine, sizes: list[int], channels: int, side: int, dtype: torch.dtype
) -> tuple[Callable[[], object], Callable[[], object], int]:
    """BatchNorm and ReLU with their gradient: ours, torch's, and the bytes that ours must move."""
    inputs, grad = (_images(machine, sum(sizes), channels, side, dtype=dtype) for _ in range(2))
    vectors = [torch.rand(channels, device=machine.device) for _ in range(2)]
    leaves = [tensor.requires_grad_() for tensor in (inputs, *vectors)]

    def ours() -> object:
        output = segment_batch_norm(inputs, sizes, *vectors, relu=True)
        return torch.autograd.grad(output, leaves, grad)

    def plain() -> object:
        """The whole batch as one segment, which is the least that torch's own layer could take."""
        output = F.batch_norm(inputs, None, None, vectors[0], vectors[1], training=True).relu_()
        return torch.autograd.grad(output, leaves, grad)

    return ours, plain, 8 * inputs.nbytes


def own_shapes(machine: Machine) -> Rows:
    def step(sizes: list[int]) -> None:
        for channels, side in STAGES:
            _normalizing(machine, sizes, channels, side, torch.float32)[0]()

    compiled = mock.Mock(return_value=None)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = compiled
        step(SEGMENTS)
        usual = compiled.call_count
        for sizes in ([7, 32, 32], [1, 32, 32], [32]):
            step(sizes)
    more = compiled.call_count - usual
    what = "BatchNorm's binaries for a step of ResNet-18, and for short batches after it"
    yield checked(what, f"{usual}, and {more} more", not more)
    start = time.perf_counter()
    with ck.check_calls() as checks:
        step(SEGMENTS)
    verdicts = collections.Counter(check.verdict for check in checks)
    worst = max((check.error or 0 for check in checks), default=0)
    result = f"{verdicts['passed']} of {len(checks)} kinds of call pass, within {worst:.1e}, "
    result += f"in {time.perf_counter() - start:.2f} s"
    holds = verdicts["passed"] == 2 * len(STAGES) * machine.is_gpu
    yield checked("Those binaries against the reference", result, holds)


def rounding(machine: Machine) -> Rows:
    inputs, grads = torch.rand(2, 8, 256, 128, device=machine.device)
    total = inputs.new_zeros(128, 128)
    ck.accumulate_gradient_squares_(total, inputs, grads)
    bias = float((total / (grads.double().mT @ inputs.double()).square().sum(0)).mean()) - 1
    yield checked("The mean error of squared TF32 products", f"{bias:+.1e}", abs(bias) < 1e-4)
    keys = torch.randn(500, 768, device=machine.device)
    basis = torch.linalg.qr(keys[:200].T).Q.T
    ours, plain = (
        float((left.double() @ basis.double().T).norm() / keys.norm())
        for left in (ck.project_keys(keys, basis), keys - keys @ basis.T @ basis)
    )
    result = f"{ours:.1e}; plain torch {plain:.1e}"
    yield checked("What `project_keys` leaves along the basis", result, ours < 1.5 * plain + 1e-5)


def _beside_plain(machine: Machine, what: str, call: Callable[[], object]) -> Row:
    ours = machine.seconds(call)
    with ck.use_backend("reference"):
        speedup = machine.seconds(call) / ours
    return aimed(Row(what, f"{1e6 * ours:.1f} µs, {speedup:.2f}× plain torch"), "1×", speedup >= 1)


def _row_ops(machine: Machine, count: int, dtype: torch.dtype) -> Iterator[tuple[str, Any]]:
    draw = functools.partial(torch.randn, device=machine.device, dtype=dtype)
    features, vertices, keys = draw(count, 768), draw(200, 768), draw(5, 100, 768)
    weight, prompts = draw(200, 2, 768), draw(5, 100, 8, 768 if machine.is_gpu else 1)
    labels = torch.arange(count, device=machine.device) % 200
    yield "etf_classify", lambda: ck.etf_classify(features, vertices)
    yield "etf_logits", lambda: ck.etf_logits(features, vertices)
    yield "ova_loss", lambda: ck.ova_loss(features, weight, labels)
    yield "project_keys", lambda: ck.project_keys(features, vertices)
    yield "prompt_mix", lambda: ck.prompt_mix(features, keys, prompts, attention=keys, frozen=90)


def products(machine: Machine) -> Rows:
    count = 128 if machine.is_gpu else 2
    for dtype in DTYPES:
        for op, call in _row_ops(machine, count, dtype):
            yield _beside_plain(machine, f"`{op}`, {count} × 768, {dtype}", call)
        shapes = (count * count, 768), (16 * count, 768)
        operands = [torch.randn(shape, device=machine.device, dtype=dtype) for shape in shapes]
        classify = functools.partial(ck.etf_classify, *operands)
        fused = machine.seconds(classify)
        with mock.patch.object(etf, "MOST_SCORES", 1 << 62):
            stored = machine.seconds(classify)
        result = f"{1e6 * fused:.0f} µs; {1e6 * stored:.0f} µs with the scores stored"
        yield Row(f"`etf_classify`, {count * count} × {16 * count} scores, {dtype}", result)


def batch_norm(machine: Machine) -> Rows:
    for dtype in DTYPES:
        for channels, side in STAGES:
            ours, plain, moved = _normalizing(machine, SEGMENTS, channels, side, dtype)
            seconds = machine.seconds(ours)
            speedup = machine.seconds(plain) / seconds
            result = f"{1e6 * seconds:.1f} µs, {moved / seconds / 1e9:.0f} GB/s, "
            what = f"BatchNorm and ReLU both ways, {channels} channels, {dtype}"
            yield aimed(Row(what, f"{result}{speedup:.2f}× torch's"), "1×", speedup >= 1)


def gradient_squares(machine: Machine) -> Rows:
    samples = 32 if machine.is_gpu else 1
    for channels, outputs, side in ((3, 64, 32), (20, 20, 32), (64, 64, 32), (512, 512, 4)):
        total = torch.zeros(outputs, channels, 3, 3, device=machine.device)
        images = (_images(machine, samples, width, side) for width in (channels, outputs))
        call = functools.partial(ck.accumulate_gradient_squares_, total, *images, padding=1)
        what = f"`accumulate_gradient_squares_`, {channels} to {outputs} channels"
        yield _beside_plain(machine, what, call)
