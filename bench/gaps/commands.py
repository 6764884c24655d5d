"""Each command in a new process, beside `import torch`. The large input is a run on DINOv2."""

import functools
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from bench.gaps import Gap
from cltrain.options.defaults import PHOTO_MODEL

_COMMANDS = {
    "help": "run --help",
    "list": "list",
    "report": "report run --out report",
    "predict": "predict run photos/0/0.jpg",
    "export": "export run model.pt2 --overwrite",
}
FEATURES = list(_COMMANDS)
MODELS = {"small": "convnet", "large": PHOTO_MODEL}
_REPEATS = 3


def _seconds(folder: str, *arguments: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@functools.cache
def _folder_with_run(model: str) -> tempfile.TemporaryDirectory[str]:
    """The run has learned four classes of four noisy images."""
    folder, random = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    for number in range(16):
        (place := Path(folder.name, "photos", str(number % 4))).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 60, (64, 80, 3)) + 50 * (number % 4)
        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.jpg")
    _seconds(folder.name, *f"-m cltrain run --dataset photos --model {model} --out run".split())
    return folder


def measure(feature: str, size: str) -> Gap:
    folder = _folder_with_run(MODELS[size]).name
    cases = ["-m", "cltrain", *_COMMANDS[feature].split()], ["-c", "import torch"]
    rounds = [[_seconds(folder, *case) for case in cases] for _ in range(_REPEATS)]
    own, floor = map(statistics.median, zip(*rounds, strict=True))
    return Gap(f"a run on {MODELS[size]}", own, floor, "import torch")
