"""Why does a plain loop forget? The tracker needs three lines."""

import torch
import torch.nn.functional as F
from torch import nn

import clkernels as ck


def main() -> float:
    """Returns the percentage of the empirical forgetting that the alignment accounts for."""
    torch.manual_seed(0)
    centres = torch.randn(6, 20)
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 6))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    schedule = ck.optim.IntraTaskDecay(optimizer)
    tracker = ck.analysis.ForgettingTracker(model)
    tracker.watch(optimizer)

    for task in range(3):
        labels = torch.randint(2 * task, 2 * task + 2, (960,))
        inputs = centres[labels] + torch.randn(960, 20)
        batches = list(zip(inputs.split(32), labels.split(32), strict=True))
        for x, y in batches[:20]:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            schedule.step()
        schedule.next_task()
        tracker.end_task(train=batches[:20], test=batches[20:])

    report = tracker.report()
    for name in ("igg", "empirical_forgetting", "cgg", "expected_forgetting", "cga"):
        print(f"{name}: {report[name]:.3f}")
    return 100 * (1 - abs(1 + report["cga"] / report["empirical_forgetting"]))


if __name__ == "__main__":
    print(f"The gradients' alignment accounts for {main():.0f}% of the empirical forgetting.")
