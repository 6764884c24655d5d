"""`clkernels info`."""

import argparse
import platform

from rich.table import Column, Table

from cltrain.progress import display


def add_flags(_parser: argparse.ArgumentParser, _words: list[str]) -> None:
    """It has none."""


def main() -> int:
    """Prints the versions, and the backend of each op on each device."""
    import torch

    import clkernels as ck
    from cltrain.training import devices

    console = display.console()
    python = platform.python_version()
    console.print(f"clkernels {ck.__version__}, torch {torch.__version__}, Python {python}")
    table = Table(Column("op", no_wrap=True), "device", "backend", "why", box=display.BOX)
    for device in devices.available():
        if device.type == "cuda":
            console.print(f"{device}: {torch.cuda.get_device_name(device)}")
        for op, choice in ck.explain_backends(device).items():
            table.add_row(op, str(device), choice.backend, choice.reason)
    console.print(table)
    if not torch.cuda.is_available():  # on a login node, say: is the GPU side ready all the same?
        for reason in dict.fromkeys(
            choice.reason for choice in ck.explain_backends("cuda").values()
        ):
            console.print(f"GPU: {reason}")
    return 0
