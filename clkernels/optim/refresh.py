"""Refresh learning (Wang, Li, Shen and Huang, 2024) around any torch optimizer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from clkernels import distributed, torch_private
from clkernels.curvature.running import Step
from clkernels.curvature.running_kfac import running_curvature
from clkernels.curvature.samples import Batches
from clkernels.ops.layout import beside
from clkernels.optim.growth import pad_state
from clkernels.optim.overflow import OverflowWatch
from clkernels.optim.settings import resolve

Closure = Callable[[], Any]

_STATE_FORMAT = 1


class Refresh(Optimizer):
    """Unlearns the current batch by a noisy natural-gradient ascent, then relearns it.

    Args:
        optimizer: takes the descent. Its `param_groups` and `state` are shared, so a scheduler
            may be given either optimizer.
        model: the network whose curvature is measured.
        curvature: "diagonal", "kfac" or "ekfac".
        preset: "paper" or "official".
        rank: with "kfac", a factor that is wider keeps only so many of its top eigenpairs.
        bf16_products: with "kfac" or "ekfac", multiplies matrices in bf16, with sums in fp32.
        scaler: the `GradScaler` that the closure scales its loss with. `step` then unscales,
            steps and updates it; an overflow in any pass skips the step.
        generator: seeds the noise and draws the Fisher's labels. Else `torch.manual_seed` governs.
        group: the process group that shares the noise and the curvature. A DistributedDataParallel
            model brings its own.
        **options: override the preset: `lr`, `damping`, `temperature`, `normalize`,
            `relative_fisher`, `restore`, `interval`, `ascent_steps`, `fisher_kind`, `fisher_decay`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        curvature: str = "diagonal",
        *,
        preset: str = "paper",
        rank: int | None = None,
        bf16_products: bool = False,
        scaler: torch.amp.GradScaler | None = None,
        generator: torch.Generator | None = None,
        group: distributed.Group = None,
        **options: Any,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or not isinstance(model, nn.Module):
            raise TypeError("Refresh takes a torch optimizer, then the model that it trains")
        self.optimizer = optimizer
        self.model = model
        self.settings = resolve(preset, options)
        self._curvature = running_curvature(
            model,
            curvature,
            self.settings.fisher_kind,
            self.settings.fisher_decay,
            group,
            rank=rank,
            bf16_products=bf16_products,
        )
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._generator = generator
        device = "cpu" if generator is None else generator.device
        seed = torch.randint(1 << 62, (), generator=generator, device=device)
        self._rng = distributed.first(
            torch.stack([seed, torch.zeros_like(seed)]), self._curvature.group
        )
        self._steps = 0
        self._saved: list[Tensor] = []
        self._shapes: dict[Tensor, torch.Size] = {}
        # Sets up the base class's hooks; its `__init__` would make groups and state of its own.
        super().__setstate__({})

    # Properties, because the inner optimizer replaces these objects when it loads a state.
    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(lambda self: self.optimizer.state)
    defaults = property(lambda self: self.optimizer.defaults)

    @property
    def steps(self) -> int:
        """Those taken so far. A graph's replay is not counted, so set this before a capture."""
        return self._steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps = steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def update_curvature(self, batches: Batches) -> None:
        """Adds a finished task to the Fisher. `batches` yields (inputs, labels)."""
        self._curvature.update(batches, self._generator)

    def coverage(self) -> dict[str, str]:
        """For each measured parameter, its kind of curvature, and why if that is a fallback."""
        return self._curvature.coverage()

    def step(self, closure: Closure | None = None, ascent_closure: Closure | None = None) -> Any:
        """One step. Returns what the first pass returned, which is at the original weights.

        Args:
            closure: zeroes the gradients, runs backward and returns the loss. It is called again
                at the unlearned weights, so it must use the same batch each time.
            ascent_closure: the same for another loss, to ascend along instead. The authors' code
                ascends on the cross-entropy of the current batch alone.
        """
        if closure is None:
            raise TypeError(
                "Refresh.step needs a closure that zeroes the gradients, runs backward and returns "
                "the loss. A GradScaler goes to Refresh(scaler=...), in place of scaler.step"
            )
        for param in self._trainable():
            if self._shapes.setdefault(param, param.shape) != param.shape:
                pad_state(self.optimizer, param, self._shapes.pop(param))
        refreshing = self._steps % self.settings.interval == 0

        def gradients() -> Any:
            with torch.enable_grad():
                return (
                    self._refresh(closure, ascent_closure or closure) if refreshing else closure()
                )

        if self._scaler is None:
            loss = self.optimizer.step(gradients)
        else:
            loss = gradients()
            self._scaler.step(self.optimizer)
            self._scaler.update()
        self._steps += 1
        # An autocast block around the whole step would go on using its casts of the old weights.
        torch.clear_autocast_cache()
        return loss

    def _refresh(self, closure: Closure, ascent_closure: Closure) -> Any:
        """Leaves the gradient of the unlearned point in `.grad`."""
        loss = ascent_closure()
        params = [p for p in self._trainable() if p.grad is not None]
        if not params:
            return loss
        watch = None if self._scaler is None else OverflowWatch(self._scaler, self.optimizer)
        saved = self._copies_for(params) if self.settings.restore or watch else None
        self._ascend(params, saved, watch)
        try:
            with _statistics_kept(self.model):
                for _ in range(self.settings.ascent_steps - 1):
                    ascent_closure()
                    self._ascend([p for p in params if p.grad is not None], None, watch)
                closure()
            if watch:
                watch.before_descent([p.grad for p in self._trainable() if p.grad is not None])
        finally:
            with torch.no_grad():
                if saved and self.settings.restore:
                    torch._foreach_copy_(params, saved)
                elif saved and watch:
                    for param, old in zip(params, saved, strict=True):
                        torch.where(torch.as_tensor(watch.finite), param, old, out=param)
        return loss

    def _trainable(self) -> Iterator[Tensor]:
        return (p for group in self.param_groups for p in group["params"] if p.requires_grad)

    def _ascend(
        self, params: list[Tensor], saved: list[Tensor] | None, watch: OverflowWatch | None
    ) -> None:
        if not params:
            return
        if watch:
            watch.before_ascent([param.grad for param in params if param.grad is not None])
        grads = [param.grad.to_dense() for param in params if param.grad is not None]
        self._rng = beside(self._rng, params[0])
        self._curvature.ascend(params, grads, self._ascent_step(), self._rng, saved)
        torch.clear_autocast_cache()

    def _ascent_step(self) -> Step:
        settings, samples, mean = self.settings, self._curvature.samples, self._curvature.mean
        temperature = 0.0
        if samples:
            temperature = 1 / samples if settings.temperature is None else settings.temperature
        # Dividing F by its mean is multiplying lr and λ by it, which needs no second copy of F.
        # A mean too small for that in fp32 is a Fisher of zeros.
        scale = mean if settings.relative_fisher and mean > 1e-20 else 1.0
        return Step(settings.lr * scale, settings.damping * scale, temperature, settings.normalize)

    def _copies_for(self, params: list[Tensor]) -> list[Tensor]:
        """Kept between steps: fresh memory would cost a page fault for every few kilobytes."""
        if list(map(_signature, params)) != list(map(_signature, self._saved)):
            self._saved = [torch.empty_like(param) for param in params]
        return self._saved

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state dict, with one more key: "refresh"."""
        own = {
            "format": _STATE_FORMAT,
            "steps": self._steps,
            "rng": self._rng.clone(),
            "generator": None if self._generator is None else self._generator.get_state(),
            "curvature": self._curvature.state_dict(),
        }
        return self.optimizer.state_dict() | {"refresh": own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes a bare optimizer's state dict, to start refreshing in the middle of a run."""
        own = state_dict.get("refresh")
        if own is not None and own["format"] > _STATE_FORMAT:
            raise ValueError(f"this state has format {own['format']}: upgrade clkernels to load it")
        if own is not None:
            self._curvature.load_state_dict(own["curvature"])
            self._steps, self._rng = own["steps"], own["rng"].clone()
            if self._generator is not None and own["generator"] is not None:
                self._generator.set_state(own["generator"].cpu())
        self.optimizer.load_state_dict({k: v for k, v in state_dict.items() if k != "refresh"})

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler leaves a wrapper of `step` here, which is bound to this very object.
        return {name: value for name, value in vars(self).items() if name != "step"}


def _signature(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


@contextlib.contextmanager
def _statistics_kept(model: nn.Module) -> Iterator[None]:
    """Undoes what the block does to running statistics, which the step's first pass has moved."""
    buffers = [
        buffer
        for module in model.modules()
        if module.training and "running_mean" in torch_private.own_buffers(module)
        for buffer in module.buffers(recurse=False)
    ]
    # One list for each dtype, or torch copies tensor by tensor.
    groups = [[b for b in buffers if b.dtype == dtype] for dtype in {b.dtype for b in buffers}]
    before = [torch._foreach_mul(group, 1) for group in groups]
    try:
        yield
    finally:
        for group, values in zip(groups, before, strict=True):
            torch._foreach_copy_(group, values)
