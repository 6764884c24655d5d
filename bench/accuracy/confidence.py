"""Calibration and the rejection of foreign images, on a pretrained model's features.

    python -m bench.accuracy.confidence FILE FEATURES

FILE is an npz file of CIFAR-100. The features are computed once, and kept in the file FEATURES.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import cltrain
from bench.rows import Table
from cltrain import models
from cltrain.options.defaults import PHOTO_MODEL
from cltrain.options.run import Config

KNOWN, OF_KNOWN, OF_FOREIGN, GIVEN = 30, 80, 6, 30
METHODS = "ncm", "slda", "fecam", "ranpac", "derpp"
FIGURES = {"accuracy": 1, "calibration_error": 3, "foreign_unknown": 1, "right_unknown": 1}


@torch.no_grad()
def compute_features(file: Path, target: Path) -> None:
    """The first `KNOWN` classes of a fixed order get many images, and the foreign ones few."""
    data, order = np.load(file), np.random.RandomState(0).permutation(100)
    labels = order.argsort()[data["y_train"]]
    rows = np.concatenate(
        [np.flatnonzero(labels == c)[: OF_KNOWN if c < KNOWN else OF_FOREIGN] for c in range(100)]
    )
    images = torch.from_numpy(data["x_train"][rows]).permute(0, 3, 1, 2).contiguous()
    config = Config(model=PHOTO_MODEL, augment=False)
    config = models.with_own_preprocessing(config, models.describe(config, None), ())
    network, transform = models.prepare(config, None, images[:2], 2, 0)
    with torch.autocast("cpu", torch.bfloat16):
        features = [network(transform.plain(batch)).features for batch in images.split(32)]
    np.savez(target, f=torch.cat(features).numpy(), y=labels[rows])


def calibration_error(probabilities: Tensor, labels: Tensor) -> float:
    """The expected calibration error, in ten bins of equal width."""
    best, classes = probabilities.max(1)
    gaps = torch.zeros(10).index_add_(
        0, (10 * best).long().clamp(max=9), best - (classes == labels).float()
    )
    return float(gaps.abs().sum() / len(labels))


def trial(x: np.ndarray, y: np.ndarray, method: str, classes: int, seed: int) -> list[float]:
    """Accuracy, calibration error, and the shares of foreign and right answers that are unknown."""
    random = np.random.RandomState(seed)
    chosen = np.sort(random.permutation(KNOWN)[:classes])
    rows = np.stack([random.permutation(np.flatnonzero(y == c)) for c in chosen])
    given, fresh = rows[:, :GIVEN].ravel(), rows[:, GIVEN:].ravel()
    # A head alone is what a run with a frozen pretrained model works with.
    head = torch.nn.Linear(x.shape[1], classes) if method != "derpp" else None
    options = {} if head is None else {"train_first": False}
    with tempfile.TemporaryDirectory() as out:
        data = x[given], y[given]
        cltrain.run(
            dataset=data, model=head, method=method, method_options=options, seed=seed, out=out
        )
        trained = cltrain.load(out, model=head)
    probabilities, confidence = trained.predict_with_confidence(x[fresh])
    labels = torch.from_numpy(np.searchsorted(chosen, y[fresh]))
    right, foreign = (
        probabilities.argmax(1) == labels,
        trained.predict_with_confidence(x[y >= KNOWN]),
    )
    shares = right, foreign[1] < 0.8, confidence[right] < 0.8
    accuracy, *unknown = (100 * float(share.float().mean()) for share in shares)
    return [accuracy, calibration_error(probabilities, labels), *unknown]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("features", type=Path)
    parser.add_argument("--first-seed", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--methods", nargs="+", default=METHODS)
    parser.add_argument("--classes", nargs="+", type=int, default=(2, 10, 30))
    given = parser.parse_args()
    if not given.features.exists():
        compute_features(given.file, given.features)
    warnings.simplefilter("ignore")
    stored, seeds = np.load(given.features), range(given.first_seed, given.first_seed + given.seeds)
    x, y = stored["f"], stored["y"]
    table = Table("confidence")
    for method in given.methods:
        for classes in given.classes:
            found = np.array([trial(x, y, method, classes, seed) for seed in seeds])
            row: dict[str, object] = {"method": method, "classes": classes}
            row |= {"first_seed": seeds.start, "seeds": len(seeds)}
            for (name, digits), column in zip(FIGURES.items(), found.T, strict=True):
                row[name] = f"{column.mean():.{digits}f}"
                row[f"{name}_spread"] = f"{column.std(ddof=1):.{digits}f}"
            # So many seeds reject 80% of the foreign images and at most 10% of the right answers.
            row["seeds_meeting_both"] = int(((found[:, 2] >= 80) & (found[:, 3] <= 10)).sum())
            table.add(**row)


if __name__ == "__main__":
    main()
