"""Times every feature through every interface, and lists the widest gaps to their floors.

python -m bench.gaps [--interfaces methods loops integrations commands] [--only NAME...]
"""

import argparse
import warnings

import torch

from bench import rows
from bench.gaps import commands, integrations, loops, methods
from cltrain.training.process import keeping_freed_memory

INTERFACES = {
    "methods": methods,
    "loops": loops,
    "integrations": integrations,
    "commands": commands,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--only", nargs="+", metavar="NAME", help="Only these features.")
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    parser.add_argument("--no-rows", action="store_true", help="Add nothing to bench/results.")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    table, ratios = rows.Table(None if given.no_rows else "gaps"), {}
    with keeping_freed_memory(True):  # as `clkernels run` does
        for interface in given.interfaces:
            module = INTERFACES[interface]
            for feature in (name for name in module.FEATURES if name in (given.only or [name])):
                for size in given.sizes:
                    gap = module.measure(feature, size)
                    ratio = ratios[f"{interface}: {feature}, {size}"] = (
                        gap.seconds / gap.floor_seconds
                    )
                    table.add(
                        interface=interface,
                        feature=feature,
                        size=size,
                        input=gap.input,
                        seconds=f"{gap.seconds:.3g}",
                        floor=gap.floor,
                        over_floor=f"{ratio:.2f}",
                    )
    print("\nThe widest gaps:")
    for name in sorted(ratios, key=lambda name: -ratios[name])[:10]:
        print(f"{ratios[name]:.2f}  {name}")


if __name__ == "__main__":
    main()
