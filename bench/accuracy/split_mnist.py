"""The methods on Split MNIST beside their published figures, over five seeds.

The rows without a published figure show that a method runs in this setting, and not the best that
it can do. `ncm` keeps the features of the first task, and `ranpac` those of the untrained MLP.
`nct` and `pronc` merge their memory into the task, so they see each stored sample once.
"""

from bench.accuracy.study import Options, Study, figures
from bench.rows import Table
from cltrain.options.fields import flag

# Buzzega et al. (2020), Class-IL / Task-IL.
PUBLISHED = {
    "mnist-finetune": "19.60 / 94.94",
    "mnist-ewc": "20.46 / 98.39",
    "mnist-si": "19.27 / 96.00",
    "mnist-lwf": "19.62 / 94.11",
    "mnist-er-200": "80.43 / 97.86",
    "mnist-er-500": "86.12 / 99.04",
    "mnist-der-500": "90.54 / 98.84",
    "mnist-derpp-200": "85.61 / 98.76",
    "mnist-derpp-500": "91.00 / 98.94",
    "mnist-gem-500": "85.99 / 98.71",
    "mnist-agem-500": "46.66 / 98.93",
    "mnist-icarl-500": "70.10 / 98.32",
    "mnist-gdumb-500": "90.2",  # Prabhu et al. (2020)
    "mnist-joint": "95.57 / 99.51",
}
# That paper has no row for these, so they take fine-tuning's settings.
OTHERS: list[Options] = [
    {"method": "cpr"},
    {"method": "vcl", "lr": 0.001},
    {"method": "gpm"},
    {"method": "ncm"},
    {"method": "ranpac", "method_options": {"width": 1000}},
    {"method": "nct", "buffer_size": 500},
    {"method": "pronc", "buffer_size": 500},
]


def command_line(options: Options) -> str:
    dotted = {f"method.{name}": value for name, value in options.get("method_options", {}).items()}
    plain = {name: value for name, value in options.items() if name != "method_options"}
    return " ".join(f"{flag(name)} {value}" for name, value in (plain | dotted).items())


if __name__ == "__main__":
    study = Study(__doc__, ["test"])
    table = Table("split_mnist")
    rows: list[tuple[Options, str]] = [
        ({"preset": name}, figure) for name, figure in PUBLISHED.items()
    ]
    for options, published in rows + [
        ({"preset": "mnist-finetune"} | other, "") for other in OTHERS
    ]:
        runs = study.run(options, range(5))
        table.add(options=command_line(options), **figures(runs), published=published)
