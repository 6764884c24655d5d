"""What each rank has of its own, such as generators, in the checkpoint that the first writes."""

from typing import Any

import torch.distributed as dist

from clkernels import distributed
from clkernels.integrations.storable import decoded, encoded


def of_all_ranks(value: Any, group: distributed.Group) -> list[Any]:
    return distributed.gathered(encoded(value), group)


def of_this_rank(values: list[Any], group: distributed.Group) -> Any:
    """A run may go on with more ranks than it had."""
    return decoded(values[0 if group is None else dist.get_rank(group) % len(values)])
