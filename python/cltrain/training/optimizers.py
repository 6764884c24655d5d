"""The run's optimizer, a task's steps, and the learning rate of each step."""

import itertools
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

import clkernels as ck
from clkernels import torch_private
from cltrain.methods.shared.fitting import cosine_decay
from cltrain.options.run import TrainingOptions
from cltrain.options.settings import Settings
from cltrain.strategy.base import Strategy

_GROUP, _OWN_RATE, _FACTOR = "group", "backbone_lr", "rate_factor"


class QuickSGD(torch.optim.SGD):
    """torch's SGD, which skips torch's bookkeeping for as long as it has no momentum or decay.

    That bookkeeping takes longer than the update itself on a small MLP, and imports torch's
    compiler, which takes seconds. The bits are the same. Once it is given a hook or any further
    option, it turns into torch's own class.
    """

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("register_"):
            QuickSGD._become_plain(self)
        return object.__getattribute__(self, name)

    def _become_plain(self) -> None:
        self.__class__ = torch.optim.SGD  # type: ignore[assignment]
        self.__setstate__({})  # which sets up the hooks around `step`

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        listed = [params] if isinstance(params, Tensor) else list(params)
        self.param_groups.append(self.defaults | param_group | {"params": listed})

    def state_dict(self) -> dict[str, Any]:
        numbers = itertools.count()
        groups = [g | {"params": [next(numbers) for _ in g["params"]]} for g in self.param_groups]
        return {"state": {}, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group, stored in zip(self.param_groups, state_dict["param_groups"], strict=True):
            group.update(stored, params=group["params"])
        if state_dict["state"]:
            self._become_plain()
            self.load_state_dict(state_dict)

    @torch_private.without_profiler_hook
    def step(self, closure: Any = None) -> Any:
        groups = self.param_groups
        if any(g["momentum"] or g["weight_decay"] or g["maximize"] for g in groups):
            self._become_plain()
            return torch.optim.SGD.step(self, closure)
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in groups:
                if params := [param for param in group["params"] if param.grad is not None]:
                    torch._foreach_add_(params, [p.grad for p in params], alpha=-group["lr"])
        return loss


def build(
    strategy: Strategy, settings: Settings, generator: torch.Generator
) -> torch.optim.Optimizer:
    """The optimizer, without parameters. `regroup` gives it those."""
    config = settings.config
    params: Any = [{"params": [], _GROUP: "all"}]
    common: dict[str, Any] = {"lr": config.lr, "weight_decay": config.weight_decay}
    if settings.natural is not None:
        given = {name: v for name, v in vars(settings.natural).items() if name != "fisher_samples"}
        return ck.optim.NaturalGradient(
            params,
            strategy.context.whole,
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
    return (torch.optim.SGD if config.fused or config.momentum else QuickSGD)(
        params, momentum=config.momentum, nesterov=config.nesterov, **common
    )


def regroup(
    optimizer: torch.optim.Optimizer,
    strategy: Strategy,
    backbone: Collection[Tensor],
    backbone_lr: float | None,
    gone: Collection[Tensor],
) -> None:
    """Gives the optimizer the parameters that the method has now. Those that stay keep their state.

    First come the parameters that take --lr, then those with a rate or a factor of their own.
    """
    wanted: dict[Any, tuple[set[Tensor], dict[str, Any]]] = {}
    if backbone_lr is not None:
        wanted["backbone"] = set(backbone), {"lr": backbone_lr, _OWN_RATE: backbone_lr}
    for number, (members, factor) in enumerate(strategy.rate_factors()):
        wanted[number] = set(members), {_FACTOR: factor}
    rest, params = parameters(strategy), {}
    ours = {*rest, *gone}
    for key, (chosen, _) in wanted.items():
        params[key], rest = [p for p in rest if p in chosen], [p for p in rest if p not in chosen]
    groups = {group.get(_GROUP, id(group)): group for group in optimizer.param_groups}
    for group in groups.values():  # A method may have added tensors to the optimizer by itself.
        group["params"] = [param for param in group["params"] if param not in ours]
    groups["all"]["params"][:0] = rest
    for key, (_, options) in wanted.items():
        group = groups.setdefault(key, optimizer.defaults | {"params": [], _GROUP: key} | options)
        group.update(options | {"lr": group["lr"], "params": params[key] + group["params"]})
    optimizer.param_groups[:] = groups.values()
    for param in gone:
        optimizer.state.pop(param, None)


def parameters(strategy: Strategy) -> list[Tensor]:
    """All that the optimizer trains: the model's, the plug-ins' and the method's own."""
    return [*strategy.model.parameters(), *strategy.context.whole.owned_parameters()]


def can_fuse(strategy: Strategy, settings: Settings) -> bool:
    """Whether torch's fused optimizers can train these parameters."""
    sparse = any(
        getattr(module, "sparse", None) is True for module in strategy.context.whole.modules()
    )
    floats = all(param.is_floating_point() for param in parameters(strategy))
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
        self, optimizer: torch.optim.Optimizer, base: float, device: torch.device | None
    ) -> None:
        self.groups, self.base = optimizer.param_groups, base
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
                rate *= group.get(_FACTOR, 1)
                group["lr"] = rate if tensor is None else tensor.fill_(rate)


_DECAYS = {
    "constant": ck.optim.ConstantRate,
    "intra-task": ck.optim.IntraTaskDecay,
    "continuous": ck.optim.ContinuousDecay,
}
_CYCLES, _LOWEST = 7, 0.01


class Schedule:
    """What the options say of one task. The training loop follows it, and the bounds read it."""

    def __init__(self, config: TrainingOptions, samples: int, *, first: bool) -> None:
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
