"""A compared run through `cltrain.run`. It names every setting, so no default changes the work."""

from typing import Any

import cltrain
from bench.runs import cases
from bench.runs.cases import Case
from bench.runs.protocol import Job, Outcome


def run(job: Job, **more: Any) -> Outcome:
    options = _options(job.case) | more
    options.update(device=job.device, seed=job.seed)
    start = job.clock()
    results = cltrain.run(dataset=job.arrays, method_options=_of_method(job.case), **options)
    seconds = job.clock() - start
    accuracy = results["summary"]["class_il"]
    return Outcome(results["train_seconds"], seconds, results["steps"], accuracy)


def _options(case: Case) -> dict[str, Any]:
    names = "method", "model", "tasks", "epochs", "batch_size", "lr", "augment"
    options = {name: getattr(case, name) for name in names}
    options |= {"refresh": "none", "precision": "fp32", "eval_batch_size": cases.SCORING_BATCH}
    options |= {"schedule": "constant", "weight_decay": 0.0, "cache": False}
    if case.augment:
        options |= {"augment_policy": "crop-flip", "crop_padding": cases.PADDING, "flip": True}
    if case.has_prompts:
        options |= {"weights": case.weights, "image_size": case.image_size, "crop_share": 1.0}
        options |= {"standardize": True, "mean": (0.5,), "std": (0.5,)}
        return options | {"optimizer": "adam", "heads": "per-task"}
    options |= {"standardize": False, "optimizer": "sgd", "momentum": 0.0, "heads": "shared"}
    options |= {"buffer_size": case.buffer_size}
    return options if case.method == "icarl" else options | {"replay_size": case.batch_size}


def _of_method(case: Case) -> dict[str, Any]:
    pool = {
        "components": case.tasks * cases.COMPONENTS,
        "length": cases.LENGTH,
        "layers": cases.LAYERS,
        "warm_start": False,
    }
    basis = {"projection": True, "look_ahead": 1.0, "basis_update": "residual"}
    basis |= {"energy": cases.ENERGY, "queries": cases.QUERIES}
    router = {"router": "ova", "temperature": cases.TEMPERATURE, "positive": cases.POSITIVE}
    router |= {"prototypes": cases.PROTOTYPES, "balanced": False, "refit": 0, "calibration": "none"}
    by_method: dict[str, dict[str, Any]] = {
        "derpp": {"alpha": cases.ALPHA, "beta": cases.BETA},
        "coda": pool,
        "koppa": pool | basis | router,
    }
    return by_method.get(case.method, {})
