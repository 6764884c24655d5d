"""The Split MNIST presets beside their published figures, over five seeds."""

from bench.accuracy.study import Study, print_head, print_row, scores

# Buzzega et al. (2020), Class-IL / Task-IL.
PUBLISHED = {
    "mnist-finetune": "19.60 / 94.94",
    "mnist-ewc": "20.46 / 98.39",
    "mnist-lwf": "19.62 / 94.11",
    "mnist-er-200": "80.43 / 97.86",
    "mnist-er-500": "86.12 / 99.04",
    "mnist-der-500": "90.54 / 98.84",
    "mnist-derpp-200": "85.61 / 98.76",
    "mnist-derpp-500": "91.00 / 98.94",
    "mnist-gem-500": "85.99 / 98.71",
    "mnist-agem-500": "46.66 / 98.93",
    "mnist-icarl-500": "70.10 / 98.32",
    "mnist-joint": "95.57 / 99.51",
}

if __name__ == "__main__":
    study = Study(__doc__, ["test"])
    print_head("Preset", "Class-IL", "Task-IL", "Published")
    for preset, published in PUBLISHED.items():
        print_row(f"`{preset}`", *scores(study.run({"preset": preset}, range(5))), published)
