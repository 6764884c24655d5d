"""The kernel launches of one step in the second task, counted on the tests' stand-in GPU.

A launch is one aten op, or one of our own kernels. cuDNN and cuBLAS may start several for one op.
"""

import warnings
from typing import Any
from unittest import mock

import torch

import clkernels as ck
import cltrain
from bench.rows import Table
from bench.runs import plain
from bench.runs.cases import Case
from bench.runs.protocol import Job, made_up
from tests import stand_in

VIT = {"model": "test_vit", "weights": "random", "image_size": 32}
CASES: dict[str, dict[str, Any]] = {
    "ER": {"method": "er"},
    "DER++": {"method": "derpp"},
    "DER++, a step that refreshes": {"method": "derpp", "refresh": "diagonal"},
    "ProNC": {"method": "pronc"},
    "KOPPA, on a ViT of 6 blocks": {"method": "koppa", **VIT},
}
# The count depends on neither the images' size nor the batch's, so both are small.
SMALL: dict[str, Any] = {"model": "resnet18", "tasks": 2, "steps": 2, "batch_size": 4}


def ours(options: dict[str, Any], installed: tuple[str, ...]) -> int:
    data = made_up(16, (3, 16, 16), 4)
    with stand_in.gpu(installed) as device, mock.patch.object(ck, "check_kernels", return_value=[]):
        cltrain.run(dataset=data, device="cuda", cache=False, **SMALL | options)
    return max(step.launches for step in device.steps[-2:])


def of_plain_loop(method: str) -> int:
    """The difference that one more step makes. This loop does not crop or flip."""
    totals = []
    for steps in (2, 3):
        case = Case(method, "resnet18", 4, 1, 8 * steps, 1, augment=False)
        job = Job(case, made_up(32 * steps, (3, 8, 8), 4), "cuda")
        with stand_in.gpu() as device, device.counting() as counts:
            plain.loop(job)
        totals.append(counts.launches)
    return totals[1] - totals[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    table = Table("launches")
    for title, options in CASES.items():
        with_nvcc, without_nvcc, no_kernel = [
            ours(options, backends) for backends in (stand_in.WITH_NVCC, stand_in.WITHOUT_NVCC, ())
        ]
        has_loop = options in ({"method": "er"}, {"method": "derpp"})
        table.add(
            step=title,
            with_nvcc=with_nvcc,
            without_nvcc=without_nvcc,
            no_kernel=no_kernel,
            plain_loop=of_plain_loop(options["method"]) if has_loop else "",
        )
