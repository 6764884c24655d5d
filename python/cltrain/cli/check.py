"""`clkernels check`: every fused kernel against the reference, on this machine's devices."""

import torch
from rich.table import Table

import clkernels as ck
from cltrain.engine import devices
from cltrain.output import display

_DTYPES = torch.float32, torch.bfloat16, torch.float16


def main(device: str | None = None, strict: bool = False) -> int:
    table = Table("op", "device", "backend", "dtype", "error", "verdict", box=display.BOX)
    checks = []
    for place in devices.available() if device is None else [devices.pick(device)]:
        for check in ck.check_kernels(place, dtypes=_DTYPES, replace=False):
            error = "" if check.error is None else f"{check.error:.1e}"
            dtype = str(check.dtype).removeprefix("torch.")
            table.add_row(check.op, str(place), check.backend, dtype, error, check.verdict)
            checks.append(check)
    console, verdicts = display.console(), [check.verdict for check in checks]
    console.print(table)
    for verdict, reason in sorted({(c.verdict, c.reason) for c in checks if c.reason}):
        console.print(f"{verdict.title()}: {reason}")
    console.print(", ".join(f"{verdicts.count(v)} {v}" for v in ("passed", "failed", "skipped")))
    return int("failed" in verdicts or (strict and set(verdicts) != {"passed"}))
