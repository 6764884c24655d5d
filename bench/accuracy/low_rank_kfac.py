"""What low-rank K-FAC and bf16 products cost in accuracy.

`step` compares one ascent on a pretrained ResNet-18 with that of full K-FAC, on CIFAR images.
`tasks` trains an MLP on five permuted MNIST tasks. Each takes an npz file of that dataset.

The damping is a multiple of the mean of the Fisher's diagonal. The step's error is in percent, over
three batches, and is the approximation's own: exact eigenpairs give the same. In `tasks` no setting
is tuned and neither method is clearly above fine-tuning, so its rows are weak evidence.
"""

import argparse
import statistics
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from bench.rows import Table

RANK = 256


def step_errors(images: Tensor, labels: Tensor, with_bf16: bool) -> None:
    """The damping is the mean of the Fisher's diagonal, as in the `paper` preset of `Refresh`."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    picks = torch.randperm(len(images))[:704]
    inputs = (F.interpolate(images[picks].permute(0, 3, 1, 2), 96, mode="bilinear") - 0.45) / 0.225
    # A linear probe on the frozen features stands in for the head of a finished task.
    head = nn.Linear(512, int(labels.max()) + 1)
    model.fc = nn.Identity()
    with torch.no_grad():
        features = torch.cat([model(part) for part in inputs[:512].split(64)])
    optimizer = torch.optim.SGD(head.parameters(), 0.1, momentum=0.9)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(head(features), labels[picks[:512]]).backward()
        optimizer.step()
    model.fc = head
    factors = ck.curvature.kfac_factors(model, [(part, None) for part in inputs[:512].split(32)])
    names = [name for name, layer in factors.layers.items() if layer.bias is None]
    weights: list[Tensor] = [model.get_parameter(factors.layers[name].weight) for name in names]
    gradients = [
        torch.autograd.grad(F.cross_entropy(model(batch), targets), weights)
        for batch, targets in zip(
            inputs[512:].split(64), labels[picks[512:]].split(64), strict=True
        )
    ]
    traces = sum(float(factors[name][0].trace() * factors[name][1].trace()) for name in names)
    mean = traces / sum(weight.numel() for weight in weights)

    def steps(decomposed: list[Any], damping: float, bf16: bool) -> Tensor:
        rows = []
        for grads in gradients:
            sums = [torch.zeros_like(weight) for weight in weights]
            options: dict[str, Any] = {"temperature": 0.0, "bf16_products": bf16}
            ck.kfac_ascent_(sums, grads, decomposed, lr=1.0, damping=damping, **options)
            rows.append(nn.utils.parameters_to_vector(sums))
        return torch.stack(rows)

    full, low, wider = (
        [ck.kronecker_factor(*factors[name], rank=rank) for name in names]
        for rank in (None, RANK, 4 * RANK)
    )
    table = Table("low_rank_step")
    for relative in (1, 10, 100):
        exact = steps(full, relative * mean, False)
        for title, decomposed, bf16 in (
            ("full, bf16 products", full, True),
            (f"rank {RANK}", low, False),
            (f"rank {RANK}, bf16 products", low, True),
            (f"rank {4 * RANK}", wider, False),
        ):
            if bf16 and not with_bf16:
                continue
            errors = (steps(decomposed, relative * mean, bf16) - exact).norm(dim=1)
            size = sum(part.nbytes for factor in decomposed for part in factor) / 1e6
            percents = (100 * errors / exact.norm(dim=1)).tolist()
            table.add(
                damping=relative,
                factors=title,
                megabytes=round(size),
                least_error=f"{min(percents):.1f}",
                most_error=f"{max(percents):.1f}",
            )


def accuracy(data: dict[str, Tensor], method: str, seed: int, **options: Any) -> float:
    """The mean over tasks at the end. No setting is tuned here: they are those of other studies."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 10)
    )
    orders = [torch.randperm(784) for _ in range(5)]
    picks = [torch.randperm(len(data["x_train"]))[:12800] for _ in orders]
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), 0.1)
    penalty = ck.objective.WeightPenalty(model, "kfac", **options)
    if method == "refresh":
        optimizer = ck.optim.Refresh(optimizer, model, "kfac", **options)
    for order, rows in zip(orders, picks, strict=True):
        inputs, labels = data["x_train"][rows].flatten(1)[:, order], data["y_train"][rows]
        batches = list(zip(inputs.split(128), labels.split(128), strict=True))
        for batch in batches:

            def closure(batch: tuple[Tensor, Tensor] = batch) -> Any:
                model.zero_grad()
                F.cross_entropy(model(batch[0]), batch[1]).backward()
                penalty.add_to_grads_(1.0)

            optimizer.step(closure)
        if isinstance(optimizer, ck.optim.Refresh):
            optimizer.update_curvature(batches[:20])
        elif method == "EWC":
            penalty.update(batches[:20])
    with torch.no_grad():
        guesses = torch.stack([model(data["x_test"].flatten(1)[:, o]).argmax(1) for o in orders])
    return 100 * float((guesses == data["y_test"]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["step", "tasks"])
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--bf16", action="store_true", help="also try bf16 products")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    archive = np.load(arguments.dataset)
    data = {key: torch.from_numpy(archive[key]) for key in archive if key[:2] in ("x_", "y_")}
    data |= {key: data[key] / 255 for key in ("x_train", "x_test")}
    torch.manual_seed(0)
    if arguments.part == "step":
        return step_errors(data["x_train"], data["y_train"], arguments.bf16)
    table = Table("low_rank_tasks")
    variants: list[dict[str, Any]] = [{}, {"rank": RANK}, {"rank": RANK, "bf16_products": True}]
    for method in ("fine-tuning", "EWC", "refresh"):
        for options in variants[: 1 if method == "fine-tuning" else 2 + arguments.bf16]:
            runs = [accuracy(data, method, seed, **options) for seed in range(arguments.seeds)]
            table.add(
                method=method,
                options=options,
                seeds=len(runs),
                accuracy=f"{statistics.fmean(runs):.2f}",
                accuracy_spread=f"{statistics.stdev(runs):.2f}",
            )


if __name__ == "__main__":
    main()
