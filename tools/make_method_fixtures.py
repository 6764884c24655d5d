"""Writes a tiny unfinished run of every method and plug-in, with the results of resuming it.

Run it from the repository's root with a release on PYTHONPATH, to keep that release's files. A run
that the folder already has is left as it is.
"""

import contextlib
import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import cltrain
from clkernels.objective import SquaredNorm

BASE: dict[str, Any] = {"tasks": 3, "epochs": 2, "batch_size": 4, "buffer_size": 12, "seed": 1}
BASE |= {"model": "tests.cltrain.tiny_models:network", "device": "cpu", "checkpoint_every": 1}
VIT = {"model": "tests.cltrain.tiny_models:vit"}
POOL = {"components": 3, "length": 2, "layers": 2}
TARGETS = "labels", "logits", "teacher", "uniform", "weights"
PLAIN = (
    "finetune joint er der derpp ewc lwf cpr vcl agem gem gpm icarl ncm nct pronc "
    "bic erace fecam gdumb prd si slca slda wa"
)
RUNS: dict[str, dict[str, Any]] = {name: {"method": name} for name in PLAIN.split()} | {
    "ranpac": {"method": "ranpac", "method_options": {"width": 20}},
    "unified": {"terms": [cltrain.Term(SquaredNorm(), target, 0.1) for target in TARGETS]},
    "l2p": VIT | {"method": "l2p", "method_options": {"components": 3, "length": 2, "chosen": 2}},
    "dualprompt": VIT
    | {"method": "dualprompt", "method_options": {"shared_layers": 1, "layers": 1, "length": 2}},
    "coda": VIT | {"method": "coda", "method_options": POOL},
    "koppa": VIT | {"method": "koppa", "method_options": POOL | {"energy": 0.5, "refit": 2}},
    "derpp+pronc": {"method": "derpp", "add": "pronc", "refresh": "kfac", "momentum": 0.5},
    "ewc+cpr": {
        "method": "ewc",
        "add": "cpr",
        "optimizer": "natural",
        "natural_options": {"curvature": "ekfac"},
    },
    "coda+ova": VIT | {"method": "coda", "method_options": POOL, "add": "ova"},
    "co2l": {"method": "co2l", "method_options": {"head_epochs": 3}},
    "csrel": {
        "method": "csrel",
        "method_options": {"rounds": 2, "steps": 2, "reference_epochs": 1},
    },
    "mas": {"method": "mas", "method_options": {"samples": 8, "strength": 0.1}},
    "pass": {"method": "pass", "method_options": {"prototypes": 4}},
    "inflora": VIT | {"method": "inflora", "method_options": {"rank": 2}},
    "hide": VIT
    | {
        "method": "hide",
        "method_options": {"layers": 2, "length": 2, "centroids": 2}
        | {"refit_epochs": 2, "router_epochs": 2},
    },
}


def checkpoints_of(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Every checkpoint that an unbroken run writes."""
    written, save = [], torch.save

    def keep(contents: Any, file: Any) -> None:
        if isinstance(contents, dict) and "record" in contents:
            written.append(copy.deepcopy(contents))
        save(contents, file)

    with tempfile.TemporaryDirectory() as out, mock.patch.object(torch, "save", keep):
        cltrain.run(dataset="data.npz", out=out, **BASE | options)
    return written


def write_run(name: str, options: dict[str, Any]) -> None:
    # Within the second task, or for a method that takes no steps there, just before it.
    later = [
        state
        for state in checkpoints_of(options)
        if len(state["record"]["accuracy"]["class_il"]) == 1
    ]
    stored = next((state for state in later if state["position"]["steps_in_task"]), later[0])
    stored["stages"][0]["options"]["dataset"] = "data.npz"  # and no path of this machine
    Path(name).mkdir()
    torch.save(stored, Path(name, "checkpoint.pt"))
    with tempfile.TemporaryDirectory() as out:
        torch.save(stored, Path(out, "checkpoint.pt"))
        results = cltrain.run(out=out, resume=True, terms=options.get("terms", ()))
        weights = cltrain.load(out, device="cpu").model.state_dict()
    Path(name, "resumed.json").write_text(json.dumps(results) + "\n", encoding="utf-8")
    torch.save(dict(weights), Path(name, "resumed_weights.pt"))


def main(folder: Path) -> None:
    random, arrays = np.random.default_rng(0), {}
    clean = random.integers(40, 216, (6, 4, 4, 3))
    for part, count in (("train", 36), ("test", 18)):
        labels = arrays[f"y_{part}"] = np.arange(count) % 6
        arrays[f"x_{part}"] = (clean[labels] + random.integers(-40, 40, (count, 4, 4, 3))).astype(
            "u1"
        )
    sys.path.insert(0, str(Path.cwd()))  # for the models
    with contextlib.chdir(folder):
        np.savez("data.npz", allow_pickle=False, **arrays)
        for name, options in RUNS.items():
            if not Path(name).exists():
                write_run(name, options)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
