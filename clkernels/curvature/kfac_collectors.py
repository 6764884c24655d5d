"""Choosing the layers that K-FAC factors, and summing their statistics batch by batch."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.curvature.diagonal import DiagonalCollector
from clkernels.curvature.moments import SecondMoments
from clkernels.curvature.per_sample import closed_forms
from clkernels.curvature.per_sample.fisher_pass import Plan, SampleGradients
from clkernels.curvature.per_sample.taps import Use
from clkernels.ops.gradient_squares import accumulate_gradient_squares_
from clkernels.ops.linear import linear

# Patches at a time. A product needs a depth of some thousands to run at full speed.
_PATCH_ELEMENTS = 1 << 23
_NO_LAYER = "it belongs to no linear layer or convolution that is factored"


class Layer(NamedTuple):
    """The names of a factored layer's parameters."""

    weight: str
    bias: str | None

    @property
    def name(self) -> str:
        module, _, role = self.weight.rpartition(".")
        return module if role == "weight" else self.weight


def matrix_shape(weight: Tensor, layer: Layer, transposed: bool) -> tuple[int, int]:
    """[out, in], with a bias as one more input."""
    height, *others = weight.shape[::-1] if transposed else weight.shape
    return height, math.prod(others) + (layer.bias is not None)


@dataclass
class Sums:
    """One layer's sums over samples."""

    a: SecondMoments
    g: SecondMoments
    samples: int = 0
    """Those that have reached the layer."""


class _Factoring:
    """What both collectors do with a plan: check that each layer is used as before."""

    @staticmethod
    def refuse_change(names: Collection[str]) -> None:
        if names:
            raise ValueError(
                f"{min(names)} is used in another way than in the first batch, so it cannot be "
                "factored: use the diagonal Fisher for this model"
            )

    def calls_of(self, layers: Collection[Layer], plan: Plan) -> dict[Use, Layer]:
        calls: dict[Use, Layer] = {}
        for layer in layers:
            names = [name for name in layer if name is not None]
            call = plan.uses.get(layer.weight, [])[:1]
            self.refuse_change(
                [n for n in names if n in plan.others or plan.uses.get(n, []) != call]
            )
            calls |= dict.fromkeys(call, layer)
        return calls


class FactorCollector(_Factoring):
    """Sums A and G of each layer that can be factored, and the diagonal Fisher of all else."""

    def __init__(self, params: Mapping[str, Tensor], widest: int) -> None:
        self.params, self.widest = params, widest
        self.rest = DiagonalCollector(params)
        self.layers: dict[Layer, bool] = {}
        """For each factored layer, whether its weight is stored transposed."""
        self.reasons: dict[str, str] = {}
        """Why each parameter that has been used, and is in no layer, is not factored."""
        self.too_wide: list[str] = []
        self._sums: dict[Layer, Sums] = {}
        self._calls: dict[Use, Layer] = {}
        self._seen: dict[Use, tuple[Tensor, Tensor | None]] = {}
        """For each call of this batch, its inputs and which of its rows count, if not all."""
        self._may_be_padded = False
        self._counted: Tensor | None = None

    def reached(self) -> dict[str, tuple[Layer, bool]]:
        """By their weights' names, the layers that some sample has reached."""
        layers = [layer for layer, sums in self._sums.items() if sums.samples]
        return {layer.weight: (layer, self.layers[layer]) for layer in layers}

    def sums_of(self, layer: Layer, transposed: bool) -> Sums:
        if layer not in self._sums:
            weight = self.params[layer.weight]
            dtype = torch.promote_types(weight.dtype, torch.float32)
            with torch.inference_mode(False):
                sizes = matrix_shape(weight, layer, transposed)
                g, a = (SecondMoments(weight.new_zeros(n, n, dtype=dtype)) for n in sizes)
            self._sums[layer] = Sums(a, g)
        return self._sums[layer]

    def begin_batch(self, plan: Plan) -> Collection[Use]:
        factored = {name for layer in self.layers for name in layer}
        new = [name for name in self.params if name not in factored and name not in self.reasons]
        for name in new:
            self._assign(name, plan)
        factored = {name for layer in self.layers for name in layer}
        for name in new:
            if name in plan.uses and name not in factored:
                self.reasons.setdefault(name, _NO_LAYER)
        self._calls, self._may_be_padded = self.calls_of(self.layers, plan), plan.may_be_padded
        self._counted = None if plan.counted.all() else plan.counted
        unfactored = {name: uses for name, uses in plan.uses.items() if name not in factored}
        return {*self._calls, *self.rest.begin_batch(plan._replace(uses=unfactored))}

    def _assign(self, name: str, plan: Plan) -> None:
        uses = plan.uses.get(name, [])
        if name in plan.others or len(uses) > 1:
            self.reasons[name] = plan.others.get(name, "it is shared by several calls")
            return
        if (
            not uses
            or uses[0].kind not in ("linear", "conv")
            or uses[0].names.get("weight") != name
        ):
            return
        (use,), weight, bias = uses, self.params[name], uses[0].names.get("bias", "")
        fits = plan.uses.get(bias) == uses and bias not in self.reasons
        fits = fits and self.params[bias].shape == use.options["weight"].shape[:1]
        layer = Layer(name, bias if fits else None)
        if use.options.get("groups", 1) > 1:
            self.reasons |= dict.fromkeys(use.names.values(), "its convolution is grouped")
        elif (width := max(matrix_shape(weight, layer, use.transposed))) > self.widest:
            reason = f"its factor would be {width} wide, past the limit of {self.widest}"
            self.reasons |= dict.fromkeys(use.names.values(), reason)
            self.too_wide.append(f"{name} ({width})")
        else:
            self.layers[layer] = use.transposed

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None:
        self.rest.receive(use, inputs, delta)
        if use not in self._calls or not delta.numel():
            return
        g = self.sums_of(self._calls[use], use.transposed).g
        g.add(_by_position(use, delta.to(g.total.dtype)).flatten(0, 1))
        live = None if self._counted is None else self._counted[:, None].expand(delta.shape[:2])
        if use.places is not None:
            live = use.places >= 0
        elif self._may_be_padded and use.kind == "linear":
            live = delta.ne(0).any(2)  # padding gets no gradient
            if (earlier := self._seen.get(use, (None, None))[1]) is not None:
                live |= earlier  # the exact kind takes a backward pass for each class
        self._seen[use] = inputs, live

    def end_batch(self, sample_gradients: SampleGradients) -> None:
        while self._seen:
            use, (inputs, live) = self._seen.popitem()
            sums = self._sums[self._calls[use]]
            _add_inputs(sums, use, inputs.to(sums.a.total.dtype), live)
        self.rest.end_batch(sample_gradients)


def _add_inputs(sums: Sums, use: Use, inputs: Tensor, live: Tensor | None) -> None:
    """Adds each sample's mean of a aᵀ over the positions of its live rows."""
    if live is None or live.all():
        sums.samples += len(inputs)
        for part in _seen_by(use, inputs):
            sums.a.add(part.flatten(0, 1), 1 / part.shape[1])
        return
    sums.samples += int(live.any(1).sum())
    shares, done = (live / live.sum(1, keepdim=True))[live].to(inputs.dtype), 0
    for part in _seen_by(use, inputs[live][:, None]) if len(shares) else ():
        roots = (shares[done : done + len(part), None, None] / part.shape[1]).sqrt()
        whole = F.pad(part, (0, len(sums.a.total) - part.shape[2]), value=1)
        sums.a.add((whole * roots).flatten(0, 1))
        done += len(part)


class MomentCollector(_Factoring):
    """Sums each layer's squared per-sample gradients in its eigenbasis, for EKFAC."""

    def __init__(
        self, layers: Mapping[str, Layer], bases: Mapping[str, tuple[Tensor, Tensor]]
    ) -> None:
        self.layers, self.bases = layers, bases
        self.totals = {n: bases[n][0].new_zeros(len(bases[n][1]), len(bases[n][0])) for n in layers}
        self._calls: dict[Use, Layer] = {}

    def begin_batch(self, plan: Plan) -> Collection[Use]:
        self._calls = self.calls_of(self.layers.values(), plan)
        return self._calls

    def receive(self, use: Use, inputs: Tensor, delta: Tensor) -> None:
        name = self._calls[use].name
        (a_vectors, g_vectors), total, done = self.bases[name], self.totals[name], 0
        rotated = linear(_by_position(use, delta.to(total.dtype)), g_vectors.T)
        for part in _seen_by(use, inputs.to(total.dtype)):
            width = part.shape[2]
            bias = a_vectors[width] if len(a_vectors) > width else None
            seen = linear(part, a_vectors[:width].T, bias)
            accumulate_gradient_squares_(total, seen, rotated[done : done + len(part)])
            done += len(part)

    def end_batch(self, sample_gradients: SampleGradients) -> None:
        pass


def _seen_by(use: Use, inputs: Tensor) -> Iterator[Tensor]:
    """What the weight multiplies, some samples at a time: [samples, positions, in]."""
    if use.kind == "linear":
        yield inputs
        return
    weight = use.options["weight"]
    patches = closed_forms.patches(inputs.flatten(0, 1), weight.shape[2:], use.options)
    patches = patches.unflatten(0, inputs.shape[:2])
    for some in patches.split(max(1, _PATCH_ELEMENTS // patches[0].numel())):
        # Copied with the positions innermost, which is how they lie in the image.
        columns = some.movedim((0, 1), (weight.dim() - 1, weight.dim()))
        yield columns.reshape(weight[0].numel(), len(some), -1).permute(1, 2, 0)


def _by_position(use: Use, delta: Tensor) -> Tensor:
    """[samples, positions, out]."""
    return delta.flatten(3).mT.flatten(1, 2) if use.kind == "conv" else delta
