"""The start-up of the commands, beside that of torch: medians of CPU time over new processes.

python -m bench.runs.startup [MODEL...]: `predict` is timed for a run on each model.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from bench.accuracy.study import print_head, print_row
from cltrain.options.defaults import PHOTO_MODEL

_REPEATS = 3


def seconds(folder: str, *arguments: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def save_photos(folder: Path) -> None:
    """Four classes of four noisy images."""
    random = np.random.default_rng(0)
    for number in range(16):
        (place := folder / str(number % 4)).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 60, (64, 80, 3)) + 50 * (number % 4)
        Image.fromarray(pixels.astype(np.uint8)).save(place / f"{number}.jpg")


def main(models: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_photos(Path(folder, "photos"))
        cases = {f"`import {name}`": ["-c", f"import {name}"] for name in ("torch", "clkernels")}
        commands = {f"`{words}`": words for words in ("run --help", "run --method er --help")}
        commands["`report` of one run"] = "report 0"
        for number, model in enumerate(models):
            training = f"run --dataset photos --model {model} --out {number}"
            seconds(folder, "-m", "cltrain", *training.split())
            commands[f"`predict` of one photo, {model}"] = f"predict {number} photos/0/0.jpg"
        cases |= {title: ["-m", "cltrain", *words.split()] for title, words in commands.items()}
        rounds = [[seconds(folder, *case) for case in cases.values()] for _ in range(_REPEATS)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    print_head("", "Seconds", "Over `import torch`")
    for title, median in zip(cases, medians, strict=True):
        print_row(title, f"{median:.2f}", f"{median / medians[0]:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["convnet", PHOTO_MODEL])
