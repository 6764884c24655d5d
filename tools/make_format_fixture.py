"""Writes a small run into a folder, for the tests to keep as an example of the current format."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import torch

import cltrain


def main(folder: Path) -> None:
    folder.mkdir()
    random, names = np.random.default_rng(0), np.array(["ash", "birch", "chêne", "elm"])
    arrays = {}
    for part, count in (("train", 48), ("test", 16)):
        labels = np.arange(count) % 4
        arrays[f"x_{part}"] = (3 * np.eye(4)[labels] + random.normal(0, 0.3, (count, 4))).astype(
            "f4"
        )
        arrays[f"y_{part}"] = names[labels]
    with contextlib.chdir(folder):
        np.savez("data.npz", allow_pickle=False, **arrays)
        cltrain.run(
            dataset="data.npz",
            out=".",
            tasks=2,
            epochs=3,
            batch_size=8,
            buffer_size=16,
            lr=0.1,
            analyze=True,
            device="cpu",
        )
        for file in Path().glob("*.pt"):  # it is to hold no path of this machine
            stored = torch.load(file)
            stored["stages"][0]["options"]["dataset"] = "data.npz"
            with file.open("wb") as stream:
                torch.save(stored, stream)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
