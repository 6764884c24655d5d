"""The original NCT's projector, between a model's features and its head."""

from torch import Tensor, nn

from cltrain.models.network import Network


class _Projector(nn.Module):
    """BatchNorm(W₃·φ(W₂·φ(W₁f)) + W₀f), where φ is LayerNorm and then a leaky ReLU."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        hidden = 2 * before
        first, second = (
            (nn.Linear(width, hidden), nn.LayerNorm(hidden), nn.LeakyReLU(0.1))
            for width in (before, hidden)
        )
        self.main = nn.Sequential(*first, *second, nn.Linear(hidden, after, bias=False))
        self.shortcut, self.norm = nn.Linear(before, after, bias=False), nn.BatchNorm1d(after)

    def forward(self, features: Tensor) -> Tensor:
        return self.norm(self.main(features) + self.shortcut(features))


def with_projector(network: Network, width: int) -> Network:
    """The network whose features are the projector's outputs. The model is changed in place."""
    model, head = network.model, network.linear_head()
    added = nn.Sequential(_Projector(head.in_features, width), nn.Linear(width, head.out_features))
    added.to(head.weight.device)
    if model is head:
        model = added
    else:
        model.set_submodule(next(name for name, m in model.named_modules() if m is head), added)
    projected = Network(model, network.example, network.dtype)
    projected.keeps_eval_mode = network.keeps_eval_mode
    return projected
