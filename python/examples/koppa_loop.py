"""KOPPA in a plain loop. A tiny random ViT stands in for a pretrained one."""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck

TASKS, CLASSES, EPOCHS = 3, 2, 20


def main() -> float:
    torch.manual_seed(0)
    patterns = torch.randn(TASKS * CLASSES, 3, 32, 32)

    def images_of(labels: Tensor) -> Tensor:
        return patterns[labels] + 0.5 * torch.randn(len(labels), 3, 32, 32)

    vit = ck.nn.PrefixViT(timm.create_model("test_vit", img_size=32))
    pool, ova = ck.nn.PromptPool(vit.width, TASKS, components=12), ck.nn.OVAHead(vit.width)
    head = nn.Linear(vit.width, TASKS * CLASSES)

    for task in range(TASKS):
        if task:
            pool.next_task()
        ova.grow(CLASSES)
        optimizer = torch.optim.Adam(nn.ModuleList([pool, ova, head]).parameters(), lr=0.02)
        first = task * CLASSES
        labels = first + torch.arange(32) % CLASSES
        images = images_of(labels)
        queries = vit(images)
        for epoch in range(EPOCHS):
            if epoch == EPOCHS * 3 // 4:
                pool.freeze_keys()
            features = vit(images, pool(queries))
            loss = F.cross_entropy(head(features)[:, first : first + CLASSES], labels - first)
            optimizer.zero_grad()
            (loss + ova.loss(features, labels)).backward()
            optimizer.step()
        pool.protect(queries)
        with torch.no_grad():
            ova.remember(vit(images, pool(queries)), labels)

    labels = torch.arange(120) % (TASKS * CLASSES)
    images = images_of(labels)
    with torch.no_grad():
        features = vit(images, pool(vit(images)))
        return 100 * float((ova.predict(features, head(features)) == labels).float().mean())


if __name__ == "__main__":
    print(f"Class-IL accuracy: {main():.1f}%")
