"""`clkernels check`: every op's fused kernel against the reference, on this machine's devices."""

import itertools
from collections.abc import Callable

import torch
from rich.table import Table
from torch import Tensor

import clkernels as ck
from cltrain import display
from cltrain.commands.info import devices

Draw = Callable[..., Tensor]

# Relative norms. In 16 bits the two may round a few elements to neighbouring values.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 5e-4}
_SHAPES = [(3,), (64, 33), (17, 5, 3, 3), (70001,)]


def _ascent(draw: Draw) -> list[Tensor]:
    updates = []
    for normalize, temperature in itertools.product((False, True), (0.0, 0.5)):
        params, grads, fishers = ([draw(*shape) for shape in _SHAPES] for _ in range(3))
        saved = [torch.zeros_like(param) for param in params]
        rng = torch.tensor([1, 2], device=params[0].device)
        ck.fisher_ascent_(
            params,
            grads,
            [fisher.abs() for fisher in fishers],
            lr=1.0,
            damping=0.5,
            temperature=temperature,
            rng=rng,
            saved=saved,
            normalize=normalize,
        )
        updates.append(torch.cat([(p - s).flatten() for p, s in zip(params, saved, strict=True)]))
    return updates


def _squares(draw: Draw) -> list[Tensor]:
    totals = [draw(*shape).float() for shape in _SHAPES]
    ck.accumulate_squares_(totals, [draw(11, *shape) for shape in _SHAPES])
    return totals


CASES: dict[str, Callable[[Draw], list[Tensor]]] = {
    "fisher_ascent_": _ascent,
    "accumulate_squares_": _squares,
}


def _outputs(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    with ck.use_backend(backend):
        outputs = CASES[op](
            lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)
        )
    return [output.cpu().double() for output in outputs]


def _error(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> float:
    found = _outputs(op, backend, device, dtype)
    expected = _outputs(op, "reference", torch.device("cpu"), dtype)
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def main() -> int:
    table = Table("op", "device", "backend", "dtype", "error", "verdict", box=display.BOX)
    verdicts, reasons = [], set()
    for device, (dtype, tolerance) in itertools.product(devices(), TOLERANCES.items()):
        for op, (backend, reason) in ck.explain_backends(device, dtype).items():
            if backend == "reference":
                shown, verdict = "", "skipped"
                reasons.add(reason)
            else:
                error = _error(op, backend, device, dtype)
                shown, verdict = f"{error:.1e}", "passed" if error <= tolerance else "failed"
            verdicts.append(verdict)
            table.add_row(
                op, str(device), backend, str(dtype).removeprefix("torch."), shown, verdict
            )
    console = display.console()
    console.print(table)
    for reason in sorted(reasons):
        console.print(f"Skipped, with no kernel to check: {reason}")
    console.print(", ".join(f"{verdicts.count(v)} {v}" for v in ("passed", "failed", "skipped")))
    return int("failed" in verdicts)
