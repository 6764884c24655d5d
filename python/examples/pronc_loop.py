"""ProNC in a plain PyTorch loop, on made-up data. The marked lines are all that it adds."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import clkernels as ck


def main() -> float:
    torch.manual_seed(0)
    centres = torch.randn(6, 20)
    body, head = nn.Sequential(nn.Linear(20, 64), nn.ReLU()), nn.Linear(64, 6)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.05)
    etf, teacher = ck.nn.ProgressiveETF(64), None  # ProNC

    kept_inputs, kept_labels = torch.empty(0, 20), torch.empty(0, dtype=torch.long)
    for task in range(3):
        labels = torch.randint(2 * task, 2 * task + 2, (3200,))
        inputs = centres[labels] + torch.randn(3200, 20)
        if task > 0:  # ProNC
            etf.grow(2)  # ProNC
        for x, y in zip(inputs.split(32), labels.split(32), strict=True):
            x, y = torch.cat([x, kept_inputs]), torch.cat([y, kept_labels])
            features = body(x)
            loss = F.cross_entropy(head(features), y)
            if teacher is not None:  # ProNC
                loss = loss + etf.loss(features, y, teacher(x), align=5, distill=5)  # ProNC
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if task == 0:  # ProNC
            etf.fit(body(inputs), labels)  # ProNC
        teacher = copy.deepcopy(body).eval().requires_grad_(False)  # ProNC
        kept_inputs = torch.cat([kept_inputs, inputs[:24]])
        kept_labels = torch.cat([kept_labels, labels[:24]])

    labels = torch.arange(600) % 6
    predictions = etf.predict(body(centres[labels] + torch.randn(600, 20)))  # ProNC
    return 100 * (predictions == labels).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy on all tasks: {main():.1f}%")
