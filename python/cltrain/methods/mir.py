"""Maximally interfered retrieval (Aljundi et al., 2019)."""

from collections.abc import Hashable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import clkernels as ck
from cltrain import Batch, InputError, LossTerm, Pick, Strategy, StrategyContext, from_targets
from cltrain.options import Count


class MIR(Strategy):
    """Replay of the samples that the step would harm most.

    It tries a plain step on the new samples alone, takes that back, and replays the candidates
    whose loss rose most. The loss is the sum of the two batches' cross-entropies.
    """

    @dataclass(frozen=True)
    class Options:
        candidates: Count | None = None
        """Stored samples to choose from in each step. If not given: five times --replay-size."""

    name = "mir"
    capture_blocker = None
    stores = True
    ops = ("multi_add_",)

    def __init__(self, context: StrategyContext, options: Options) -> None:
        super().__init__(context, options)
        self.candidates = options.candidates or 5 * self.memory.replay_size
        if self.candidates < self.memory.replay_size:
            raise InputError(
                f"--method.candidates must be at least --replay-size, {self.memory.replay_size}"
            )

    def terms(self) -> list[LossTerm]:
        return [from_targets(self.label_loss, self.most_harmed)]

    def graph_key(self) -> Hashable:
        return self.memory.available(self.candidates)

    def most_harmed(self, new: Pick) -> list[Pick]:
        """The source of the candidates whose loss would rise most."""
        drawn, size = self.memory.draw(self.candidates), self.memory.replay_size
        if not drawn or len(drawn[0].labels) <= size:
            return drawn
        store, rows, labels, *_ = drawn[0]
        assert rows is not None
        best = self.harm(new, store[rows], labels).topk(size).indices
        labels = labels[best]
        return [Pick(store, rows[best], labels, labels)]

    def harm(self, new: Pick, stored: Tensor, labels: Tensor) -> Tensor:
        """How much a step on the new samples raises each stored sample's loss.

        The passes have no augmentation, no dropout and full precision, whose noise would drown
        that rise. BatchNorm goes by each batch. As in the authors' code, the stored samples enter
        its running statistics once, and the trial step leaves no trace.
        """
        groups = self.context.optimizer.param_groups
        params = [param for group in groups for param in group["params"] if param.requires_grad]
        active = [module for module in self.model.modules() if module.training]
        norms = [module for module in active if hasattr(module, "running_mean")]
        inputs = self.transform.plain(stored)
        for module in active:  # cuDNN differentiates an RNN only in training mode.
            module.training = isinstance(module, nn.RNNBase)
        for norm in norms:
            norm.training = len(new.labels) > 1
        with torch.no_grad():
            before = self.losses(inputs, labels)
        moved = [*params, *(buffer for norm in norms for buffer in norm.buffers(recurse=False))]
        kept = [tensor.detach().clone() for tensor in moved]
        loss = self.losses(self.transform.plain(new.store), new.labels).mean()
        grads = dict(zip(params, torch.autograd.grad(loss, params, allow_unused=True), strict=True))
        with torch.no_grad():
            for group in groups:
                pairs = {
                    p: g.to_dense() for p in group["params"] if (g := grads.get(p)) is not None
                }
                if pairs:
                    ck.multi_add_(list(pairs), list(pairs.values()), alpha=-group["lr"])
            after = self.losses(inputs, labels)
            torch._foreach_copy_(moved, kept)
        for module in active:
            module.training = True
        return after - before

    def losses(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Each sample's cross-entropy."""
        logits = self.forward(Batch(inputs, labels, labels)).logits
        if masked := getattr(self.label_loss, "masked", None):  # under --heads per-task
            logits = masked(logits, labels)
        return F.cross_entropy(logits, labels, reduction="none")
