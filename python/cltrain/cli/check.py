"""`clkernels check`: every fused kernel against the reference, or a method of the user's own."""

import argparse
from typing import Any

from rich.table import Table

from cltrain.cli.run import accept_options
from cltrain.errors import InputError
from cltrain.options.fields import flag
from cltrain.progress import display


def add_flags(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.epilog = "With --method or --add, it also takes the options of `clkernels run`."
    parser.add_argument(
        "--device", metavar="X", help="For kernels. Default: the CPU and every GPU."
    )
    strict = "Also fail if a kernel is skipped, or a method's step cannot be captured."
    parser.add_argument("--strict", action="store_true", help=strict)
    parser.add_argument("--method", metavar="X", help="Check this method, as in my_file:MyClass.")
    parser.add_argument("--add", metavar="X", help="Check these plug-ins, by default on finetune.")
    if not {"-h", "--help"} & set(words):
        accept_options(parser, words, taken=("device", "method", "add"))


def main(device: str | None = None, strict: bool = False, **options: Any) -> int:
    """Returns 1 if a check has failed."""
    if not options.keys() & {"method", "add"}:
        if options:
            raise InputError(f"{flag(next(iter(options)))} has no effect without --method or --add")
        return _check_kernels(device, strict)
    if device not in (None, "cpu"):
        raise InputError("a method is checked on the CPU, where runs repeat exactly: omit --device")
    return _check_method(options, strict)


def _check_method(options: dict[str, Any], strict: bool) -> int:
    from cltrain import authoring

    console, findings = display.console(), authoring.findings(authoring.Trial.of(options))
    for question, fault, _, advice in findings:
        answer = "Yes." if fault is None else f"No. {fault}"
        console.print(f"{question} {answer} {advice}".strip(), soft_wrap=True)
    return int(any(finding.fault and (finding.fails or strict) for finding in findings))


def _check_kernels(device: str | None, strict: bool) -> int:
    import torch

    import clkernels as ck
    from cltrain.training import devices

    dtypes = torch.float32, torch.bfloat16, torch.float16
    table = Table("op", "device", "backend", "dtype", "error", "verdict", box=display.BOX)
    checks = []
    for place in devices.available() if device is None else [devices.pick(device)]:
        for check in ck.check_kernels(place, dtypes=dtypes, replace=False):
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
