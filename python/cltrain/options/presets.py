"""Published settings and data sets, by name. A preset's key is a flag without its dashes."""

from typing import Any

# Buzzega et al., Dark Experience for General Continual Learning (2020).
_SPLIT_MNIST = {"dataset": "mnist", "model": "mlp", "tasks": 5, "epochs": 1, "batch_size": 10}
_DOMAINS = _SPLIT_MNIST | {"tasks": 20, "batch_size": 128, "lr": 0.1}
_RESNET = {"model": "resnet18", "lr": 0.03, "batch_size": 32, "replay_size": 32, "epochs": 50}
_CIFAR10 = _RESNET | {"dataset": "cifar10", "tasks": 5}
_CIFAR10 |= {"mean": (0.4914, 0.4822, 0.4465), "std": (0.2470, 0.2435, 0.2615)}
_CIFAR100_STATISTICS = {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)}
_CIFAR100 = _RESNET | {"dataset": "cifar100", "tasks": 10, "milestones": (35, 45)}
_CIFAR100 |= _CIFAR100_STATISTICS
_TINY_IMAGENET = _RESNET | {"dataset": "tiny-imagenet", "tasks": 10, "epochs": 100}
_TINY_IMAGENET |= {"mean": (0.4802, 0.4480, 0.3975), "std": (0.2770, 0.2691, 0.2821)}
_TINY_IMAGENET |= {"crop_padding": 4}
# ProNC's paper.
_PRONC: dict[str, Any] = {"align": 18, "distill": 170, "features": "head-input"}
_TINY_DECAYED = _TINY_IMAGENET | {"milestones": (45, 75, 95)}
# PyCIL's recipe, for 10 tasks. --base-classes and --increment give its other splits.
_PYCIL = _CIFAR100_STATISTICS | {
    "dataset": "cifar100",
    "model": "resnet32",
    "tasks": 10,
    "class_seed": 1993,
    "augment_policy": "brightness",
    "batch_size": 128,
    "lr": 0.1,
    "momentum": 0.9,
    "epochs": 170,
    "milestones": (60, 100, 140),
    "weight_decay": 2e-4,
    "first_epochs": 200,
    "first_milestones": (60, 120, 170),
    "first_weight_decay": 5e-4,
}
# Its BiC trains the first task as it does the others.
_PYCIL_BIC = {key: value for key, value in _PYCIL.items() if not key.startswith("first_")}
_PYCIL_FOSTER = _PYCIL | {"schedule": "cosine", "weight_decay": 5e-4}
_PYCIL_FOSTER |= {"milestones": (), "first_milestones": ()}
_IN21K = {"model": "vit_base_patch16_224.augreg_in21k"}
_VIT = {
    "model": "vit_base_patch16_224.augreg_in21k_ft_in1k",
    "tasks": 10,
    "batch_size": 128,
    "augment_policy": "resized-crop",
    "standardize": False,
    "crop_share": 1.0,
}
_VIT_DATA = {
    "cifar100": _VIT | {"dataset": "cifar100", "epochs": 20},
    "imagenet-r": _VIT | {"dataset": "imagenet-r", "epochs": 50, "crop_share": 0.875},
}
# KOPPA's paper, which takes CODA-Prompt's recipe.
_PROMPTS = {"optimizer": "adam", "lr": 1e-3, "schedule": "quarter-cosine"}
_RANPAC = {
    "cifar100": _VIT_DATA["cifar100"] | _IN21K | {"class_seed": 1993},
    "imagenet-r": _VIT_DATA["imagenet-r"] | {"class_seed": 1993},
}
_SGD = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4, "epochs": 20}
_ADAPTING = _SGD | {"batch_size": 48, "schedule": "cosine", "crop_area": 0.05}
# LAMDA-PILOT's recipes, for tasks of five classes.
_PILOT = _IN21K | _ADAPTING | {"optimizer": "sgd", "class_seed": 1993, "crop_share": 0.875}
_PILOT_CIFAR100 = _VIT_DATA["cifar100"] | _PILOT | {"tasks": 20}
_PILOT_IMAGENET_R = _VIT_DATA["imagenet-r"] | _PILOT | {"tasks": 40}
_PILOT_IMAGENET_R |= {"lr": 0.05, "batch_size": 16, "weight_decay": 5e-3}
# Mai et al., Supervised Contrastive Replay (2021): one pass over a stream.
_ONLINE = {"dataset": "cifar100", "model": "slim-resnet18", "tasks": 10, "epochs": 1, "lr": 0.1}
_ONLINE |= {"batch_size": 10, "replay_size": 10, "standardize": False}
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


def _clser(consistency: float, decay: float, stable: float, plastic: float) -> dict[str, Any]:
    decays = {"stable_decay": decay, "plastic_decay": decay, "span": 1.0}
    chances = {"stable_chance": stable, "plastic_chance": plastic}
    return _method("clser", 500, consistency=consistency, **decays, **chances)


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
    "cifar100-pronc-200": _CIFAR100 | _method("pronc", 200, **_PRONC),
    "tiny-imagenet-pronc-200": _TINY_DECAYED
    | _method("pronc", 200, **_PRONC | {"align": 20, "distill": 165}),
    "cifar100-pronc-0": _CIFAR100 | _method("pronc", 0, **_PRONC),
    "cifar100-nct-200": _CIFAR100 | _method("nct", 200, align=18, distill=170),
    "cifar100-nct-original-200": _CIFAR100
    | _method("nct", 200, align=10, distill=50, projector=512, backbone_rate=0.005)
    | {"method.distill_old_only": True, "method.distill_grows": True},
    "tiny-imagenet-derpp-500": _TINY_IMAGENET | _method("derpp", 500, alpha=0.2, beta=0.5),
    "cifar10-derpp-500": _CIFAR10 | _method("derpp", 500, alpha=0.2, beta=0.5),
    "cifar100-derpp-500": _CIFAR100
    | {"milestone_factor": 0.2}
    | _method("derpp", 500, alpha=0.3, beta=0.5),
    **{
        f"{data}-{name}": options | _PROMPTS | _method(name, 0, warm_start=False)
        for data, options in _VIT_DATA.items()
        for name in ("l2p", "dualprompt", "coda", "koppa")
    },
    **{
        f"{data}-ranpac": options | {"lr": 0.01} | _method("ranpac", 0)
        for data, options in _RANPAC.items()
    },
    **{
        f"{data}-ranpac-adapted": _RANPAC[data] | _ADAPTING | _method("ranpac", 0, adapter=adapter)
        for data, adapter in (("cifar100", "adaptformer"), ("imagenet-r", "ssf"))
    },
    "cifar100-slca": _VIT_DATA["cifar100"]
    | _IN21K
    | _SGD
    | _CIFAR100_STATISTICS
    | {"augment_policy": "resized-crop-brightness"}
    | {"milestones": (18,), "standardize": True, "crop_share": 0.875, "clip_norm": None}
    | _method("slca", 0, warm_start=False),
    "cifar100-inflora": _VIT_DATA["cifar100"]
    | _IN21K
    | {"optimizer": "adam", "lr": 5e-4, "schedule": "quarter-cosine"}
    | _method("inflora", 0, warm_start=False),
    "cifar100-aper": _PILOT_CIFAR100 | _method("aper", 0),
    "imagenet-r-aper": _PILOT_IMAGENET_R | {"epochs": 10} | _method("aper", 0),
    "cifar100-ease": _PILOT_CIFAR100 | {"lr": 0.025} | _method("ease", 0),
    "imagenet-r-ease": _PILOT_IMAGENET_R | _method("ease", 0),
    "cifar100-dernet-2000": _PYCIL
    | {"milestones": (80, 120, 150)}
    | _method("dernet", 2000, balancing="align"),
    "cifar100-foster-2000": _PYCIL_FOSTER
    | _method("foster", 2000, compression_epochs=130, compression_weight=1, warm_start=False),
    "cifar100-icarl-2000": _PYCIL | {"milestones": (80, 120)} | _method("icarl", 2000),
    "cifar100-wa-2000": _PYCIL | _method("wa", 2000, fresh_rows=True, only_shrinks=False),
    "cifar100-bic-2000": _PYCIL_BIC | _method("bic", 2000, fresh_rows=True),
    "mnist-si": _mnist(0.1, 10) | _method("si", 0, strength=1, damping=0.9, stable=False),
    "mnist-gdumb-500": _SPLIT_MNIST
    | {"epochs": 128, "batch_size": 16, "lr": 0.05, "momentum": 0.9}
    | _method("gdumb", 500),
    "mnist-clser-500": _mnist(0.1, 32) | _clser(2.0, 0.99, stable=0.9, plastic=1.0),
    "cifar10-clser-500": _CIFAR10 | {"lr": 0.1} | _clser(0.15, 0.999, stable=0.1, plastic=0.9),
    "cifar100-mir-5000": _ONLINE | {"augment": False} | _method("mir", 5000, candidates=50),
    "cifar100-scr-5000": _ONLINE
    | {"replay_size": 100, "augment_policy": "contrastive", "crop_area": 0.2}
    | _method("scr", 5000, review_lr=0.01),
    "cifar100-stability": _STABILITY | _method("finetune", 500),
    "mini-imagenet-stability": _STABILITY
    | {"dataset": "mini-imagenet", "model": "resnet18", "tasks": 20, "image_size": 84}
    | _method("finetune", 500),
    # Not the paper's: what won on a validation split.
    "cifar100-koppa-plus": _VIT_DATA["cifar100"]
    | _PROMPTS
    | _method("koppa", 0, router="none", calibration="statistics", warm_start=False),
}


DATASETS = {
    "fashion-sample": "built in: 430 images of each Fashion-MNIST class",
    "mnist": "downloaded to --data-dir if missing",
    "fashion-mnist": "downloaded to --data-dir if missing",
    "cifar10": "downloaded to --data-dir if missing",
    "cifar100": "downloaded to --data-dir if missing",
    "tiny-imagenet": "tiny-imagenet-200/ in --data-dir",
    "mini-imagenet": "mini-imagenet/ in --data-dir",
    "imagenet-r": "imagenet-r/ in --data-dir",
    "domainnet": "domainnet/ in --data-dir",
}
