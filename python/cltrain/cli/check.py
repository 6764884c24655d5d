"""`clkernels check`: every fused kernel against the reference, or a method of the user's own."""

from typing import Any

import torch
from rich.table import Table

import clkernels as ck
from cltrain import authoring
from cltrain.authoring.trial import Trial
from cltrain.errors import InputError
from cltrain.options.fields import flag
from cltrain.progress import display
from cltrain.training import devices

_DTYPES = torch.float32, torch.bfloat16, torch.float16


def main(device: str | None = None, strict: bool = False, **options: Any) -> int:
    """Returns 1 if a check has failed."""
    if not options.keys() & {"method", "add"}:
        for name in options:
            raise InputError(f"{flag(name)} has no effect without --method or --add")
        return _check_kernels(device, strict)
    if device not in (None, "cpu"):
        raise InputError("a method is checked on the CPU, where runs repeat exactly: omit --device")
    return _check_method(Trial.of(options), strict)


def _check_method(trial: Trial, strict: bool) -> int:
    console, findings = display.console(), authoring.findings(trial)
    for question, fault, _, advice in findings:
        answer = "Yes." if fault is None else f"No. {fault}"
        console.print(f"{question} {answer} {advice}".strip(), soft_wrap=True)
    return int(any(finding.fault and (finding.fails or strict) for finding in findings))


def _check_kernels(device: str | None, strict: bool) -> int:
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
