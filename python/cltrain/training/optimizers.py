"""The run's optimizer, a task's steps, and the learning rate of each step."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from clkernels import torch_private
from cltrain.errors import InputError
from cltrain.options.run import Config
from cltrain.options.settings import Settings
from cltrain.strategy.base import Strategy, is_built_in
from cltrain.strategy.cosine import cosine_decay
from cltrain.training import lifecycle

_OWN_RATE, _FACTOR = "backbone_lr", "rate_factor"


class PlainSGD(torch.optim.SGD):
    """SGD without momentum or weight decay, with the same bits as torch's.

    It skips torch's bookkeeping, which takes longer than the update itself on a small MLP. The
    other overrides keep torch from importing its compiler, which takes seconds.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        listed = [params] if isinstance(params, Tensor) else list(params)
        self.param_groups.append(self.defaults | param_group | {"params": listed})

    def state_dict(self) -> dict[str, Any]:
        numbers = itertools.count()
        groups = [g | {"params": [next(numbers) for _ in g["params"]]} for g in self.param_groups]
        return {"state": {}, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It has no state, and its options come from the run."""

    @torch_private.without_profiler_hook
    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                if params := [param for param in group["params"] if param.grad is not None]:
                    torch._foreach_add_(params, [p.grad for p in params], alpha=-group["lr"])
        return loss


def build(
    strategy: Strategy, settings: Settings, generator: torch.Generator
) -> torch.optim.Optimizer:
    """The optimizer for the model's and the method's parameters."""
    config, params = settings.config, _groups(strategy, settings.config.backbone_lr)
    common: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    if settings.natural is not None:
        given = {name: v for name, v in vars(settings.natural).items() if name != "fisher_samples"}
        return ck.optim.NaturalGradient(
            params,
            strategy.model,
            generator=generator,
            group=strategy.ranks.group,
            **common | given,
        )
    if config.fused:
        common["fused"] = True
    if config.optimizer != "sgd":
        return (torch.optim.Adam if config.optimizer == "adam" else torch.optim.AdamW)(
            params, capturable=bool(config.fused) and strategy.device.type == "cuda", **common
        )
    # A user's method may do anything with its optimizer, such as add hooks or set a momentum.
    plain = all(is_built_in(type(part)) for part in (strategy, *strategy.plugins)) and not (
        config.fused or config.momentum or config.weight_decay or config.first_weight_decay
    )
    return (PlainSGD if plain else torch.optim.SGD)(
        params, momentum=config.momentum, nesterov=config.nesterov, **common
    )


def _groups(strategy: Strategy, backbone_lr: float | None) -> list[dict[str, Any]]:
    """First the parameters that take --lr, then those with a rate or a factor of their own."""
    wanted: list[tuple[set[Tensor], dict[str, Any]]] = []
    if backbone_lr is not None:
        if strategy.network.head is None:
            raise InputError(
                "--backbone-lr needs a model that ends in an nn.Linear: give only --lr"
            )
        backbone = set(strategy.network.backbone_parameters()) - set(strategy.parameters())
        wanted.append((backbone, {"lr": backbone_lr, _OWN_RATE: backbone_lr}))
    wanted += [(set(part), {_FACTOR: n}) for n, (part, _) in enumerate(strategy.rate_factors())]
    rest, groups = lifecycle.parameters(strategy), []
    for members, options in wanted:
        if params := [param for param in rest if param in members]:
            groups.append({"params": params} | options)
        rest = [param for param in rest if param not in members]
    return [{"params": rest}, *groups]


def can_fuse(strategy: Strategy, settings: Settings) -> bool:
    """Whether torch's fused optimizers can train these parameters."""
    sparse = any(getattr(module, "sparse", None) is True for module in strategy.model.modules())
    floats = all(param.is_floating_point() for param in lifecycle.parameters(strategy))
    return settings.natural is None and floats and not sparse


def start_momentum(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves its first momentum unwritten if that step overflows. Zeros act the same."""
    for group in optimizer.param_groups:
        if group.get("fused") and group.get("momentum"):
            for param in filter(lambda p: p.requires_grad, group["params"]):
                optimizer.state[param].setdefault("momentum_buffer", torch.zeros_like(param))


def clip_gradients(params: list[Tensor], most: float | Tensor) -> None:
    """Scales the gradients down to that norm together, without waiting for the device."""
    grads = [
        p.grad.to_dense() if p.grad.is_sparse else p.grad for p in params if p.grad is not None
    ]
    if grads:
        factor = (most / (torch.nn.utils.get_total_norm(grads) + 1e-6)).clamp(max=1)
        torch._foreach_mul_([p.grad for p in params if p.grad is not None], factor)


def state_of(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The optimizer's state without its options, which may differ on another device."""
    return {key: value for key, value in optimizer.state_dict().items() if key != "param_groups"}


def load_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Loads the optimizer's state, and keeps its present options."""
    groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict(state | {"param_groups": groups})


class Rate:
    """Sets the learning rates. A graph would freeze a float, so there each is a tensor."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        base: float,
        device: torch.device | None,
        factors: Sequence[float] = (),
    ) -> None:
        """`factors` are those of the method's `rate_factors`."""
        self.groups, self.base, self.factors = optimizer.param_groups, base, factors
        self.value: float | None = None
        self.tensors = [
            None if device is None else torch.zeros((), device=device) for _ in self.groups
        ]

    def set(self, value: float) -> None:
        """`value` is the scheduled --lr. A group with a rate of its own is scheduled alike."""
        if value != self.value:
            self.value = value
            for group, tensor in zip(self.groups, self.tensors, strict=True):
                rate = value * group[_OWN_RATE] / self.base if _OWN_RATE in group else value
                rate *= self.factors[group[_FACTOR]] if _FACTOR in group else 1
                group["lr"] = rate if tensor is None else tensor.fill_(rate)


_DECAYS = {
    "constant": ck.optim.ConstantRate,
    "intra-task": ck.optim.IntraTaskDecay,
    "continuous": ck.optim.ContinuousDecay,
}
_CYCLES, _LOWEST = 7, 0.01


class Schedule:
    """What the options say of one task. The training loop follows it, and the bounds read it."""

    def __init__(self, config: Config, samples: int, *, first: bool) -> None:
        self.config = config
        self.sizes = _batch_sizes(samples, config.batch_size * config.accumulate)
        """The new samples of each step of an epoch."""
        epochs, self.lr, self.milestones = config.epochs, config.lr, config.milestones
        self.weight_decay, steps = config.weight_decay, config.steps
        if first:
            epochs, self.lr = config.first_epochs or epochs, config.first_lr or self.lr
            self.milestones = config.first_milestones or self.milestones
            steps = None if config.first_epochs else steps
            if config.first_weight_decay is not None:
                self.weight_decay = config.first_weight_decay
        self.steps = steps or epochs * len(self.sizes)
        self.epochs = math.ceil(self.steps / len(self.sizes))

    def rate(self, step: int, overall: int) -> float:
        """The learning rate after so many steps of this task, and so many of the run."""
        config, epoch = self.config, step // len(self.sizes)
        rate = self.lr
        if self.milestones:
            rate *= config.milestone_factor ** sum(epoch >= after for after in self.milestones)
        if config.warmup:
            rate *= min(1, (step + 1) / (config.warmup * len(self.sizes)))
        if config.schedule in _DECAYS:
            return rate * _DECAYS[config.schedule].factor(step, overall)
        if config.schedule == "cosine":
            return rate * cosine_decay(step, self.steps)
        if config.schedule == "quarter-cosine":
            return rate * math.cos(99 * math.pi * epoch / (200 * max(1, self.epochs - 1)))
        # Cycle k covers the times from 2^k to 2^(k + 1), so the last one ends with the task.
        within = 2 * math.frexp(1 + (2**_CYCLES - 1) * step / self.steps)[0] - 1
        return rate * (_LOWEST + (1 - _LOWEST) * (1 + math.cos(math.pi * within)) / 2)


def _batch_sizes(samples: int, batch_size: int) -> list[int]:
    sizes = [min(batch_size, samples - start) for start in range(0, samples, batch_size)]
    if len(sizes) > 1 and sizes[-1] == 1 < batch_size:  # BatchNorm cannot train on one sample
        sizes[-2:] = [batch_size + 1]
    return sizes
