"""From logits and labels to the gradients whose squares make up the Fisher."""

import itertools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from clkernels.curvature.batches import Batch, Outputs, tensors_of
from clkernels.curvature.packing import IGNORED

# Below this, a sample's weight times its squared gradient nears the end of fp32's range.
_LEAST_LOG_WEIGHT = math.log(1e-25)
# Labels are drawn for so many logits at a time, which stay in a CPU's cache.
_DRAWN_AT_ONCE = 1 << 19


class Likelihood:
    """p(y | x) for one batch. A sample has P targets, which are independent given the logits."""

    def __init__(self, logits: Tensor, labels: Tensor | None) -> None:
        self.logits = logits
        """[B, P, C] for classes, and otherwise [B, P]."""
        self.labels = labels
        """[B, P], or None."""
        self.wide = torch.promote_types(logits.dtype, torch.float32)

    def checked_labels(self) -> Tensor:
        """The labels, with 0 in place of those that are left out."""
        if self.labels is None:
            raise ValueError("this kind of Fisher needs labels: give them, or use kind='sampled'")
        return self.labels.masked_fill(self.labels.to(self.wide) == IGNORED, 0)

    def draw(self, generator: torch.Generator | None) -> Tensor:
        raise NotImplementedError

    def log_probabilities(self, targets: Tensor) -> Tensor:
        """[B, P]."""
        raise NotImplementedError

    def gradient(self, targets: Tensor, rows: slice) -> Tensor:
        """Of −log p(targets) in the logits of those rows. The caller may change it in place."""
        raise NotImplementedError

    def roots(self, position: int, rows: slice) -> Iterator[Tensor]:
        """Vectors whose outer products sum to the Fisher of one position's logits."""
        raise NotImplementedError

    def _random(self, generator: torch.Generator | None, normal: bool = False) -> Tensor:
        # One number a target, so that on the CPU the batch size does not change a uniform draw.
        device = self.logits.device if generator is None else generator.device
        draw = torch.randn if normal else torch.rand
        numbers = draw(self.logits.shape[:2], generator=generator, device=device)
        return numbers.to(self.logits.device, self.wide, non_blocking=self.logits.is_cuda)


class Categorical(Likelihood):
    """A softmax over the last dimension."""

    def checked_labels(self) -> Tensor:
        count, _, classes = self.logits.shape
        if self.labels is None:
            raise ValueError(f"this kind of Fisher needs {count} integer labels for {count} inputs")
        labels = super().checked_labels().long()
        lowest, highest = map(int, labels.aminmax())
        if lowest < 0 or highest >= classes:
            raise ValueError(
                f"labels run from {lowest} to {highest}, but the model has {classes} classes"
            )
        return labels

    def draw(self, generator: torch.Generator | None) -> Tensor:
        uniform, logits, drawn = self._random(generator), self.logits.flatten(0, 1), []
        rows = max(1, _DRAWN_AT_ONCE // logits.shape[1]) if logits.is_cpu else len(logits)
        for part, numbers in zip(logits.split(rows), uniform.view(-1, 1).split(rows), strict=True):
            cumulative = part.softmax(1, dtype=self.wide).cumsum_(1)
            drawn.append(torch.searchsorted(cumulative, numbers * cumulative[:, -1:], right=True))
        return torch.cat(drawn).clamp_max_(logits.shape[1] - 1).view(uniform.shape)

    def log_probabilities(self, targets: Tensor) -> Tensor:
        return self.logits.log_softmax(2, dtype=self.wide).gather(2, targets[..., None])[..., 0]

    def gradient(self, targets: Tensor, rows: slice) -> Tensor:
        return _minus_one_hot_(
            self.logits[rows].softmax(2, dtype=self.wide), targets[rows, :, None]
        )

    def roots(self, position: int, rows: slice) -> Iterator[Tensor]:
        probabilities = self.logits[rows, position].softmax(1, dtype=self.wide)
        for chosen in torch.arange(probabilities.shape[1], device=probabilities.device):
            chosen = chosen.expand(len(probabilities), 1)
            gradient = _minus_one_hot_(probabilities.clone(), chosen)
            yield gradient.mul_(probabilities.gather(1, chosen).sqrt())


def _minus_one_hot_(probabilities: Tensor, chosen: Tensor) -> Tensor:
    # Summing the other classes keeps p − 1 accurate where p rounds to 1.
    others = probabilities.scatter_(-1, chosen, 0.0)
    return others.scatter_(-1, chosen, -others.sum(-1, keepdim=True))


class Bernoulli(Likelihood):
    """A sigmoid of each logit."""

    def checked_labels(self) -> Tensor:
        labels = super().checked_labels().to(self.wide)
        lowest, highest = map(float, labels.aminmax())
        if not 0 <= lowest <= highest <= 1:
            raise ValueError(
                f"labels run from {lowest:g} to {highest:g}, but the likelihood 'bernoulli' needs "
                "them between 0 and 1"
            )
        return labels

    def draw(self, generator: torch.Generator | None) -> Tensor:
        return (self._random(generator) < self.logits.to(self.wide).sigmoid()).to(self.wide)

    def log_probabilities(self, targets: Tensor) -> Tensor:
        logits = self.logits.to(self.wide)
        return -F.binary_cross_entropy_with_logits(logits, targets.to(self.wide), reduction="none")

    def gradient(self, targets: Tensor, rows: slice) -> Tensor:
        logits = self.logits[rows].to(self.wide)
        return (1 - targets[rows]) * logits.sigmoid() - targets[rows] * (-logits).sigmoid()

    def roots(self, position: int, rows: slice) -> Iterator[Tensor]:
        logits = self.logits[rows, position].to(self.wide)
        yield (logits.sigmoid() * (-logits).sigmoid()).sqrt()


class Gaussian(Likelihood):
    """A normal distribution of unit variance around each output."""

    def draw(self, generator: torch.Generator | None) -> Tensor:
        return self.logits + self._random(generator, normal=True)

    def log_probabilities(self, targets: Tensor) -> Tensor:
        return -0.5 * ((self.logits.to(self.wide) - targets).square() + math.log(2 * math.pi))

    def gradient(self, targets: Tensor, rows: slice) -> Tensor:
        return self.logits[rows].to(self.wide) - targets[rows]

    def roots(self, position: int, rows: slice) -> Iterator[Tensor]:
        yield torch.ones_like(self.logits[rows, position], dtype=self.wide)


def likelihood_of(name: str, logits: Tensor, labels: Tensor | None) -> Likelihood:
    """Checks that the shapes suit the likelihood, without reading a value."""
    count, shape = len(logits), tuple(logits.shape)
    if name in ("bernoulli", "gaussian"):
        if labels is not None and labels.squeeze().shape != logits.squeeze().shape:
            raise ValueError(
                f"the likelihood {name!r} needs a label for each output, but the outputs are "
                f"{shape} and the labels {tuple(labels.shape)}"
            )
        labels = None if labels is None else labels.reshape(count, -1)
        return (Bernoulli if name == "bernoulli" else Gaussian)(logits.reshape(count, -1), labels)
    if logits.dim() == 1 or shape[-1] == 1:
        raise ValueError(
            "the model has one output, whose softmax is always 1: choose likelihood='bernoulli' "
            "for a binary classifier, or 'gaussian' for a regression"
        )
    if logits.dim() > 3 or (name == "next-token" and logits.dim() != 3):
        wanted = "[B, T, C]" if name == "next-token" else "[B, C] or [B, T, C]"
        raise ValueError(
            f"the likelihood {name!r} needs logits {wanted}, not {shape}: choose another, or "
            "reshape them in a forward= function"
        )
    if labels is not None and (labels.shape != shape[:-1] or labels.is_floating_point()):
        if logits.dim() == 3:
            raise ValueError(
                f"logits {shape} need integer labels {shape[:-1]}, not {labels.dtype} "
                f"{tuple(labels.shape)}: the classes must come last, and other targets need "
                "likelihood='bernoulli' or 'gaussian'"
            )
        labels = None  # such as soft labels, which the kinds that draw their own do not need
    if name == "next-token" and labels is not None:
        labels = F.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)
    labels = None if labels is None else labels.reshape(count, -1).long()
    return Categorical(logits.reshape(count, -1, shape[-1]), labels)


def refuse_wrong_default(name: str, batch: Batch, outputs: Outputs) -> None:
    """Raises where the labels show that "categorical" was not meant. It waits for the device."""
    logits, labels = outputs.logits, outputs.labels
    if name != "categorical" or labels is None:
        return
    if labels.shape == logits.shape and labels.dim() == 2:
        if (labels < 0).any() or ((labels.sum(1) - 1).abs() > 0.02).any():
            raise ValueError(
                "there is a label for each output, and they are not probabilities of classes: "
                "choose likelihood='bernoulli' for multi-label data, or 'gaussian' for a regression"
            )
    elif outputs.of_language_model and any(
        _are_unshifted(labels, part) for part in tensors_of(batch.content[0])
    ):
        raise ValueError(
            "the labels of this language model are its inputs, not shifted: choose "
            "likelihood='next-token'"
        )


def _are_unshifted(labels: Tensor, inputs: Tensor) -> bool:
    if inputs.dim() != 2:
        return False
    labels = labels[..., -inputs.shape[1] :]  # A prompt's virtual tokens may come first.
    return inputs.shape == labels.shape and bool(((inputs == labels) | (labels == IGNORED)).all())


class Targets:
    """What one batch adds to the Fisher, as gradients in its logits.

    Args:
        real: only so many of the first samples count. The others pad the batch.
    """

    def __init__(
        self,
        kind: str | None,
        likelihood: str,
        outputs: Outputs,
        generator: torch.Generator | None,
        real: int | None = None,
    ) -> None:
        logits = outputs.logits.detach()
        self.shape, self.dtype = logits.shape, logits.dtype
        self.likelihood = likelihood_of(likelihood, logits, outputs.labels)
        self.kept = kept_targets(self.likelihood)
        """[B, P]: False for a target that is left out."""
        if real is not None:
            self.kept[real:] = False
        self.counted = self.kept.any(1)
        """[B]: whether the sample has a target at all."""
        if kind is None:
            kind = "weighted" if likelihood == "categorical" and logits.dim() == 2 else "sampled"
        self.targets, self.weights = None, None
        if kind == "sampled":
            self.targets = self.likelihood.draw(generator)
        elif kind != "exact":
            self.targets = self.likelihood.checked_labels()
            self.weights = self._root_weights(self.targets) if kind == "weighted" else None

    def logit_gradients(self, rows: slice = slice(None)) -> Iterator[Tensor]:
        """Backpropagated and squared for each sample, these sum to the Fisher."""
        kept = self.kept[rows]
        gradients = (
            self._exact(rows)
            if self.targets is None
            else [self.likelihood.gradient(self.targets, rows)]
        )
        for gradient in gradients:
            by_target = gradient.view(*kept.shape, -1)
            if not kept.is_cpu:
                by_target.masked_fill_(~kept[..., None], 0)
            else:  # touches only the rows that are left out
                by_target[(~kept).nonzero(as_tuple=True)] = 0
            if self.weights is not None:
                by_target *= self.weights[rows, None, None]
            yield gradient.view(len(kept), *self.shape[1:]).to(self.dtype)

    def _exact(self, rows: slice) -> Iterator[Tensor]:
        """The targets are independent, so products of two positions' gradients average to 0."""
        kept, logits = self.kept[rows], self.likelihood.logits[rows]
        wanted = kept.any(0).tolist() if kept.shape[1] > 1 else [True]
        for position in itertools.compress(itertools.count(), wanted):
            for root in self.likelihood.roots(position, rows):
                gradient = root.new_zeros(logits.shape)
                gradient[:, position] = root
                yield gradient

    def _root_weights(self, targets: Tensor) -> Tensor:
        logs = self.likelihood.log_probabilities(targets).where(self.kept, 0).sum(1)
        several = targets.shape[1] > 1
        if several and self.counted.any() and logs[self.counted].max() < _LEAST_LOG_WEIGHT:
            raise ValueError(
                "the 'weighted' Fisher multiplies by the probability of a whole sequence, which is "
                "below 1e-25 for every sample of this batch: choose 'sampled' or 'empirical'"
            )
        return (logs / 2).exp()


def kept_targets(likelihood: Likelihood) -> Tensor:
    """[B, P]: False where the label says that a target is left out."""
    logits, labels = likelihood.logits, likelihood.labels
    if labels is None:
        return torch.ones(logits.shape[:2], dtype=torch.bool, device=logits.device)
    return labels.to(likelihood.wide) != IGNORED
