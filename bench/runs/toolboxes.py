"""DER-net beside PyCIL, and EASE beside LAMDA-PILOT, on the first classes of CIFAR-100.

    python -m bench.runs.toolboxes dernet --checkout PyCIL --dataset cifar100.npz
    python -m bench.runs.toolboxes ease --checkout LAMDA-PILOT --dataset cifar100.npz

The toolbox's own learner runs from an unchanged checkout. It is given our images, the shortened
recipe and loaders without workers, and it scores only after each task, by its main classifier.
LAMDA-PILOT also needs the package easydict. The two programs take turns, seed by seed.
EASE is scored on whole images. We would crop before resizing and they after, which on such small
images changes the border enough to move a few predictions.

Times are the process's CPU seconds on one thread, summed over the seeds, without imports and
building the model. `training` includes choosing exemplars or means, and `whole` adds the scoring.
"""

import argparse
import contextlib
import functools
import importlib
import io
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import timm
import torch
from torch.utils.data import DataLoader

import cltrain
from bench.accuracy.study import Results, figures
from bench.rows import Table
from cltrain.training.trainer import Trainer

CLASS_SEED, TASKS, EXEMPLARS = 1993, 3, 120
VIT = "vit_base_patch16_224.augreg_in21k"
Arrays = tuple[np.ndarray, ...]
# LAMDA-PILOT imports this module under its name in timm 0.6.
sys.modules["timm.models.layers.weight_init"] = importlib.import_module("timm.layers.weight_init")


class Case(NamedTuple):
    """What is reduced from the published recipe. `train` and `test` are images of each class."""

    method: str
    classes: int
    train: int
    test: int
    image_size: int
    epochs: int
    batch_size: int
    lr: float


CASES = {
    "dernet": Case("dernet", 15, 100, 50, 32, 5, 32, 0.02),
    "ease": Case("ease", 15, 6, 6, 112, 2, 10, 0.025),
}


class Clock:
    """Adds up the CPU time of training and of scoring."""

    def __init__(self) -> None:
        self.seconds = {"training": 0.0, "whole": 0.0}

    def timed(self, function: Callable[..., Any], part: str) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            start = time.process_time()
            result = function(*arguments, **options)
            self.seconds[part] += time.process_time() - start
            return result

        return call


def first_classes(file: Path, case: Case) -> Arrays:
    arrays = []
    with np.load(file) as data:
        for part, count in (("train", case.train), ("test", case.test)):
            labels = data[f"y_{part}"]
            rows = np.concatenate(
                [np.flatnonzero(labels == c)[:count] for c in range(case.classes)]
            )
            arrays += [data[f"x_{part}"][rows], labels[rows]]
    return tuple(arrays)


def ours(case: Case, arrays: Arrays, seed: int, clock: Clock) -> Results:
    options: dict[str, Any] = {"epochs": case.epochs, "batch_size": case.batch_size, "lr": case.lr}
    if case.method == "dernet":
        options |= {"preset": "cifar100-dernet-2000", "buffer_size": EXEMPLARS}
        options |= {"first_epochs": case.epochs, "milestones": (case.epochs - 1,)}
        options["first_milestones"] = options["milestones"]
    else:
        options |= {"preset": "cifar100-ease", "image_size": case.image_size, "crop_share": 1}
    with (
        mock.patch.object(Trainer, "train", clock.timed(Trainer.train, "whole")),
        mock.patch.object(Trainer, "train_task", clock.timed(Trainer.train_task, "training")),
    ):
        return cltrain.run(dataset=arrays, tasks=TASKS, seed=seed, device="cpu", **options)


def _pycil(case: Case, arguments: dict[str, Any]) -> tuple[Any, Any]:
    """Its learner and its description of CIFAR-100."""
    module, data = map(importlib.import_module, ("models.der", "utils.data"))
    recipe = {"batch_size": case.batch_size, "init_lr": case.lr, "lrate": case.lr}
    vars(module).update(recipe, init_epoch=case.epochs, epochs=case.epochs)
    vars(module).update(init_milestones=[case.epochs - 1], milestones=[case.epochs - 1])
    return module.DER(arguments | {"memory_size": EXEMPLARS}), data.iCIFAR100()


def _pilot(case: Case, arguments: dict[str, Any]) -> tuple[Any, Any]:
    """The same for LAMDA-PILOT, whose ViT and crops get the case's image size."""
    names = "models.ease", "utils.data", "backbone.vit_ease"
    module, data, vit = map(importlib.import_module, names)
    side, recipe = case.image_size, {"batch_size": case.batch_size, "init_lr": case.lr}
    weights = timm.create_model(VIT, pretrained=True, num_classes=0, img_size=side)
    sized = functools.partial(vit.VisionTransformer, img_size=side)
    with (
        mock.patch.object(timm, "create_model", return_value=weights),
        mock.patch.object(vit, "VisionTransformer", sized),
    ):
        learner = module.Learner(arguments | recipe | {"init_epochs": case.epochs})
    source = data.iCIFAR224(arguments)
    source.train_trsf[0].size = source.test_trsf[1].size = side, side
    source.test_trsf[0].size = side
    return learner, source


@contextlib.contextmanager
def _quietly_without_workers(name: str) -> Iterator[None]:
    def loader(*arguments: Any, **options: Any) -> DataLoader[Any]:
        options["num_workers"] = 0
        return DataLoader(*arguments, **options)

    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
        mock.patch("models.base.DataLoader", loader),
        mock.patch(f"models.{name}.DataLoader", loader),
    ):
        yield


def theirs(case: Case, arrays: Arrays, seed: int, clock: Clock, checkout: Path) -> Results:
    name, size = "der" if case.method == "dernet" else "ease", case.classes // TASKS
    arguments = json.loads((checkout / "exps" / f"{name}.json").read_bytes())
    arguments |= {"device": [torch.device("cpu")], "init_cls": size, "increment": size}
    torch.manual_seed(seed)
    with _quietly_without_workers(name):
        learner, source = (_pycil if name == "der" else _pilot)(case, arguments)
        source.train_data, source.train_targets, source.test_data, source.test_targets = arrays
        source.download_data = lambda: None
        learner._compute_accuracy = lambda *_: 0.0
        managers, more = importlib.import_module("utils.data_manager"), [arguments]
        with mock.patch.object(managers, "_get_idata", return_value=source):
            manager = managers.DataManager(
                "", True, CLASS_SEED, size, size, *(more if name == "ease" else [])
            )

        def learn_and_score() -> float:
            clock.timed(learner.incremental_train, "training")(manager)
            best, labels = learner._eval_cnn(learner.test_loader)
            learner.after_task()
            return 100 * float(np.mean(best[:, 0] == labels))

        curve = [clock.timed(learn_and_score, "whole")() for _ in range(TASKS)]
    summary = {"class_il": curve[-1], "average_incremental_accuracy": statistics.fmean(curve)}
    return {"status": "finished", "summary": summary, "order": manager._class_order}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=CASES)
    parser.add_argument("--checkout", type=Path, required=True)
    parser.add_argument("--dataset", type=Path, required=True, help="an npz file of CIFAR-100")
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    torch.set_num_threads(1)
    sys.path.insert(0, str(given.checkout))
    case = CASES[given.method]
    arrays, toolbox = first_classes(given.dataset, case), given.checkout.resolve().name
    clocks, pairs = (Clock(), Clock()), []
    for seed in range(given.seeds):
        own = ours(case, arrays, seed, clocks[0])
        other = theirs(case, arrays, seed, clocks[1], given.checkout)
        assert [int(name) for task in own["classes"] for name in task] == other["order"]
        pairs.append((own, other))
    table = Table("toolboxes")
    sides = zip(("clkernels", toolbox), zip(*pairs, strict=True), clocks, strict=True)
    for program, runs, clock in sides:
        seconds = {f"{part}_seconds": f"{value:.1f}" for part, value in clock.seconds.items()}
        accuracy = figures(runs, "class_il", "average_incremental_accuracy")
        table.add(program=program, **case._asdict(), **accuracy, **seconds)


if __name__ == "__main__":
    main()
