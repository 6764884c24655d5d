"""What the store of features saves, and what bf16 does for frozen features.

    python -m bench.runs.features table --dataset cifar100.npz
    python -m bench.runs.features photos --dataset cifar100.npz
    python -m bench.runs.features precision --dataset cifar100.npz

Times are the processor's, on one thread. Each case has an empty store of its own.
"""

import argparse
import contextlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from timm.layers import PatchEmbed

import cltrain
from bench.rows import Table
from cltrain import runner
from cltrain.features.passes import Passes
from cltrain.store import results

METHODS, ORDERS = ("ncm", "slda", "fecam", "ranpac"), range(5)


class Cost:
    """The seconds of some runs, those within the passes for features, and the images passed."""

    def __init__(self) -> None:
        self.seconds = self.pass_seconds = 0.0
        self.images = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        embed, features = PatchEmbed.forward, Passes.features

        def counted(module: Any, images: torch.Tensor) -> Any:
            self.images += len(images)
            return embed(module, images)

        def timed(*arguments: Any) -> torch.Tensor:
            self.pass_seconds -= time.process_time()
            found = features(*arguments)
            self.pass_seconds += time.process_time()
            return found

        with (
            mock.patch.object(PatchEmbed, "forward", counted),
            mock.patch.object(Passes, "features", timed),
        ):
            self.seconds -= time.process_time()
            yield
            self.seconds += time.process_time()

    def run(self, **options: Any) -> dict[str, Any]:
        """A run as a sweep's worker makes it, but which writes no files."""
        with self.counting():
            return runner.execute(runner.Request(options, None, owns_process=True), progress=False)


def table(options: dict[str, Any], rows: Table) -> None:
    """Four methods in five class orders. Without the store, each would pass what the first does."""
    off, shared, first = Cost(), Cost(), None
    unstored = off.run(method=METHODS[0], class_seed=ORDERS[0], cache=False, **options)
    for method in METHODS:
        before = shared.seconds
        for order in ORDERS:
            outcome = shared.run(method=method, class_seed=order, **options)
            first = first or outcome
        print(f"{method}: {shared.seconds - before:.1f} s", flush=True)
    warm = Cost().run(method=METHODS[0], class_seed=ORDERS[0], **options)
    assert first is not None
    runs = len(METHODS) * len(ORDERS)
    without = shared.seconds - shared.pass_seconds + runs * off.pass_seconds
    rows.add(
        model=options["model"],
        side=first["config"]["image_size"],
        images=sum(first["train_samples"]) + sum(first["test_samples"]),
        runs=runs,
        images_passed=shared.images,
        seconds=f"{shared.seconds:.1f}",
        one_pass_seconds=f"{off.pass_seconds:.1f}",
        extrapolated_seconds_without=f"{without:.1f}",
        ratio=f"{without / shared.seconds:.1f}",
        same_results=all(
            other[key] == first[key]
            for other in (unstored, warm)
            for key in ("accuracy", "confusion")
        ),
    )


def photos(options: dict[str, Any], rows: Table) -> None:
    """The whole command, twice, on JPEG files of 320 × 240 pixels that it makes of the images."""
    archive, seconds = np.load(options["dataset"]), []
    images, labels = archive["x_train"], archive["y_train"]
    with tempfile.TemporaryDirectory() as folder:
        for label in range(10):
            (place := Path(folder, "photos", str(label))).mkdir(parents=True)
            for number, image in enumerate(images[labels == label][: options["train_per_class"]]):
                Image.fromarray(image).resize((320, 240)).save(place / f"{number}.jpg")
        flags = ["--dataset", "photos", "--model", options["model"], "--device", "cpu"]
        flags += ["--image-size", str(options["image_size"]), "--cache-dir", options["cache_dir"]]
        for out in ("first", "second"):
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            command = [sys.executable, "-m", "cltrain", "run", *flags, "--out", out]
            subprocess.run(command, cwd=folder, capture_output=True, check=True)
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            seconds.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
        first, second = (results.read(Path(folder, o, "results.json")) for o in ("first", "second"))
        with (third := Cost()).counting():
            cltrain.run(**_of_model(options), dataset=Path(folder, "photos"))
    rows.add(
        model=options["model"],
        side=options["image_size"],
        photos=10 * options["train_per_class"],
        first_seconds=f"{seconds[0]:.1f}",
        second_seconds=f"{seconds[1]:.1f}",
        images_passed_again=third.images,
        same_results=first["confusion"] == second["confusion"],
    )


def precision(options: dict[str, Any], rows: Table) -> None:
    """The final accuracy of a method on frozen features owes nothing to a seed."""
    fp32 = None
    for name in ("fp32", "bf16"):
        scores = {"ncm": (cost := Cost()).run(method="ncm", precision=name, **options)}
        scores["slda"] = Cost().run(method="slda", precision=name, **options)
        fp32 = fp32 or cost
        rows.add(
            model=options["model"],
            side=options["image_size"],
            precision=name,
            train=sum(scores["ncm"]["train_samples"]),
            test=sum(scores["ncm"]["test_samples"]),
            ms_an_image=f"{1000 * cost.pass_seconds / cost.images:.2f}",
            ratio=f"{fp32.pass_seconds / cost.pass_seconds:.2f}",
            **{method: f"{_accuracy(outcome):.2f}" for method, outcome in scores.items()},
        )


def _accuracy(outcome: dict[str, Any]) -> float:
    return statistics.fmean(outcome["accuracy"]["class_il"][-1])


def _of_model(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in ("model", "image_size", "device", "cache_dir")}


def main() -> None:
    cases = {"table": table, "photos": photos, "precision": precision}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--dataset", required=True, help="CIFAR-100 as an npz file")
    parser.add_argument("--model", default="facebook/dinov2-small")
    for name, default in (("image-size", 224), ("train-per-class", 40), ("test-per-class", 10)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--tasks", type=int, default=10)
    options = vars(parser.parse_args()) | {"device": "cpu"}
    case = options.pop("case")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OMP_NUM_THREADS"] = "1"
        cases[case](options | {"cache_dir": cache}, Table(f"features_{case}"))


if __name__ == "__main__":
    main()
