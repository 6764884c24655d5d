"""Refresh learning in a plain PyTorch loop, with replay, on made-up data."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck


def main() -> float:
    torch.manual_seed(0)
    centres = torch.randn(6, 20)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 6))
    optimizer = ck.optim.Refresh(torch.optim.SGD(model.parameters(), lr=0.05), model)

    def closure(inputs: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        return loss

    kept_inputs, kept_labels = torch.empty(0, 20), torch.empty(0, dtype=torch.long)
    for task in range(3):
        labels = torch.randint(2 * task, 2 * task + 2, (960,))
        inputs = centres[labels] + torch.randn(960, 20)
        batches = list(zip(inputs.split(32), labels.split(32), strict=True))
        for x, y in batches:
            batch = torch.cat([x, kept_inputs]), torch.cat([y, kept_labels])
            optimizer.step(functools.partial(closure, *batch))
        optimizer.update_curvature(batches)
        kept_inputs = torch.cat([kept_inputs, inputs[:24]])
        kept_labels = torch.cat([kept_labels, labels[:24]])

    labels = torch.arange(600) % 6
    predictions = model(centres[labels] + torch.randn(600, 20)).argmax(1)
    return 100 * (predictions == labels).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy on all tasks: {main():.1f}%")
