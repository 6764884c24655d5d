"""SigLIP on 20 classes of CIFAR-100, in four tasks, from a few images of each class.

`tune` scores on held-out training images of the next 20 classes, and `test` on the first 20.
`test` needs sentencepiece, for the tokenizer of transformers' pipeline.
"""

import functools
import statistics
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import clkernels as ck
import cltrain
from bench.accuracy.study import Study
from bench.rows import Table
from cltrain.methods.zeroshot import evidence

MODEL = "google/siglip-base-patch16-224"
CLASSES, TASKS, SCORED, SEEDS = 20, 4, 20, range(3)


def by_class(file: str, part: str, first: int, count: int) -> tuple[np.ndarray, list[str]]:
    """The images [classes, count, 32, 32, 3], and the names."""
    with np.load(file) as data:
        images, labels, names = data[f"x_{part}"], data[f"y_{part}"], data["class_names"]
    classes = range(first, first + CLASSES)
    return np.stack([images[labels == n][:count] for n in classes]), names[classes].tolist()


def dataset(train: Any, test: Any, names: list[Any]) -> tuple[Any, ...]:
    """From samples [classes, count, ...]."""
    pairs = ((x.reshape(-1, *x.shape[2:]), np.repeat(names, x.shape[1])) for x in (train, test))
    return tuple(column for pair in pairs for column in pair)


def summed_up(values: Iterable[float]) -> dict[str, Any]:
    listed = list(values)
    spread = f"{statistics.stdev(listed):.2f}" if listed[1:] else ""
    return {"seeds": len(listed), "accuracy": f"{statistics.fmean(listed):.2f}", "spread": spread}


@torch.no_grad()
def embedded(images: np.ndarray, names: list[str]) -> tuple[Tensor, Tensor]:
    """Unit features [classes, count, width], and the text vectors times the model's scale."""
    with tempfile.TemporaryDirectory() as out:
        few = dataset(images[:, :1], images[:, 1:2], names)
        cltrain.run(dataset=few, method="zeroshot", class_order=names, tasks=1, out=out)
        trained = cltrain.load(out)
    features = torch.stack([trained.classifier.outputs(torch.tensor(x)).features for x in images])
    rows = trained.model.get_parameter("head.weight").detach()
    return F.normalize(features, dim=2), features[0, 0].norm() * rows


def mixed(features: Tensor, shots: list[int], texts: Tensor, weight: float) -> float:
    """The accuracy of `textlda`. The classes take turns at the numbers of training images."""
    labels, lda = torch.arange(CLASSES)[:, None], ck.nn.StreamingLDA(texts.shape[1])
    trains = torch.arange(features.shape[1]) < torch.tensor(shots)[labels % len(shots)]
    lda.update(features[trains], labels.expand_as(trains)[trains])
    held = features[:, max(shots) :].flatten(0, 1)
    scores = held @ texts.T + weight * evidence(lda, lda.precision().float(), held)
    return 100 * float((scores.argmax(1).view(CLASSES, -1) == labels).float().mean())


def replayed(train: Tensor, held: Tensor, rows: Tensor | None, seed: int) -> float:
    """The accuracy of `er --freeze`, whose head starts at those rows, or at random."""

    class Replay(cltrain.methods.ExperienceReplay):
        grows_head = rows is not None

        def begin_task(self, task: cltrain.Task, optimizer: torch.optim.Optimizer) -> None:
            if rows is not None:
                self.network.grow(task.new_classes.stop, optimizer)
                head, new = self.network.linear_head(), list(task.new_classes)
                head.weight.data[new], head.bias.data[new] = rows[new], 0

    torch.manual_seed(seed)
    head = nn.Linear(train.shape[2], CLASSES if rows is None else CLASSES // TASKS)
    data = dataset(train, held, list(range(CLASSES)))
    options: dict[str, Any] = {"tasks": TASKS, "seed": seed, "standardize": False}
    return cltrain.run(model=head, method=Replay, dataset=data, **options)["summary"]["accuracy"]


def tune(study: Study) -> None:
    if not (file := study.arguments.runs / "siglip_validation.pt").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(embedded(*by_class(study.arguments.dataset, "train", CLASSES, 30)), file)
    (features, texts), table = torch.load(file), Table("vision_language_tuning")
    orders = [features.roll(10 * seed, 1) for seed in SEEDS]
    for counts in ([1], [2], [5], [20], [20, 1], [20, 2]):
        for weight in (0, 1, 2, 3, 5, 10):
            found = summed_up(mixed(order, counts, texts, weight) for order in orders)
            shown = " and ".join(map(str, counts))
            table.add(shots=shown, method="textlda", setting=f"weight {weight}", **found)
    for shots in (5, 20):
        splits = [order.tensor_split([shots], 1) for order in orders]
        for length in (4, 16, 32, 64):
            for start, rows in {"texts": texts / length, "random": None}.items():
                found = summed_up(
                    replayed(length * train, length * held, rows, seed)
                    for seed, (train, held) in enumerate(splits)
                )
                table.add(
                    shots=shots, method=f"er from {start}", setting=f"length {length}", **found
                )


def of_pipeline(images: np.ndarray, names: list[str]) -> list[str]:
    """transformers' predictions. It would embed the same sentences anew for each image."""
    import transformers

    pipeline: Any = transformers.pipeline("zero-shot-image-classification", MODEL, device="cpu")
    embed, calls = pipeline.model.text_model.forward, list[Any]()
    once = functools.cache(lambda: embed(**calls[0]))

    def embed_once(**inputs: Any) -> Any:
        calls.append(inputs)
        return once()

    pipeline.model.text_model.forward = embed_once
    by_words = {name.replace("_", " "): name for name in names}
    answers = pipeline([*map(Image.fromarray, images)], candidate_labels=list(by_words))
    return [by_words[ranked[0]["label"]] for ranked in answers]


def test(study: Study) -> None:
    train, names = by_class(study.arguments.dataset, "train", 0, 5 * len(SEEDS))
    held, table = by_class(study.arguments.dataset, "test", 0, SCORED)[0], Table("vision_language")
    splits = [dataset(part, held, names) for part in np.split(train, len(SEEDS), 1)]
    images, labels = splits[0][2:]
    if not (file := study.arguments.runs / "siglip_pipeline.npy").exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, of_pipeline(images, names))
    theirs = np.load(file)
    found = summed_up([100 * (theirs == labels).mean()])
    table.add(method="transformers' pipeline", shots=0, **found, as_pipeline="")
    with tempfile.TemporaryDirectory() as out:
        results = cltrain.run(dataset=splits[0], method="zeroshot", tasks=TASKS, out=out)
        same = f"{(theirs == cltrain.load(out).predict(images)).sum()} of {len(images)}"
    found = summed_up([results["summary"]["accuracy"]])
    table.add(method="zeroshot", shots=0, **found, as_pipeline=same)
    for method, own in {
        "ncm": {},
        "slda": {},
        "textlda": {},
        "er --freeze": {"freeze": True},
    }.items():
        options: dict[str, Any] = {"model": MODEL, "method": method.split()[0], "tasks": TASKS}
        options |= own
        runs = (cltrain.run(dataset=splits[seed], seed=seed, **options) for seed in SEEDS)
        found = summed_up(run["summary"]["accuracy"] for run in runs)
        table.add(method=method, shots=5, **found, as_pipeline="")


if __name__ == "__main__":
    study = Study(__doc__, ["tune", "test"])
    (tune if study.part == "tune" else test)(study)
