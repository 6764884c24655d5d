"""Small models, each with a way to get a batched Fisher wrong. Inputs are [B, 4, 6, 6]."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

CLASSES = 3


class Wired(nn.Module):
    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)
        self.head = nn.LazyLinear(CLASSES)

    def forward(self, inputs):
        return self.head(self.wiring(self, inputs).flatten(1))


def chain(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(CLASSES))


def tied():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return chain(first, nn.Tanh(), second)


def vision_transformer():
    from timm.models import VisionTransformer

    return VisionTransformer(6, 3, 4, CLASSES, embed_dim=8, depth=1, num_heads=2, init_values=0.5)


WITH_CLOSED_FORMS = {
    "mlp": lambda: chain(nn.Flatten(), nn.Linear(144, 9), nn.ReLU(inplace=True)),
    "tokens": lambda: chain(nn.Linear(6, 5), nn.ReLU(inplace=True), nn.Linear(5, 2, bias=False)),
    "convolutions": lambda: chain(
        nn.Conv2d(4, 6, (3, 2), stride=(1, 2), padding=(2, 1), dilation=(2, 1)),
        nn.Conv2d(6, 6, 3, padding=1, groups=3, padding_mode="reflect"),
        nn.Conv2d(6, 4, (2, 4), padding="same"),
        nn.Conv2d(4, 4, 1, padding="valid"),
        nn.Conv2d(4, 2, (6, 4)),
    ),
    "norms": lambda: chain(
        nn.BatchNorm2d(4),
        nn.Dropout(),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.InstanceNorm2d(4, affine=True),
        nn.Tanh(),
        nn.LayerNorm((6, 6)),
        nn.RMSNorm(6),
        nn.Flatten(),
        nn.BatchNorm1d(144),
    ),
    "timm vit": vision_transformer,
}

NEEDING_THE_GENERAL_PATH = {
    "tied weights": tied,
    "a layer called twice": lambda: Wired(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(6, 6)),
    "a weight also used bare": lambda: Wired(lambda m, x: m.a(x) @ m.a.weight, a=nn.Linear(6, 6)),
    # The leading dimension is 4, as is the batch size of the tests.
    "sequence first": lambda: Wired(
        lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), a=nn.Linear(6, 6)
    ),
    "two tokens first": lambda: Wired(
        lambda m, x: m.a(x[:, :2].transpose(0, 1))[0], a=nn.Linear(6, 6)
    ),
    "windows in the batch": lambda: Wired(
        lambda m, x: m.a(x.flatten(0, 1)).view_as(x), a=nn.Linear(6, 6)
    ),
    "a layer that ignores the batch": lambda: Wired(
        lambda m, x: x * m.a(x.new_ones(4, 6, 6)), a=nn.Linear(6, 6)
    ),
    "an input changed in place": lambda: Wired(lambda m, x: m.a(x.div_(4)), a=nn.PReLU()),
    "detached statistics": lambda: Wired(lambda m, x: x - 0.5 * x.detach().mean(0)),
    "attention": lambda: chain(
        nn.Flatten(2), nn.TransformerEncoderLayer(36, 2, 8, batch_first=True)
    ),
    "recurrent": lambda: Wired(
        lambda m, x: m.a(x.flatten(2))[0], a=nn.LSTM(36, 3, batch_first=True)
    ),
    "embedding": lambda: Wired(lambda m, x: m.a((x > 0).long()), a=nn.Embedding(2, 2, sparse=True)),
    "weight norm": lambda: chain(
        nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), nn.PReLU()
    ),
    "batch statistics": lambda: chain(
        nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, track_running_stats=False)
    ),
    "checkpointing": lambda: Wired(
        lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=nn.Linear(6, 6)
    ),
}


def build(name):
    model = (WITH_CLOSED_FORMS | NEEDING_THE_GENERAL_PATH)[name]()
    with torch.no_grad():
        model(torch.randn(8, 4, 6, 6) + 0.5)  # sizes lazy layers and moves running statistics
        for param in model.parameters():
            param += 0.05 * torch.randn_like(param)
    return model
