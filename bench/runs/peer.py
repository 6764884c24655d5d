"""The same run in Avalanche, with its logging and metrics off, and without augmentation."""

import statistics
from typing import Any

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import DER, Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin, SupervisedPlugin
from avalanche.training.storage_policy import ReservoirSamplingBuffer
from PIL import Image
from torch import Tensor
from torchvision.transforms import functional

from bench.runs.cases import ALPHA, BETA, SCORING_BATCH
from bench.runs.plain.replay import Replay
from bench.runs.protocol import Job, Outcome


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
    torch.manual_seed(job.seed)
    case, plain, steps = job.case, Replay(job, False), _Steps()
    model, size, held = plain.model, case.batch_size, case.buffer_size
    train, test = (_Images(x, y, ready) for x, y in (job.arrays[:2], job.arrays[2:]))
    stream = nc_benchmark(train, test, case.tasks, False, shuffle=False)
    common = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), case.lr),
        "criterion": torch.nn.CrossEntropyLoss(),
        "train_mb_size": size,
        "train_epochs": case.epochs,
        "eval_mb_size": SCORING_BATCH,
        "device": job.device,
        "evaluator": EvaluationPlugin(loggers=[]),
    }
    if case.method == "er":
        replay = ReplayPlugin(held, size, size, storage_policy=ReservoirSamplingBuffer(held))
        strategy = Naive(plugins=[replay, steps], **common)
    else:
        weights = {"alpha": ALPHA, "beta": BETA}
        strategy = DER(mem_size=held, batch_size_mem=size, plugins=[steps], **weights | common)
    start = job.clock()
    for experience in stream.train_stream:
        strategy.train(experience)
    seconds = job.clock() - start
    accuracy = statistics.fmean(plain.accuracy(task, case.classes) for task in job.tasks())
    return Outcome(seconds, None, steps.count, accuracy)
