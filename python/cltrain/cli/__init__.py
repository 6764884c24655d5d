"""The `clkernels` command. Torch is loaded only once a command starts."""

import argparse
import contextlib
import importlib
import io
import itertools
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cltrain.config import fields
from cltrain.config.options import METHODS, PLUGINS, NaturalOptions, RefreshOptions
from cltrain.config.presets import PRESETS
from cltrain.config.settings import Config
from cltrain.errors import InputError, Notice, RunError, check_known

_SWITCHES = [name for name, hint in Config.__annotations__.items() if hint in (bool, bool | None)]


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a class name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser, flags = _parser(_method_to_explain(words))
    arguments, unknown = parser.parse_known_args(words)
    given = vars(arguments)
    command = given.pop("command")
    try:
        for word in unknown:
            check_known("option", word.partition("=")[0], flags if command == "run" else [])
        with _notices_as_lines():
            return int(importlib.import_module(f"cltrain.cli.{command}").main(**given))
    except (InputError, RunError) as error:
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


def _method_to_explain(words: list[str]) -> str | None:
    """`run --method er --help` shows the options of that method alone."""
    if not {"-h", "--help"} & set(words):
        return None
    parts = [part for word in words for part in word.lower().split("=")]
    pairs = itertools.pairwise(parts)
    return next((name for flag, name in pairs if flag == "--method" and name in METHODS), None)


def _parser(method: str | None) -> tuple[argparse.ArgumentParser, list[str]]:
    parser = argparse.ArgumentParser("clkernels", description="Fused continual-learning kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="train a method on a sequence of tasks",
        usage="clkernels run [options]",
        description=f"{method}: {METHODS[method].summary}."
        if method
        else "With no options: DER++ with refresh learning on a Fashion-MNIST sample.",
        epilog=f"Methods: {', '.join(METHODS)}. Presets: {', '.join(PRESETS)}.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    report = commands.add_parser("report", help="make one page of figures and tables from results")
    report.add_argument("folders", nargs="+", metavar="DIR", help="Searched for results.json.")
    report.add_argument("--out", metavar="DIR", help="Default: report/ in the first DIR.")
    report.add_argument(
        "--baseline", metavar="X", help="A setting's name or folder, for the paired differences."
    )
    predict = commands.add_parser("predict", help="name the class of each image, by a trained run")
    predict.add_argument("folder", metavar="DIR", help="The run's --out, or a checkpoint file.")
    predict.add_argument("files", nargs="+", metavar="FILE", help="Images, folders, .npy or .npz.")
    predict.add_argument("--device", default="auto", metavar="X", help="Default: a GPU, if any.")
    listing = commands.add_parser("list", help="show the methods, data sets and presets")
    listing.add_argument("what", nargs="?", choices=["methods", "datasets", "presets"])
    commands.add_parser("info", help="show which backend serves each op, and why")
    check = commands.add_parser("check", help="compare every kernel with its reference, here")
    check.add_argument("--device", metavar="X", help="Default: the CPU and every GPU.")
    check.add_argument("--strict", action="store_true", help="Also fail if a kernel is skipped.")

    run.add_argument(
        "--out",
        metavar="DIR",
        help="For results.json and checkpoints. Default: a new one in runs/.",
    )
    run.add_argument("--overwrite", action="store_true", help="Replace the results in --out.")
    run.add_argument("--resume", action="store_true", help="Go on from the checkpoint in --out.")
    run.add_argument(
        "--continue-from", metavar="DIR", help="A finished run, to learn --dataset's new classes."
    )
    run.add_argument(
        "--config",
        metavar="FILE",
        help="YAML with options, and maybe a sweep. A flag wins over it.",
    )
    run.add_argument(
        "--seeds", metavar="X", help="Run each of these, as in 0,1,2. Done ones are skipped."
    )
    flags = ["--out", "--overwrite", "--resume", "--continue-from", "--config", "--seeds"]
    methods = METHODS if method is None else {method: METHODS[method]}
    plugins = [name for name in PLUGINS if method is None or name in METHODS[method].plugins]
    defaults = {} if method is None else METHODS[method].defaults
    sections: list[tuple[str, str, dict[str, type]]] = [
        ("the run", "", {"": Config}),
        ("the method", "method.", {name: own.options for name, own in methods.items()}),
        *((f"--add {name}", f"{name}.", {"": PLUGINS[name].options}) for name in plugins),
        ("refresh learning", "refresh.", {"": RefreshOptions}),
        ("--optimizer natural", "natural.", {"": NaturalOptions}),
    ]
    for title, prefix, owners in sections:
        group = run.add_argument_group(title)
        for name, text in _help_texts(owners, {} if prefix else defaults).items():
            flags.append(fields.flag(prefix + name))
            switch: Any = {"nargs": "?", "const": "true"} if prefix + name in _SWITCHES else {}
            group.add_argument(flags[-1], dest=prefix + name, metavar="X", help=text, **switch)
    return parser, flags


def _help_texts(owners: dict[str, type], defaults: Mapping[str, Any]) -> dict[str, str]:
    """For each option, what it means and its default, for each owner that has it."""
    meanings: dict[str, dict[str, list[str]]] = {}
    for owner, options in owners.items():
        for field, text in fields.describe(options):
            meanings.setdefault(field.name, {}).setdefault(
                text + _default(defaults.get(field.name, field.default)), []
            ).append(owner)
    return {
        name: " ".join(
            f"[{', '.join(users)}] {text}".removeprefix("[] ") for text, users in texts.items()
        ).replace("%", "%%")
        for name, texts in meanings.items()
    }


def _default(value: Any) -> str:
    shown = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return "" if shown is None or shown == "" else f" Default: {shown}."
