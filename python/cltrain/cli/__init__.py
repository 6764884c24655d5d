"""The `clkernels` command.

Each subcommand is a file here, with `add_flags(parser, words)` and `main(**flags)`. Only the file
that is asked for is imported, and it loads torch only once its `main` needs it.
"""

import argparse
import contextlib
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from cltrain.errors import InputError, Notice, RunError, UnknownOption
from cltrain.options.fields import flag

COMMANDS = {
    "run": "train a method on a sequence of tasks",
    "report": "make one page of figures and tables from results",
    "predict": "name the class of each image or text, by a trained run",
    "export": "write a run's classifier as .pt2 or .onnx",
    "cache": "show or clear the store of frozen features",
    "list": "show the methods, data sets and presets",
    "info": "show which backend serves each op, and why",
    "check": "compare every kernel with its reference, or check a method of your own",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[1:] if argv is None else [*argv]
    is_brief = argv is None and words[:1] in (["predict"], ["report"])
    try:
        with _notices_as_lines(), _collecting_seldom() if is_brief else contextlib.nullcontext():
            return _carry_out(words)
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


def _carry_out(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("clkernels", description="Fused continual-learning kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {
        name: commands.add_parser(name, help=text, argument_default=argparse.SUPPRESS)
        for name, text in COMMANDS.items()
    }
    if not words or words[0] not in COMMANDS:
        parser.parse_args(words[:1])  # It shows the help or an error, and exits.
    command, own = importlib.import_module(f"cltrain.cli.{words[0]}"), parsers[words[0]]
    command.add_flags(own, words[1:])
    given, unknown = own.parse_known_args(words[1:])
    if unknown:
        flags = [name for action in own._actions for name in action.option_strings]
        word = unknown[0].partition("=")[0]
        raise InputError(str(UnknownOption(word, [] if word in flags else flags)))
    return int(command.main(**vars(given)))


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """For a brief command in a process of its own, whose time goes into importing.

    The garbage collector would search the libraries' objects again and again, and at the exit.
    """
    gc.set_threshold(1_000_000)
    yield
    gc.freeze()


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
