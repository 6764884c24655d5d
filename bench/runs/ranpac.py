"""The time of RanPAC's fit to one task of MNIST's digits, on the untrained MLP's features.

The width is five sixths of the task's samples, as the default of 10,000 is of 12,000. The same fit
then runs on torch's products, which `torch.compile` would call too.
"""

import argparse
import contextlib
import resource
import time
import warnings

import numpy as np

import clkernels as ck
import cltrain
from bench.rows import Table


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
    # The first run only loads the modules, and has the system map the memory once.
    recorded = Table("ranpac")
    for table, backend in ((Table(), "cpu"), (recorded, "cpu"), (recorded, "reference")):
        start = time.perf_counter()
        with ck.use_backend("reference") if backend == "reference" else contextlib.nullcontext():
            outcome = cltrain.run(
                method="ranpac",
                method_options={"width": arguments.width},
                dataset=data,
                model="mlp",
                tasks=1,
                device="cpu",
            )
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
        table.add(
            width=arguments.width,
            backend=backend,
            seconds=f"{seconds:.1f}",
            accuracy=f"{outcome['summary']['class_il']:.2f}",
            peak_mib=round(peak.ru_maxrss / 1024),
        )


if __name__ == "__main__":
    main()
