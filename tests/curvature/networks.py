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


def routed(model, inputs):
    """Each token goes to one of three experts, as in a mixture of experts."""
    tokens = inputs.flatten(0, 2)
    weights, chosen = model.gate(tokens).softmax(1).topk(1)
    mixed = torch.zeros_like(tokens)
    for number, expert in enumerate(model.experts):
        (rows,) = torch.where(chosen[:, 0] == number)
        mixed.index_add_(0, rows, weights[rows] * expert(tokens[rows]).tanh())
    return mixed.view_as(inputs)


def by_task(model, inputs):
    outputs, second = inputs.new_zeros(len(inputs), 2), inputs[:, 0, 0, 0] > 0
    for head, rows in zip(model.heads, (~second, second), strict=True):
        outputs[rows] = head(inputs[rows].flatten(1))
    return outputs


def cross_attention(model, inputs):
    queries, memory = inputs[:, 0].transpose(0, 1), inputs[:, 1, :3].transpose(0, 1)
    hidden = model.a(queries, memory, memory, need_weights=False)[0]
    return model.b(hidden, memory[..., :4], memory[..., :5])[0].transpose(0, 1)


def tied_embedding(model, inputs):
    hidden = model.a((inputs[:, 0] * 2).long().clamp(-2, 2) + 2).tanh()
    return hidden @ model.a.weight.T + model.positions(torch.arange(6, device=inputs.device))


def layers(*sizes, count):
    return nn.ModuleList(nn.Linear(*sizes) for _ in range(count))


def scale(*shape):
    return nn.Parameter(torch.randn(shape))


# These have closed forms too, but not one plain layer for each parameter.
IRREGULAR = {
    "tied weights": tied,
    "a layer called twice": lambda: Wired(lambda m, x: m.a(m.a(x).tanh()), a=nn.Linear(6, 6)),
    "a convolution called twice": lambda: Wired(
        lambda m, x: m.a(m.a(x).tanh()), a=nn.Conv2d(4, 4, 2)
    ),
    "a weight also used bare": lambda: Wired(lambda m, x: m.a(x) @ m.a.weight, a=nn.Linear(6, 6)),
    # The leading dimension is 4, as is the batch size of the tests.
    "sequence first": lambda: Wired(
        lambda m, x: (m.scale * m.a(x.transpose(0, 1))).transpose(0, 1),
        a=nn.Linear(6, 6),
        scale=scale(6),
    ),
    "two tokens first": lambda: Wired(
        lambda m, x: m.a(x[:, :2].transpose(0, 1)).sum(0), a=nn.Linear(6, 6)
    ),
    "windows in the batch": lambda: Wired(
        lambda m, x: m.a(x.flatten(0, 1)).view_as(x), a=nn.Linear(6, 6)
    ),
    "frames in the batch": lambda: Wired(
        lambda m, x: m.b(m.a(x.reshape(-1, 2, 6, 6))).reshape(len(x), -1),
        a=nn.Conv2d(2, 3, 3),
        b=nn.BatchNorm2d(3),
    ),
    "tensors made from a parameter": lambda: Wired(
        lambda m, x: x * m.scale[1:7].exp() + m.scale[None, :6].repeat(len(x), 1)[:, None, None],
        scale=scale(9),
    ),
    "attention": lambda: chain(
        nn.Flatten(2), nn.TransformerEncoderLayer(36, 2, 8, batch_first=True)
    ),
    "cross-attention": lambda: Wired(
        cross_attention,
        a=nn.MultiheadAttention(6, 2),
        b=nn.MultiheadAttention(6, 3, kdim=4, vdim=5),
    ),
    "embedding": lambda: Wired(lambda m, x: m.a((x > 0).long()), a=nn.Embedding(2, 2, sparse=True)),
    "tied embedding": lambda: Wired(
        tied_embedding, a=nn.Embedding(5, 3, padding_idx=2), positions=nn.Embedding(8, 5)
    ),
    "experts": lambda: Wired(routed, gate=nn.Linear(6, 3), experts=layers(6, 6, count=3)),
    "a head for each task": lambda: Wired(by_task, heads=layers(144, 2, count=2)),
    "1-D and 3-D convolutions": lambda: Wired(
        lambda m, x: m.c(m.b(m.a(x[:, None]).flatten(2))),
        a=nn.Conv3d(1, 2, (2, 3, 2), stride=(1, 2, 2), padding=(0, 1, 1)),
        b=nn.Conv1d(2, 4, 3, stride=2, padding=1, dilation=2),
        c=nn.Conv1d(4, 2, 2, groups=2),
    ),
    "checkpointing": lambda: Wired(
        lambda m, x: checkpoint(m.a, x, use_reentrant=False), a=chain(nn.Linear(6, 6), nn.Tanh())
    ),
}

NEEDING_THE_GENERAL_PATH = {
    "a layer whose rows serve all samples": lambda: Wired(
        lambda m, x: x * m.a(x.new_ones(4, 6, 6)), a=nn.Linear(6, 6)
    ),
    "an input changed in place": lambda: Wired(lambda m, x: m.a(x.div_(4)), a=nn.PReLU()),
    "detached statistics": lambda: Wired(lambda m, x: x - 0.5 * x.detach().mean(0)),
    "recurrent": lambda: Wired(
        lambda m, x: m.a(x.flatten(2))[0], a=nn.LSTM(36, 3, batch_first=True)
    ),
    "weight norm": lambda: chain(
        nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)), nn.PReLU()
    ),
    "batch statistics": lambda: chain(
        nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, track_running_stats=False)
    ),
}


def build(name):
    model = (WITH_CLOSED_FORMS | IRREGULAR | NEEDING_THE_GENERAL_PATH)[name]()
    with torch.no_grad():
        model(torch.randn(8, 4, 6, 6) + 0.5)  # sizes lazy layers and moves running statistics
        for param in model.parameters():
            param += 0.05 * torch.randn_like(param)
    return model
