"""The same run in Avalanche, with its logging and metrics off."""

import time
from typing import Any

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import DER, Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin, SupervisedPlugin
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional

from bench.runs.protocol import ALPHA, BATCH, BETA, BUFFER, LR, Job, Outcome, accuracy


class _Images(torch.utils.data.Dataset):
    """Through PIL, as in Avalanche's own benchmarks, or else as ready tensors."""

    def __init__(self, images: Tensor, labels: Tensor, ready: bool) -> None:
        self.images, self.targets = images.cpu() / 255 if ready else images.cpu(), labels.tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        if (image := self.images[row]).dtype == torch.uint8:
            pixels = image.permute(1, 2, 0).squeeze(2).numpy()
            image = functional.to_tensor(Image.fromarray(pixels))
        return image, self.targets[row]


class _Steps(SupervisedPlugin):
    count = 0

    def after_update(self, *_: Any, **__: Any) -> None:
        self.count += 1


def avalanche(job: Job, ready: bool = False) -> Outcome:
    model, steps = job.network(), _Steps()
    images, labels = map(torch.cat, zip(*job.tasks, strict=True))
    train = _Images(images, labels, ready)
    stream = nc_benchmark(train, _Images(*job.test, ready), len(job.tasks), False, shuffle=False)
    common = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), LR),
        "criterion": torch.nn.CrossEntropyLoss(),
        "train_mb_size": BATCH,
        "eval_mb_size": 256,
        "device": job.test[0].device,
        "evaluator": EvaluationPlugin(loggers=[]),
    }
    if job.method == "er":
        replay = ReplayPlugin(BUFFER, BATCH, BATCH, storage_policy=ReservoirSamplingBuffer(BUFFER))
        strategy = Naive(plugins=[replay, steps], **common)
    else:
        weights = {"alpha": ALPHA, "beta": BETA}
        strategy = DER(mem_size=BUFFER, batch_size_mem=BATCH, plugins=[steps], **weights | common)
    start = time.perf_counter()
    for experience in stream.train_stream:
        strategy.train(experience)
    return Outcome(time.perf_counter() - start, steps.count, accuracy(model, job))
