"""The `clkernels` command. Torch is loaded only once a command starts."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from typing import Any

from cltrain import fields
from cltrain.config import Config
from cltrain.errors import DivergedError, InputError, check_known
from cltrain.options import METHODS, PLUGINS, NaturalOptions, RefreshOptions
from cltrain.presets import PRESETS


def main(argv: Sequence[str] | None = None) -> int:
    parser, flags = _parser()
    arguments, unknown = parser.parse_known_args(argv)
    given = vars(arguments)
    command = given.pop("command")
    try:
        for word in unknown:
            check_known("option", word.partition("=")[0], flags if command == "run" else [])
        return int(importlib.import_module(f"cltrain.commands.{command}").main(**given))
    except (InputError, DivergedError) as error:
        print(f"clkernels: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("clkernels: interrupted", file=sys.stderr)
        return 130


def _parser() -> tuple[argparse.ArgumentParser, list[str]]:
    parser = argparse.ArgumentParser("clkernels", description="Fused continual-learning kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="train a method on a sequence of tasks",
        usage="clkernels run [options]",
        description="With no options: DER++ with refresh learning on a Fashion-MNIST sample.",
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
    commands.add_parser("info", help="show which backend serves each op, and why")
    commands.add_parser("check", help="compare every op with its reference, on this machine")

    run.add_argument("--out", metavar="DIR", help="For results.json. Default: a new one in runs/.")
    run.add_argument("--overwrite", action="store_true", help="Replace the results in --out.")
    run.add_argument(
        "--config",
        metavar="FILE",
        help="YAML with options, and maybe a sweep. A flag wins over it.",
    )
    run.add_argument(
        "--seeds", metavar="X", help="Run each of these, as in 0,1,2. Done ones are skipped."
    )
    flags = ["--out", "--overwrite", "--config", "--seeds"]
    sections: list[tuple[str, str, dict[str, type]]] = [
        ("the run", "", {"": Config}),
        ("the method", "method.", {name: method.options for name, method in METHODS.items()}),
        *((f"--add {name}", f"{name}.", {"": plugin.options}) for name, plugin in PLUGINS.items()),
        ("refresh learning", "refresh.", {"": RefreshOptions}),
        ("--optimizer natural", "natural.", {"": NaturalOptions}),
    ]
    for title, prefix, owners in sections:
        group = run.add_argument_group(title)
        for name, text in _help_texts(owners).items():
            flags.append(fields.flag(prefix + name))
            switch: Any = {"nargs": "?", "const": "true"} if prefix + name == "analyze" else {}
            group.add_argument(flags[-1], dest=prefix + name, metavar="X", help=text, **switch)
    return parser, flags


def _help_texts(owners: dict[str, type]) -> dict[str, str]:
    """For each option, what it means and its default, for each owner that has it."""
    meanings: dict[str, dict[str, list[str]]] = {}
    for owner, options in owners.items():
        for field, text in fields.describe(options):
            meanings.setdefault(field.name, {}).setdefault(
                text + _default(field.default), []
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
