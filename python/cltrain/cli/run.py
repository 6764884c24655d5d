"""`clkernels run`: one run, or a sweep."""

import argparse
import dataclasses
import itertools
import re
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cltrain import sweep
from cltrain.errors import DivergedError, InputError
from cltrain.options import fields, sweep_file
from cltrain.options.presets import PRESETS
from cltrain.options.run import GROUPS, Config, NaturalOptions, RefreshOptions
from cltrain.strategy import registry
from cltrain.strategy.registry import METHOD, PLUGIN
from cltrain.strategy.resolving import group_of, listed, resolve_for_data
from cltrain.sweep import study

_SWITCHES = [f.name for f in dataclasses.fields(Config) if f.type in (bool, bool | None)]
_OPTIONAL_VALUE: dict[str, Any] = {"nargs": "?", "const": "true"}
_WORDS = dict.fromkeys(_SWITCHES, _OPTIONAL_VALUE) | {"score_after": {"nargs": "+"}}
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


def add_flags(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """A run's options stay text here. `resolve` gives them their types."""
    parser.usage = "clkernels run [options]"
    parser.description = "With no options: DER++ with refresh learning on a Fashion-MNIST sample."
    for flag, (metavar, text) in _OF_FOLDERS.items():
        kind: Any = {"metavar": metavar} if metavar else {"action": "store_true"}
        parser.add_argument(flag, help=text, **kind)
    if {"-h", "--help"} & set(words):
        _explain(parser, words)
    else:
        accept_options(parser, words)


def accept_options(
    parser: argparse.ArgumentParser, words: list[str], taken: Collection[str] = ()
) -> None:
    """Any dotted flag is accepted, since only its class can say whether it exists."""
    parser.allow_abbrev = False
    for name in vars(Config()):
        if name not in taken:
            parser.add_argument(fields.flag(name), **_WORDS.get(name, {}))
    dotted = (re.match(r"--([^=\s]+)\.([^=.\s]+)(=|$)", word) for word in words)
    for group, name in {found.group(1, 2) for found in dotted if found}:
        key = f"{group}.{name.replace('-', '_')}"
        parser.add_argument(f"--{group}.{name}", dest=key, **_OPTIONAL_VALUE)


def _explain(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """Adds every option with its help. Those of a method or a plug-in need its class, and torch."""
    given = dict(itertools.pairwise(part for word in words for part in word.split("=", 1)))
    plugins, defaults = listed(given.get("--add", "")), {}
    sections: list[tuple[str, str, type]] = [(str(group.__doc__), "", group) for group in GROUPS]
    if "--method" in given:
        name, kind = registry.find(given["--method"], METHOD)
        summary = (kind.__doc__ or "").strip().partition("\n")[0]
        parser.description, defaults = f"{name}: {summary}".replace("%(", "% ("), kind.defaults
        sections.append((f"--method {name}", "method.", kind.Options))
        plugins = [*kind.accepts, *plugins]
    for name, kind in dict(registry.find(plugin, PLUGIN) for plugin in plugins).items():
        sections.append((f"--add {name}", f"{group_of(name)}.", kind.Options))
    sections += [
        ("Refresh learning", "refresh.", RefreshOptions),
        ("--optimizer natural", "natural.", NaturalOptions),
        ("A sweep file's tune grid", "tune.", sweep_file.TuneOptions),
        ("A sweep's table", "table.", sweep_file.Layout),
        ("--launcher slurm", "slurm.", sweep_file.SlurmOptions),
    ]
    for title, prefix, options in sections:
        group = parser.add_argument_group(title.removesuffix("."))
        for name, text in fields.help_texts(options, {} if prefix else defaults).items():
            taken = _WORDS.get(prefix + name, {})
            group.add_argument(fields.flag(prefix + name), metavar="X", help=text, **taken)
    parser.epilog = (
        "For a method's own options, and those of its plug-ins: clkernels run --method NAME --help."
        f" Methods: {', '.join(registry.built_in(METHOD) | registry.installed())}."
        f" Presets: {', '.join(PRESETS)}."
    )


def main(
    out: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    continue_from: str | None = None,
    config: str | None = None,
    **flags: Any,
) -> int:
    """Trains one run or a whole sweep, and prints the results."""
    stored = {} if config is None else sweep_file.read_config(Path(config).expanduser())
    stored_out = stored.pop("out", None)
    folder = Path(str(out or stored_out)).expanduser() if out or stored_out else None
    asked = stored | flags
    if str(asked.get("jobs", 1)) != "1" and asked.get("launcher", "local") == "local":
        sweep.start_forkserver()
    try:
        planned = study.plan(stored, flags)
        if isinstance(planned, dict) and not (resume or continue_from):
            method = resolve_for_data(planned).config.method
            folder = folder or _new_folder(method)
    except InputError as error:
        if config is None:
            raise
        raise InputError(f"{error} (with {config})") from error
    if isinstance(planned, dict):
        if folder is None and resume:
            raise InputError("--resume needs the --out of the run")
        source = Path(continue_from).expanduser() if continue_from else None
        return _run_one(planned, folder or _new_folder("continued"), source, overwrite, resume)
    if continue_from or (resume and overwrite):
        raise InputError("a sweep takes no --continue-from, nor --resume with --overwrite")
    if folder is None:  # a config's folder keeps its name, so that running it again goes on
        method = planned.runs[0].method
        folder = Path("runs", Path(config).stem) if config else _new_folder(method)
    from cltrain.sweep.sweeper import Sweep

    return Sweep(planned, folder, overwrite).run()


def _run_one(
    options: dict[str, Any], folder: Path, source: Path | None, overwrite: bool, resume: bool
) -> int:
    from cltrain import runner
    from cltrain.progress import display

    request = runner.Request(options, folder, source, overwrite, resume, owns_process=True)
    try:
        outcome = runner.execute(request, progress=True)
    except DivergedError as error:
        display.show_results(error.results, folder)
        raise
    display.show_results(outcome, folder)
    return 0


def _new_folder(method: str) -> Path:
    stem = f"{registry.class_name(method)}-{time.strftime('%Y%m%d-%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(folder for name in names if not (folder := Path("runs", name)).exists())
