"""Kronecker factors of the Fisher, for any module's linear layers and convolutions."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clkernels import distributed
from clkernels.curvature import closed_forms
from clkernels.curvature.diagonal import DiagonalCollector
from clkernels.curvature.fisher_pass import Trial, sweep, trained_parameters
from clkernels.curvature.layers import Use
from clkernels.curvature.moments import SecondMoments
from clkernels.curvature.running import ByName
from clkernels.curvature.samples import Batches, Targets, check_kind

# Past ResNet-50's 4,608 and ViT-H's 5,120. Such a factor and its eigenvectors take 0.5 GB.
WIDEST = 8192
# Patches at a time. A product needs a depth of some thousands to run at full speed.
_PATCH_ELEMENTS = 1 << 23


class Layer(NamedTuple):
    weight: str
    bias: str | None


class Factors(dict[str, tuple[Tensor, Tensor]]):
    """{layer name: (A, G)}, and what became of every trained parameter."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[str, Layer] = {}
        """The names of each factored layer's weight and bias."""
        self.fallbacks: dict[str, str] = {}
        """Each other parameter's name, and why it is not factored."""
        self.diagonal: dict[str, Tensor] = {}
        """Those parameters' diagonal Fisher."""


def kfac_factors(
    model: nn.Module,
    batches: Batches,
    *,
    kind: str = "sampled",
    generator: torch.Generator | None = None,
    widest: int = WIDEST,
    group: distributed.Group = None,
) -> Factors:
    """A = E[a aᵀ] over a layer's inputs, with a 1 appended for its bias, and G = E[δ δᵀ].

    δ is one sample's gradient at the layer's output. Over the positions of an image or a sequence,
    A averages and G sums. The other arguments, and what happens to the model, are as for
    `diagonal_fisher`.

    Args:
        widest: a layer with a wider A or G gets the diagonal Fisher, with a warning.
    """
    check_kind(kind)
    factors, params = Factors(), trained_parameters(model)
    if not params:
        return factors

    def make_collector(trial: Trial) -> _FactorCollector:
        _assign(factors, params, trial, widest)
        rest = DiagonalCollector(model, {name: params[name] for name in factors.fallbacks}, trial)
        return _FactorCollector(params, factors.layers, rest)

    collector, count = sweep(model, batches, kind, generator, make_collector)
    for name, (a, g) in collector.sums.items():
        factors[name] = a.mean(count), g.mean(count)
    factors.diagonal = collector.rest.means(count)
    means = [*(factor for pair in factors.values() for factor in pair), *factors.diagonal.values()]
    distributed.average_(means, count, distributed.group_of(model, group))
    return factors


def ekfac_scales(
    model: nn.Module,
    batches: Batches,
    layers: Mapping[str, Layer],
    bases: Mapping[str, tuple[Tensor, Tensor]],
    kind: str,
    generator: torch.Generator | None,
    group: distributed.Group = None,
) -> dict[str, Tensor]:
    """For each layer, the mean of (U_gᵀ ∇W U_a)² over samples. `bases` holds (U_a, U_g)."""
    params = trained_parameters(model)
    collector, count = sweep(
        model, batches, kind, generator, lambda _: _MomentCollector(params, layers, bases)
    )
    scales = {name: total.div_(count) for name, total in collector.totals.items()}
    distributed.average_(scales.values(), count, group)
    return scales


def matrix_shape(layer: Layer, params: Mapping[str, Tensor] | ByName) -> tuple[int, int]:
    height, *others = params[layer.weight].shape
    return height, math.prod(others) + (layer.bias is not None)


def _assign(factors: Factors, params: Mapping[str, Tensor], trial: Trial, widest: int) -> None:
    reasons: dict[str, str] = {}
    too_wide = []
    for name, use in trial.uses.items():
        if use.kind not in ("linear", "conv2d") or params[name].dim() < 2:
            reasons.setdefault(
                name, "it belongs to no linear layer or convolution that is factored"
            )
        elif use.names.get("weight") == name:
            bias = use.names.get("bias")
            fits = bias in trial.uses and params[bias].shape == params[name].shape[:1]
            layer = Layer(name, bias if fits else None)
            if use.options.get("groups", 1) > 1:
                reasons |= dict.fromkeys(use.names.values(), "its convolution is grouped")
            elif (width := max(matrix_shape(layer, params))) > widest:
                reason = f"its factor would be {width} wide, past the limit of {widest}"
                reasons |= dict.fromkeys(use.names.values(), reason)
                too_wide.append(f"{name} ({width})")
            else:
                module, _, role = name.rpartition(".")
                factors.layers[module if role == "weight" else name] = layer
    otherwise = (
        "it is shared, unused, or used by something other than one plain call with a sample a row"
        if trial.batched
        else "the model's samples interact, or its activations are checkpointed"
    )
    factored = {name for layer in factors.layers.values() for name in layer}
    factors.fallbacks = {n: reasons.get(n, otherwise) for n in params if n not in factored}
    if too_wide:
        message = f"wider than {widest}, and so on the diagonal Fisher: {', '.join(too_wide)}"
        warnings.warn(message, stacklevel=5)


class _LayerCollector:
    def __init__(self, params: Mapping[str, Tensor], layers: Mapping[str, Layer]) -> None:
        self.layers = layers
        self.by_weight = {layer.weight: name for name, layer in layers.items()}
        self.params = {n: params[n] for layer in layers.values() for n in layer if n is not None}

    def watched(self) -> Mapping[str, Tensor]:
        return self.params

    def begin_batch(self, covered: set[str], used: set[str]) -> None:
        if changed := sorted(self.params.keys() & used - covered):
            raise ValueError(
                f"{changed[0]} is used in another way than in the first batch, so it cannot be "
                "factored: use the diagonal Fisher for this model"
            )

    def end_batch(self, inputs: Tensor, targets: Targets) -> None:
        pass

    def zeros(self, name: str, *shape: int) -> Tensor:
        weight = self.params[self.layers[name].weight]
        return weight.new_zeros(shape, dtype=torch.promote_types(weight.dtype, torch.float32))

    def seen_by(self, name: str, use: Use, inputs: Tensor) -> Iterator[Tensor]:
        """What the weight multiplies, some samples at a time: [samples, positions, in]."""
        weight = self.params[self.layers[name].weight]
        if use.kind == "linear":
            yield inputs.reshape(len(inputs), -1, weight.shape[1])
            return
        patches = closed_forms.patches(inputs, weight.shape[2:], use.options)
        for some in patches.split(max(1, _PATCH_ELEMENTS // patches[0].numel())):
            # Copied with the positions innermost, which is how they lie in the image.
            columns = some.movedim(0, 3).reshape(weight[0].numel(), len(some), -1)
            yield columns.permute(1, 2, 0)


def _by_position(use: Use, delta: Tensor) -> Tensor:
    """[samples, positions, out]."""
    if use.kind == "conv2d":
        return delta.flatten(2).mT
    return delta.reshape(len(delta), -1, delta.shape[-1])


class _FactorCollector(_LayerCollector):
    def __init__(
        self, params: Mapping[str, Tensor], layers: Mapping[str, Layer], rest: DiagonalCollector
    ) -> None:
        super().__init__(params, layers)
        self.rest = rest
        self.sums = {
            name: [
                SecondMoments(self.zeros(name, size, size))
                for size in matrix_shape(layer, params)[::-1]
            ]
            for name, layer in layers.items()
        }
        self.inputs_counted: set[str] = set()

    def watched(self) -> Mapping[str, Tensor]:
        return {**self.params, **self.rest.watched()}

    def begin_batch(self, covered: set[str], used: set[str]) -> None:
        super().begin_batch(covered, used)
        self.rest.begin_batch(covered, used)
        self.inputs_counted.clear()

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None:
        self.rest.receive(use, inputs, delta)
        name = self.by_weight.get(use.names.get("weight", ""))
        if name is None or not (delta.numel() and inputs.numel()):
            return
        a, g = self.sums[name]
        g.add(_by_position(use, delta.to(g.total.dtype)).flatten(0, 1))
        if name in self.inputs_counted:  # the exact kind takes a backward pass for each class
            return
        self.inputs_counted.add(name)
        for part in self.seen_by(name, use, inputs.to(a.total.dtype)):
            a.add(part.flatten(0, 1), 1 / part.shape[1])

    def end_batch(self, inputs: Tensor, targets: Targets) -> None:
        self.rest.end_batch(inputs, targets)


class _MomentCollector(_LayerCollector):
    def __init__(
        self,
        params: Mapping[str, Tensor],
        layers: Mapping[str, Layer],
        bases: Mapping[str, tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__(params, layers)
        self.bases = bases
        self.totals = {
            n: self.zeros(n, *matrix_shape(layer, params)) for n, layer in layers.items()
        }

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None:
        name = self.by_weight.get(use.names.get("weight", ""))
        if name is None or not (delta.numel() and inputs.numel()):
            return
        (a_vectors, g_vectors), total, done = self.bases[name], self.totals[name], 0
        rotated = _by_position(use, delta.to(total.dtype)) @ g_vectors
        for part in self.seen_by(name, use, inputs.to(total.dtype)):
            width = part.shape[2]
            bias = a_vectors[width] if len(a_vectors) > width else None
            seen = F.linear(part, a_vectors[:width].T, bias)
            closed_forms.add_products(total, rotated[done : done + len(part)].mT, seen)
            done += len(part)
