"""K-FAC in a plain loop: refresh learning, and EWC's penalty, on permuted inputs."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck


def main() -> float:
    torch.manual_seed(0)
    labels = torch.arange(600) % 5
    inputs = torch.randn(5, 40)[labels] + torch.randn(600, 40)
    tasks = [inputs[:, torch.randperm(40)] for _ in range(3)]

    model = nn.Sequential(nn.Linear(40, 64), nn.ReLU(), nn.Linear(64, 5))
    optimizer = ck.optim.Refresh(torch.optim.SGD(model.parameters(), lr=0.1), model, "kfac")
    penalty = ck.objective.WeightPenalty(model, "kfac")

    def closure(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss + penalty.add_to_grads_(weight=5.0)

    for task in tasks:
        batches = list(zip(task[:500].split(20), labels[:500].split(20), strict=True))
        for batch in 2 * batches:
            optimizer.step(functools.partial(closure, *batch))
        optimizer.update_curvature(batches)
        penalty.update(batches)

    hits = [model(task[500:]).argmax(1) == labels[500:] for task in tasks]
    return 100 * float(torch.cat(hits).float().mean())


if __name__ == "__main__":
    print(f"Accuracy over all tasks: {main():.1f}%")
