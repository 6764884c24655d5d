"""The methods that store no samples, on permuted and rotated MNIST. `tune` uses validation only."""

from bench.accuracy.study import Options, Study, figures
from bench.rows import Table

BASE = {
    "scenario": "permuted",
    "tasks": 10,
    "epochs": 1,
    "batch_size": 128,
    "train_per_class": 2000,
}
SGD = {"lr": 0.1}


def _ewc(curvature: str, strength: float) -> Options:
    options = {"curvature": curvature, "strength": strength, "stable": False}
    return SGD | {"method": "ewc", "method_options": options}


def _natural(curvature: str, alpha: float) -> Options:
    options = {"curvature": curvature, "alpha": alpha}
    return SGD | {"method": "finetune", "optimizer": "natural", "natural_options": options}


# Each method's first candidate is the one that won.
CANDIDATES: dict[str, list[Options]] = {
    "Fine-tuning": [{"method": "finetune", "lr": lr} for lr in (0.1, 0.03, 0.2)],
    "Fine-tuning, Adam": [{"method": "finetune", "optimizer": "adam", "lr": 1e-3}],
    "EWC": [_ewc("diagonal", strength) for strength in (10, 0.7, 3, 30)],
    "EWC, K-FAC": [_ewc("kfac", strength) for strength in (1, 0.1, 0.3, 3)],
    "VCL": [
        *({"method": "vcl", "method_options": {"kl_weight": w}} for w in (0.1, 1, 0.01)),
        {"method": "vcl", "method_options": {"kl_weight": 0.1, "variance": 1e-3}},
        {"method": "vcl", "method_options": {"kl_weight": 0.1, "variance_speed": 30}},
    ],
    "Natural gradient": [_natural("diagonal", alpha) for alpha in (1e3, 1e2, 1e4)],
    "Natural gradient, K-FAC": [_natural("kfac", alpha) for alpha in (1e2, 1e3, 1e4)],
}

if __name__ == "__main__":
    study = Study(__doc__, ["tune", "test"])
    if study.part == "tune":
        table = Table()
        for options in (options for each in CANDIDATES.values() for options in each):
            runs = study.run(BASE | options | {"validation": 0.1}, [100])
            table.add(options=options, **figures(runs, "class_il"))
    else:
        table = Table("regularisers")
        # The last one is scored on validation only.
        for name, (chosen, *_) in list(CANDIDATES.items())[:-1]:
            for scenario in ("permuted", "rotated"):
                runs = study.run(BASE | chosen | {"scenario": scenario}, range(3))
                table.add(method=name, scenario=scenario, **figures(runs, "class_il", "forgetting"))
