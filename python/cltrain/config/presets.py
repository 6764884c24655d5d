"""Published settings, by name. A key is a command-line flag without its dashes."""

from typing import Any

# Buzzega et al., Dark Experience for General Continual Learning (2020).
_SPLIT_MNIST = {"dataset": "mnist", "model": "mlp", "tasks": 5, "epochs": 1, "batch_size": 10}
_DOMAINS = _SPLIT_MNIST | {"tasks": 20, "batch_size": 128, "lr": 0.1}
_RESNET = {"model": "resnet18", "lr": 0.03, "batch_size": 32, "replay_size": 32, "epochs": 50}
_CIFAR10 = _RESNET | {"dataset": "cifar10", "tasks": 5}
_CIFAR100 = _RESNET | {"dataset": "cifar100", "tasks": 10, "milestones": (35, 45)}
_TINY_IMAGENET = _RESNET | {"dataset": "tiny-imagenet", "tasks": 10, "epochs": 100}
# ProNC's paper.
_TINY_DECAYED = _TINY_IMAGENET | {"milestones": (45, 75, 95)}
# KOPPA's paper.
_PROMPTS = {
    "dataset": "cifar100",
    "model": "vit_base_patch16_224.augreg_in21k_ft_in1k",
    "tasks": 10,
    "epochs": 20,
    "batch_size": 128,
    "optimizer": "adam",
    "lr": 1e-3,
    "schedule": "cosine",
}
# The stability analysis. Its paper compares the three values of --schedule.
_STABILITY = {
    "dataset": "cifar100",
    "model": "alexnet",
    "tasks": 10,
    "heads": "per-task",
    "lr": 0.1,
    "epochs": 50,
    "batch_size": 64,
    "augment": False,
    "analyze": True,
}


def _method(name: str, buffer_size: int, **options: float | str) -> dict[str, Any]:
    dotted = {f"method.{option}": value for option, value in options.items()}
    return {"method": name, "buffer_size": buffer_size, **dotted}


def _mnist(lr: float, replay_size: int) -> dict[str, Any]:
    return _SPLIT_MNIST | {"lr": lr, "replay_size": replay_size}


PRESETS: dict[str, dict[str, Any]] = {
    "mnist-finetune": _mnist(0.03, 10) | _method("finetune", 0),
    "mnist-joint": _mnist(0.03, 10) | _method("joint", 0),
    "mnist-er-200": _mnist(0.01, 10) | _method("er", 200),
    "mnist-er-500": _mnist(0.1, 10) | _method("er", 500),
    "mnist-der-500": _mnist(0.03, 128) | _method("der", 500, alpha=1.0),
    "mnist-derpp-200": _mnist(0.03, 128) | _method("derpp", 200, alpha=0.2, beta=1.0),
    "mnist-derpp-500": _mnist(0.03, 10) | _method("derpp", 500, alpha=1.0, beta=0.5),
    "mnist-ewc": _mnist(0.03, 10) | _method("ewc", 0, strength=90),
    "mnist-lwf": _mnist(0.03, 10) | _method("lwf", 0, alpha=1.0) | {"weight_decay": 5e-4},
    "mnist-gem-500": _mnist(0.03, 10) | _method("gem", 500, margin=0.5),
    "mnist-agem-500": _mnist(0.1, 128) | _method("agem", 500),
    "permuted-mnist-ewc": _DOMAINS | {"scenario": "permuted"} | _method("ewc", 0, strength=0.7),
    "rotated-mnist-ewc": _DOMAINS | {"scenario": "rotated"} | _method("ewc", 0, strength=0.7),
    "mnist-icarl-500": _mnist(0.1, 10) | _method("icarl", 500),
    "cifar100-pronc-200": _CIFAR100 | _method("pronc", 200, align=18, distill=170),
    "tiny-imagenet-pronc-200": _TINY_DECAYED | _method("pronc", 200, align=20, distill=165),
    "cifar100-pronc-0": _CIFAR100 | _method("pronc", 0, align=18, distill=170),
    "cifar100-nct-200": _CIFAR100 | _method("nct", 200, align=18, distill=170),
    "tiny-imagenet-derpp-500": _TINY_IMAGENET | _method("derpp", 500, alpha=0.2, beta=0.5),
    "cifar10-derpp-500": _CIFAR10 | _method("derpp", 500, alpha=0.2, beta=0.5),
    "cifar100-derpp-500": _CIFAR100 | _method("derpp", 500, alpha=0.3, beta=0.5),
    **{
        f"{data}-{name}": _PROMPTS | {"dataset": data, "epochs": epochs} | _method(name, 0)
        for data, epochs in (("cifar100", 20), ("imagenet-r", 50))
        for name in ("l2p", "dualprompt", "coda", "koppa", "ranpac")
    },
    "cifar100-stability": _STABILITY | _method("finetune", 500),
    "mini-imagenet-stability": _STABILITY
    | {"dataset": "mini-imagenet", "model": "resnet18", "tasks": 20, "image_size": 84}
    | _method("finetune", 500),
    # Not the paper's: what won on a validation split.
    "cifar100-koppa-plus": _PROMPTS | _method("koppa", 0, router="none", calibration="statistics"),
}
