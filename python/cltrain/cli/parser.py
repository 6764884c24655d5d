"""The flags of every subcommand, and their help."""

import argparse
import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

from cltrain.errors import check_known
from cltrain.options import fields
from cltrain.options.presets import PRESETS
from cltrain.options.run import Config, NaturalOptions, RefreshOptions
from cltrain.options.sweep_file import TuneOptions
from cltrain.options.sweep_options import Layout, SlurmOptions
from cltrain.strategy import registry
from cltrain.strategy.registry import METHOD, PLUGIN
from cltrain.strategy.resolving import group_of, listed

_SWITCHES = [f.name for f in dataclasses.fields(Config) if f.type in (bool, bool | None)]
_OPTIONAL_VALUE: dict[str, Any] = {"nargs": "?", "const": "true"}
_OF_FOLDERS = {
    "--out": ("DIR", "For results.json and checkpoints. Default: a new one in runs/."),
    "--overwrite": (None, "Replace the results in --out."),
    "--resume": (None, "Go on from the checkpoint in --out."),
    "--continue-from": ("DIR", "A finished run, to go on with --dataset's samples."),
    "--config": ("FILE", "YAML with options, and maybe a sweep. A flag wins over it."),
    "--seeds": ("X", "Run each of these, as in 0,1,2. Done ones are skipped."),
    "--jobs": ("N", "Runs of a sweep at a time, spread over the GPUs or the cores. Default: 1."),
    "--launcher": ("X", "local, or slurm to submit a sweep as a job array. Default: local."),
}


def parse(words: list[str]) -> tuple[str, dict[str, Any]]:
    """The subcommand, and the arguments of its `main`. A run's options stay text."""
    parser = argparse.ArgumentParser("clkernels", description="Fused continual-learning kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run",
        help="train a method on a sequence of tasks",
        usage="clkernels run [options]",
        description="With no options: DER++ with refresh learning on a Fashion-MNIST sample.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    check = _add_other_commands(commands)
    for flag, (metavar, text) in _OF_FOLDERS.items():
        kind: Any = {"metavar": metavar} if metavar else {"action": "store_true"}
        run.add_argument(flag, help=text, **kind)
    asks_for_help = bool({"-h", "--help"} & set(words))
    if words[:1] == ["run"] and asks_for_help:
        _explain(run, words)
    elif words[:1] in (["run"], ["check"]) and not asks_for_help:
        _accept_options(run if words[0] == "run" else check, words)
    arguments, unknown = parser.parse_known_args(words)
    flags = [*_OF_FOLDERS, *map(fields.flag, vars(Config()))] * (words[0] == "run")
    for word in unknown:
        check_known("option", word.partition("=")[0], [] if word in flags else flags)
    given = vars(arguments)
    return given.pop("command"), given


def _add_other_commands(commands: Any) -> argparse.ArgumentParser:
    """Returns the parser of `check`."""
    report = commands.add_parser("report", help="make one page of figures and tables from results")
    report.add_argument("folders", nargs="+", metavar="DIR", help="Searched for results.json.")
    report.add_argument("--out", metavar="DIR", help="Default: report/ in the first DIR.")
    report.add_argument(
        "--baseline", metavar="X", help="A setting's name or folder, for the paired differences."
    )
    for name, text in _help_texts({"": Layout}, {}).items():
        report.add_argument(f"--table.{name}", dest=name, metavar="X", help=text)
    naming = 'Rename a row or a column of the table, as in "derpp=DER++". It may be repeated.'
    report.add_argument("--name", dest="names", action="append", metavar="OLD=NEW", help=naming)
    report.add_argument("--pdf", action="store_true", help="Also compile the table, with pdflatex.")
    for name, what in (("lipschitz", "L"), ("smoothness", "β"), ("loss-bound", "largest value")):
        report.add_argument(f"--{name}", metavar="X", help=f"The loss's {what}, for the bounds.")
    predict = commands.add_parser("predict", help="name the class of each image, by a trained run")
    predict.add_argument("folder", metavar="DIR", help="The run's --out, or a checkpoint file.")
    predict.add_argument("files", nargs="+", metavar="FILE", help="Images, folders, .npy or .npz.")
    predict.add_argument("--device", default="auto", metavar="X", help="Default: a GPU, if any.")
    predict.add_argument("--top-k", metavar="K", help="Show K classes, with their probabilities.")
    predict.add_argument(
        "--min-confidence",
        metavar="P",
        help='Answer "unknown" far from the known classes: try 0.8.',
    )
    predict.add_argument(
        "--min-probability", metavar="P", help='Answer "unknown" below this probability.'
    )
    export = commands.add_parser("export", help="write a run's classifier as .pt2 or .onnx")
    export.add_argument("folder", metavar="DIR", help="The run's --out, or a checkpoint file.")
    export.add_argument("file", metavar="FILE", help="Its ending chooses the format.")
    export.add_argument("--overwrite", action="store_true", help="Replace FILE.")
    export.add_argument("--confidence", action="store_true", help="Also return the confidence.")
    for command in (predict, export):
        command.add_argument("--method", metavar="X", help="Where the run's own method lies now.")
        command.add_argument("--add", metavar="X", help="Where the run's own plug-ins lie now.")
    listing = commands.add_parser("list", help="show the methods, data sets and presets")
    listing.add_argument("what", nargs="?", choices=["methods", "datasets", "presets"])
    commands.add_parser("info", help="show which backend serves each op, and why")
    check: argparse.ArgumentParser = commands.add_parser(
        "check",
        help="compare every kernel with its reference, or check a method of your own",
        epilog="With --method or --add, it also takes the options of `clkernels run`.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    check.add_argument("--device", metavar="X", help="For kernels. Default: the CPU and every GPU.")
    strict = "Also fail if a kernel is skipped, or a method's step cannot be captured."
    check.add_argument("--strict", action="store_true", help=strict)
    check.add_argument("--method", metavar="X", help="Check this method, as in my_file:MyClass.")
    check.add_argument("--add", metavar="X", help="Check these plug-ins, by default on finetune.")
    return check


def _accept_options(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Any dotted flag is taken, since only its class can say whether it exists."""
    taken = ("device", "method", "add") if words[0] == "check" else ()
    for name in vars(Config()).keys() - taken:
        parser.add_argument(fields.flag(name), **_OPTIONAL_VALUE if name in _SWITCHES else {})
    dotted = (re.match(r"--([^=\s]+)\.([^=.\s]+)(=|$)", word) for word in words)
    for group, name in {found.group(1, 2) for found in dotted if found}:
        key = f"{group}.{name.replace('-', '_')}"
        parser.add_argument(f"--{group}.{name}", dest=key, **_OPTIONAL_VALUE)


def _explain(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Adds every option with its help. With --method, only that method's are shown."""
    parts = [part for word in words for part in word.split("=", 1)]
    given, names = dict(itertools.pairwise(parts)), registry.built_in(METHOD)
    chosen = [given["--method"]] if "--method" in given else list(names)
    methods = dict(registry.find(name, METHOD) for name in chosen)
    accepted = [
        n for n in registry.built_in(PLUGIN) if any(n in m.accepts for m in methods.values())
    ]
    plugins = dict(
        registry.find(name, PLUGIN) for name in [*accepted, *listed(given.get("--add", ""))]
    )
    defaults: Mapping[str, Any] = {}
    if "--method" in given:
        ((name, kind),) = methods.items()
        summary = (kind.__doc__ or "").strip().partition("\n")[0]
        parser.description, defaults = f"{name}: {summary}".replace("%(", "% ("), kind.defaults
    parser.epilog = (
        f"Methods: {', '.join(names | registry.installed())}. Presets: {', '.join(PRESETS)}."
    )
    sections: list[tuple[str, str, dict[str, type]]] = [
        ("the run", "", {"": Config}),
        ("the method", "method.", {name: kind.Options for name, kind in methods.items()}),
        *(
            (f"--add {name}", f"{group_of(name)}.", {"": kind.Options})
            for name, kind in plugins.items()
        ),
        ("refresh learning", "refresh.", {"": RefreshOptions}),
        ("--optimizer natural", "natural.", {"": NaturalOptions}),
        ("a sweep file's tune grid", "tune.", {"": TuneOptions}),
        ("a sweep's table", "table.", {"": Layout}),
        ("--launcher slurm", "slurm.", {"": SlurmOptions}),
    ]
    for title, prefix, owners in sections:
        group = parser.add_argument_group(title)
        for name, text in _help_texts(owners, {} if prefix else defaults).items():
            switch = _OPTIONAL_VALUE if prefix + name in _SWITCHES else {}
            group.add_argument(fields.flag(prefix + name), metavar="X", help=text, **switch)


def _help_texts(owners: dict[str, type], defaults: Mapping[str, Any]) -> dict[str, str]:
    """For each option, what it means and its default, for each method that has it."""
    meanings: dict[str, dict[str, list[str]]] = {}
    for owner, options in owners.items():
        for field, text in fields.describe(options):
            default = _shown(defaults.get(field.name, fields.default_of(field)))
            meanings.setdefault(field.name, {}).setdefault(text + default, []).append(owner)
    return {
        name: " ".join(
            f"[{', '.join(users)}] {text}" if len(owners) > 1 else text
            for text, users in texts.items()
        ).replace("%", "%%")
        for name, texts in meanings.items()
    }


def _shown(default: Any) -> str:
    if default is dataclasses.MISSING:
        return " It must be given."
    shown = ",".join(map(str, default)) if isinstance(default, tuple | list) else default
    return "" if shown is None or shown == "" else f" Default: {shown}."
