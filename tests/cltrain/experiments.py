import numpy as np
import torch
from PIL import Image

import cltrain
from clkernels.objective import SquaredNorm
from cltrain.data.dataset import Dataset
from cltrain.data.tasks import split
from cltrain.strategy import registry
from cltrain.strategy.resolving import resolve
from cltrain.training.trainer import Trainer

METHODS, PLUGINS = (
    {name: registry.find(name, role)[1] for name in registry.built_in(role)}
    for role in (registry.METHOD, registry.PLUGIN)
)
ALL_METHODS = list(METHODS)
# The others need class names and a vision-language model, and have tests of their own.
METHODS = {name: kind for name, kind in METHODS.items() if not kind.needs_text_tower}
FROZEN = "ncm", "ranpac", "slda", "fecam", "klda", "aper"
TINY_VIT = {"model": "test_vit", "weights": "random", "image_size": 32}
TARGETS = ("labels", "logits", "teacher", "uniform", "weights")
OWN = {
    "ranpac": {"method.width": 300},
    "klda": {"method.width": 100},
    "csrel": {"method.rounds": 2, "method.steps": 2, "method.reference_epochs": 1},
    "co2l": {"method.head_epochs": 20},
    "hide": {"method.refit_epochs": 2, "method.router_epochs": 2},
    "dernet": {"method.refit_steps": 20},
    "mas": {"method.samples": 8},
    "unified": {"terms": [cltrain.Term(SquaredNorm(), target, 0.1) for target in TARGETS]},
}


def patterns():
    """Six classes of 8×8 grey images, each a noisy copy of its own pattern."""
    random = np.random.default_rng(0)
    clean = random.integers(40, 216, (6, 8, 8, 1))
    data = {}
    for part, count in (("train", 240), ("test", 60)):
        labels = data[f"y_{part}"] = np.arange(count) % 6
        noise = random.integers(-40, 40, (count, 8, 8, 1))
        data[f"x_{part}"] = (clean[labels] + noise).astype(np.uint8)
    return data


def of_classes(arrays, classes):
    return {key: own[np.isin(arrays[f"y{key[1:]}"], classes)] for key, own in arrays.items()}


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels.squeeze())
    image.save(path, **options)
    return path


def as_folders(root, arrays, names="012345", parts=("train", "test")):
    """Returns the rows of a manifest: path, label and split."""
    rows = []
    for part, folder in zip(("train", "test"), parts, strict=False):
        for row, label in enumerate(arrays[f"y_{part}"]):
            path = root / folder / names[label] / f"{part}{row:03}.png"
            save_image(path, arrays[f"x_{part}"][row])
            rows.append([path.relative_to(root).as_posix(), names[label], part])
    return rows


def suited(options):
    """With a model that the method can use, at a size that a test can afford."""
    kind = registry.find(options.get("method", "derpp"), registry.METHOD)[1]
    options = OWN.get(getattr(kind, "name", None), {}) | options
    return options | TINY_VIT if kind.own_head else options


def experiment(arrays, module=None, /, ranks=None, **options):
    small = {"tasks": 3, "epochs": 1, "batch_size": 8, "replay_size": 5}
    options = suited(options)
    terms = options.pop("terms", ())
    settings = resolve(small | options, terms)
    dataset = Dataset.from_arrays(arrays)
    tasks = split(dataset, settings.config, torch.device("cpu"), settings.config.seed)
    torch.manual_seed(settings.config.seed)
    return Trainer.start(settings, tasks, module, ranks)


def trained(arrays, **options):
    run = experiment(arrays, **options)
    run.train(None, progress=False)
    return run.stepper.strategy, run.tasks[-1].train[:8]


def learn(run, count):
    """Trains the first tasks, without scoring them."""
    for task in run.tasks[:count]:
        run.train_task(task)


def in_second_task(arrays, **options):
    """A run at the start of its second task, and a step on eight of that task's samples."""
    run = experiment(arrays, **options)
    learn(run, 1)
    run.stepper.begin_task(run.tasks[1])
    run.strategy.model.train()
    samples = run.tasks[1].train[:: len(run.tasks[1].train) // 8]
    return run, run.stepper.objective.draw(samples.inputs, samples.labels)
