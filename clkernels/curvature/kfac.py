"""Kronecker factors of the Fisher, for any module's linear layers and convolutions."""

import warnings
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature.batches import Batches, Forward
from clkernels.curvature.kfac_collectors import FactorCollector, Layer, MomentCollector
from clkernels.curvature.per_sample.fisher_pass import sweep, trained_parameters
from clkernels.curvature.samples import Estimate, check_kind

# Past ResNet-50's 4,608 and ViT-H's 5,120. Such a factor and its eigenvectors take 0.5 GB.
WIDEST = 8192
UNUSED = "it is unused: no sample's logits depend on it"


class Factors(dict[str, tuple[Tensor, Tensor]]):
    """{layer name: (A, G)}, and what became of every trained parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[str, Layer] = {}
        """The names of each factored layer's weight and bias."""
        self.transposed: set[str] = set()
        """The layers whose weight is stored as [in, out], as in the Conv1D of transformers."""
        self.fallbacks: dict[str, str] = {}
        """Each other parameter's name, and why it is not factored."""
        self.diagonal: dict[str, Tensor] = {}
        """Those parameters' diagonal Fisher."""


def kfac_factors(
    model: nn.Module,
    batches: Batches,
    *,
    kind: str = "sampled",
    likelihood: str = "categorical",
    forward: Forward | None = None,
    generator: torch.Generator | None = None,
    widest: int = WIDEST,
    group: distributed.Group = None,
) -> Factors:
    """A = E[a aᵀ] over a layer's inputs, with a 1 appended for its bias, and G = E[δ δᵀ].

    δ is one sample's gradient at the layer's output. Over the positions of an image or a sequence,
    A averages and G sums. A leaves out padding, and samples that do not reach the layer. The other
    arguments, and what happens to the model, are as for `diagonal_fisher`.

    Embeddings, norm layers, grouped convolutions and shared weights are not factored. The result's
    `fallbacks` says why for each such parameter, and `diagonal` has its Fisher. `layers` names each
    layer's weight and bias, and `transposed` has those whose weight is [in, out]. To save the
    factors, take `dict(factors)`.

    Args:
        widest: a layer with a wider A or G gets the diagonal Fisher, with a warning.
    """
    check_kind(kind)
    estimate = Estimate(kind, likelihood, forward)
    return measure_factors(model, batches, estimate, generator, group, widest)[0]


def measure_factors(
    model: nn.Module,
    batches: Batches,
    estimate: Estimate,
    generator: torch.Generator | None,
    group: distributed.Group,
    widest: int = WIDEST,
    stay_diagonal: Collection[str] = (),
) -> tuple[Factors, int]:
    """`kfac_factors`, and the number of this rank's samples."""
    factors, params = Factors(), trained_parameters(model)
    if not params:
        return factors, 0
    group, collector = distributed.group_of(model, group), FactorCollector(params, widest)
    collector.reasons |= dict.fromkeys(stay_diagonal, "it was not factored in an earlier task")
    count = sweep(model, params, batches, estimate, generator, collector)
    if collector.too_wide:
        layers = ", ".join(collector.too_wide)
        warnings.warn(f"wider than {widest}, and so on the diagonal Fisher: {layers}", stacklevel=3)
    # A layer that only some samples reach may be unknown to some ranks.
    ranks = distributed.gathered((collector.reached(), collector.reasons), group)
    reached = {weight: layer for layers, _ in ranks for weight, layer in layers.items()}
    reasons = {name: reason for _, known in ranks for name, reason in known.items()}
    for layer, transposed in (reached[name] for name in params if name in reached):
        collector.refuse_change(reasons.keys() & set(layer))
        sums, name = collector.sums_of(layer, transposed), layer.name
        factors[name] = sums.a.mean(max(1, sums.samples)), sums.g.mean(count)
        distributed.average_(factors[name][:1], sums.samples, group)
        factors.layers[name] = layer
        if transposed:
            factors.transposed.add(name)
    factored = {name for layer in factors.layers.values() for name in layer}
    factors.fallbacks = {n: reasons.get(n, UNUSED) for n in params if n not in factored}
    factors.diagonal = collector.rest.means(factors.fallbacks, count)
    distributed.average_(
        [*(g for _, g in factors.values()), *factors.diagonal.values()], count, group
    )
    return factors, count


def ekfac_scales(
    model: nn.Module,
    batches: Batches,
    layers: Mapping[str, Layer],
    bases: Mapping[str, tuple[Tensor, Tensor]],
    estimate: Estimate,
    generator: torch.Generator | None,
    group: distributed.Group = None,
) -> dict[str, Tensor]:
    """For each layer, the mean of (U_gᵀ ∇W U_a)² over samples. `bases` holds (U_a, U_g)."""
    collector = MomentCollector(layers, bases)
    count = sweep(model, trained_parameters(model), batches, estimate, generator, collector)
    scales = {name: total.div_(count) for name, total in collector.totals.items()}
    distributed.average_(scales.values(), count, group)
    return scales
