"""The newer baselines and the papers' rivals. A `tune` part scores on validation data only.

`test-mnist` and `test-gdumb` take MNIST. `test-cifar100` and `test-growing` have the setting of
`pronc`, and `pretrained` that of `koppa`.

In the short CIFAR-100 runs, WA gains nothing over `Uncorrected`. It assumes that the new classes'
rows of the head outgrow the old ones. After two epochs they are still shorter, so the paper's rule
enlarges them, which our default does not do.
"""

from torch import nn

from bench.accuracy import koppa, pronc
from bench.accuracy.split_mnist import command_line
from bench.accuracy.study import Options, Study, figures
from bench.rows import Table
from cltrain.methods.shared.exemplars import DistilsWithExemplars

MNIST: Options = {"preset": "mnist-finetune", "buffer_size": 500}
ETF_CANDIDATES = [
    MNIST | {"method": name, "method_options": {"align": align, "distill": distill}}
    for name in ("pronc", "nct")
    for align, distill in ((5, 5), (18, 50), (18, 170), (60, 600))
]
GDUMB = [
    {"preset": "mnist-gdumb-500"} | model
    for model in ({}, {"model": "bench.accuracy.baselines:mlp_with_batch_norm"})
]
SHORT: Options = {"train_per_class": 500, "epochs": 2}
CONTRASTIVE = SHORT | {"augment": True, "flip": True, "batch_size": 64}
SHORT_MNIST = [
    SHORT | {"method": name}
    for name in ("finetune", "er", "erace", "mas", "bic", "wa", "csrel", "fecam", "slca")
] + [
    SHORT | {"method": "slda", "method.shrinkage": 1e-4},
    SHORT | {"method": "pass"},
    *(CONTRASTIVE | {"method": name} for name in ("prd", "co2l")),
]
CIFAR_CANDIDATES = [
    *(pronc.method("erace", lr) for lr in (0.03, 0.1)),
    *(pronc.method(name, lr) for name in ("wa", "dernet", "foster") for lr in (0.03, 0.1)),
]
UNCORRECTED = "bench.accuracy.baselines:Uncorrected"
CIFAR = [
    pronc.method("erace", 0.1, from_start=False),
    *(pronc.method(name, 0.1) for name in (UNCORRECTED, "bic")),
    pronc.method("wa", 0.1, only_shrinks=False),
]
GROWING = [
    pronc.method("dernet", 0.1),
    pronc.method("foster", 0.1),
    pronc.method("foster", 0.1, least_count=1, compression_weight=1, warm_start=False),
]
PRETRAINED: dict[str, Options] = {
    "Streaming LDA": {"method": "slda", "method.shrinkage": 1e-4},
    "FeCAM": {"method": "fecam", "method.resnet_recipe": True},
    "HiDe-Prompt": {"method": "hide", "epochs": 2, "batch_size": 16, "method.warm_start": False},
}


class Uncorrected(DistilsWithExemplars):
    """The training of BiC and WA without their corrections, which is what both improve on."""


def mlp_with_batch_norm(classes: int) -> nn.Module:
    """The MLP of GDumb's authors has BatchNorm, which the benchmark's lacks."""
    hidden = [
        nn.Sequential(nn.Linear(width, 100, bias=False), nn.BatchNorm1d(100), nn.ReLU())
        for width in (784, 100)
    ]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(100, classes))


PARTS = {
    "tune-mnist": ETF_CANDIDATES,
    "tune-cifar100": CIFAR_CANDIDATES,
    "test-mnist": SHORT_MNIST,
    "test-gdumb": GDUMB,
    "test-cifar100": CIFAR,
    "test-growing": GROWING,
}

if __name__ == "__main__":
    study = Study(__doc__, [*PARTS, "pretrained"])
    is_test = study.part.startswith("test")
    table = Table("baselines" if is_test else None)
    for options in PARTS.get(study.part, []):
        held_out = {} if is_test else {"validation": 0.1}
        runs = study.run(options | held_out, range(3) if is_test else [100])
        table.add(part=study.part, options=command_line(options), **figures(runs))
    if study.part == "pretrained":  # The prompt methods' setting, with no router added.
        table = Table("prompt_methods")
        for name, options in PRETRAINED.items():
            whole = options | koppa.TEST | {"routers": {}}
            runs = study.measure(koppa.train_and_score, whole, [0, 1])
            table.add(method=name, **koppa.columns([run[""] for run in runs]))
