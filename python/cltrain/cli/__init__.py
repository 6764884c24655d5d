"""The `clkernels` command. Each subcommand is a file here, and loads torch only once it starts."""

import contextlib
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from cltrain.cli import parser
from cltrain.errors import InputError, Notice, RunError, UnknownOption
from cltrain.options.fields import flag


# In this module `list` names the subcommand's module, once that is imported.
def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command, given = parser.parse(sys.argv[1:] if argv is None else [*argv])
        with _notices_as_lines():
            return int(importlib.import_module(f"cltrain.cli.{command}").main(**given))
    except (InputError, RunError) as error:
        if isinstance(error, UnknownOption):
            error = UnknownOption(flag(error.name), [*map(flag, error.known)])
        print(f"clkernels: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("clkernels: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


@contextlib.contextmanager
def _notices_as_lines() -> Iterator[None]:
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any) -> None:
        if issubclass(category, Notice):
            print(f"clkernels: note: {message}", file=sys.stderr)
        else:
            usual(message, category, *where)

    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = usual
