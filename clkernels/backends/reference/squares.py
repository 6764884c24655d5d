from torch import Tensor


def accumulate_squares_(totals: list[Tensor], values: list[Tensor]) -> None:
    for total, rows in zip(totals, values, strict=True):
        total += rows.to(total.dtype).square().sum(0)
