"""Using the rows of the model's head as directions, with no bias."""

import torch
import torch.nn.functional as F
from torch import Tensor

import clkernels as ck
from cltrain.models.network import Network

OPS = "etf_logits", "etf_logits_backward"


def cosines(network: Network, features: Tensor) -> Tensor:
    """The cosine of each sample's features with each row of the head."""
    return ck.etf_logits(features, F.normalize(network.linear_head().weight))


@torch.no_grad()
def give_rows_a_direction(network: Network, generator: torch.Generator) -> None:
    """A head that has grown has rows of zeros, which have no cosine. They become random."""
    weight = network.linear_head().weight
    drawn = torch.randn(weight.shape, generator=generator).to(weight) / weight.shape[1] ** 0.5
    weight.copy_(torch.where(weight.any(1, keepdim=True), weight, drawn))
