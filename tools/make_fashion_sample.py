"""Writes the Fashion-MNIST sample that ships in the package.

python tools/make_fashion_sample.py DIR     # DIR holds the four .gz files, or gets a download
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from cltrain.data.read.sources import SAMPLE, read_named

# As many as stay under 2 MB.
PER_CLASS = {"train": 330, "test": 100}


def main(folder: Path) -> None:
    full = read_named("fashion-mnist", folder)
    sample: dict[str, Any] = {"class_names": np.array(full["class_names"])}
    for part, count in PER_CLASS.items():
        images, labels = np.asarray(full[f"x_{part}"]), np.asarray(full[f"y_{part}"])
        rows = np.concatenate([np.flatnonzero(labels == label)[:count] for label in range(10)])
        sample[f"x_{part}"], sample[f"y_{part}"] = images[rows], labels[rows].astype(np.uint8)
    np.savez_compressed(SAMPLE, **sample)
    print(f"{SAMPLE}: {SAMPLE.stat().st_size} bytes")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
