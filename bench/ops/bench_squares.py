import torch

import clkernels as ck
from bench import timing, workloads


def per_tensor(totals, values):
    for total, rows in zip(totals, values, strict=True):
        total += rows.square().sum(0)


def foreach(totals, rows):
    for row in rows:
        torch._foreach_addcmul_(totals, row, row)


def test_accumulate_squares(compare, device):
    name, shapes = workloads.parameter_shapes(device)
    totals = [torch.zeros(shape, device=device) for shape in shapes]
    values = [torch.randn(4, *shape, device=device) for shape in shapes]
    rows = [[tensor[row] for tensor in values] for row in range(4)]
    # Four rows and the totals are read, and the totals are written.
    same_bytes = torch.randn(6 * sum(map(torch.numel, totals)), device=device)
    compiled = torch.compile(per_tensor)
    compare(
        f"`accumulate_squares_`, 4 gradients of {name}",
        {
            timing.OURS: lambda: ck.accumulate_squares_(totals, values),
            "per-tensor eager": lambda: per_tensor(totals, values),
            "`_foreach`": lambda: foreach(totals, rows),
            "`torch.compile`": lambda: compiled(totals, values),
            "floor: one `sum` of as many bytes": same_bytes.sum,
        },
    )
