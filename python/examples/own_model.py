"""A whole experiment from Python, with your own model and tensors."""

import torch
from torch import nn

import cltrain


def main() -> float:
    torch.manual_seed(0)
    labels = torch.arange(1800) % 6
    inputs = torch.randn(6, 20)[labels] + torch.randn(1800, 20)
    results = cltrain.run(
        model=nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 6)),
        dataset=(inputs[:1200], labels[:1200], inputs[1200:], labels[1200:]),
        method="derpp",
        method_options={"alpha": 0.2},
        refresh="diagonal",
        tasks=3,
        buffer_size=100,
    )
    return results["summary"]["class_il"]


if __name__ == "__main__":
    print(f"Class-IL accuracy: {main():.1f}%")
