"""DER++ in a plain loop, with the replay buffer and fused batches, on made-up images."""

import torch
import torch.nn.functional as F
from torch import nn

import clkernels as ck


def main() -> float:
    torch.manual_seed(0)
    colours, mean, std = torch.randint(200, (6, 3, 1, 1)), [0.5] * 3, [0.25] * 3
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 64), nn.ReLU(), nn.Linear(64, 6))
    optimizer, buffer = torch.optim.SGD(model.parameters(), lr=0.01), ck.nn.ReplayBuffer(200)

    for task in range(3):
        labels = torch.randint(2 * task, 2 * task + 2, (3200,))
        images = (colours[labels] + torch.randint(56, (3200, 3, 16, 16))).byte()
        for x, y in zip(images.split(32), labels.split(32), strict=True):
            stores, rows = [x], [torch.arange(32)]
            if replays := len(buffer) > 0:
                stores += 2 * [buffer.columns["inputs"]]
                rows += [buffer.draw(32), buffer.draw(32)]
            batch = ck.assemble_batch(stores, rows, mean=mean, std=std, padding=2, flip=True)
            logits = model(batch).split(32)
            loss = F.cross_entropy(logits[0], y)
            if replays:
                loss = loss + 0.1 * F.mse_loss(logits[1], buffer.columns["logits"][rows[1]])
                loss = loss + 0.5 * F.cross_entropy(logits[2], buffer.columns["labels"][rows[2]])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            buffer.add(x, y, logits=logits[0])

    labels = torch.arange(600) % 6
    images = (colours[labels] + torch.randint(56, (600, 3, 16, 16))).byte()
    predictions = model(ck.assemble_batch(images, mean=mean, std=std)).argmax(1)
    return 100 * (predictions == labels).float().mean().item()


if __name__ == "__main__":
    print(f"accuracy on all tasks: {main():.1f}%")
