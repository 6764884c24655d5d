"""The time of RanPAC's fit to one task of MNIST's digits, on the untrained MLP's features.

The width is five sixths of the task's samples, as the default of 10,000 is of 12,000. To compare
with another version, put that on PYTHONPATH and run this file by its path.
"""

import argparse
import resource
import time
import warnings

import numpy as np

import cltrain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", required=True, help="MNIST as an npz file")
    parser.add_argument("--width", type=int, default=10_000)
    arguments = parser.parse_args()
    archive = np.load(arguments.dataset)
    data: dict[str, np.ndarray] = {}
    # All ten digits make one task, since any method tells two of them apart.
    for part, count in (("train", arguments.width * 6 // 5), ("test", 10_000)):
        rows = np.random.default_rng(0).permutation(len(archive[f"y_{part}"]))[:count]
        data |= {key: archive[key][rows] for key in (f"x_{part}", f"y_{part}")}
    warnings.simplefilter("ignore")
    for width in (10, arguments.width):  # The first run only loads the modules.
        start = time.process_time()
        outcome = cltrain.run(
            method="ranpac", method_options={"width": width}, dataset=data, tasks=1, device="cpu"
        )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{time.process_time() - start:.1f} s of CPU time, "
        f"accuracy {outcome['summary']['class_il']:.2f}, peak {peak:.0f} MiB"
    )


if __name__ == "__main__":
    main()
