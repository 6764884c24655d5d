"""Refresh learning (Wang, Li, Shen and Huang, 2024) around any torch optimizer."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from clkernels import distributed, sharding, torch_private
from clkernels.curvature.batches import Batches, Forward
from clkernels.curvature.running.diagonal import Step
from clkernels.curvature.running.kfac import running_curvature
from clkernels.curvature.samples import Estimate
from clkernels.ops.layout import beside
from clkernels.optim.closures import Closure, run_afresh
from clkernels.optim.growth import pad_all_state, pad_state
from clkernels.optim.overflow import OverflowWatch
from clkernels.optim.settings import Settings, resolve, smallest_rate
from clkernels.optim.sharded_state import moved_into_state, taken_from_state
from clkernels.optim.state import reserve_key, split_extra, with_extra


class Refresh(Optimizer):
    """Unlearns the current batch by a noisy natural-gradient ascent, then relearns it.

    Args:
        optimizer: takes the descent. Its `param_groups` and `state` are shared, so a scheduler
            may be given either optimizer.
        model: the network whose curvature is measured. With "diagonal" it may be under FSDP2.
        curvature: "diagonal", "kfac" or "ekfac".
        preset: "paper" or "official". Without one it is "paper", whose `lr` and `temperature`
            then shrink in proportion wherever the optimizer's learning rate is below 0.03.
        likelihood, forward: as for `diagonal_fisher`.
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

    _refreshed = False
    """Whether `refresh_gradients` has prepared the next step."""
    _scaled: tuple[str, ...] = ()
    """The settings that follow the optimizer's rate. An older pickle has none."""

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        curvature: str = "diagonal",
        *,
        preset: str | None = None,
        likelihood: str = "categorical",
        forward: Forward | None = None,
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
        self.settings = resolve("paper" if preset is None else preset, options)
        if preset is None:
            self._scaled = tuple(name for name in ("lr", "temperature") if name not in options)
        self._curvature = running_curvature(
            model,
            curvature,
            Estimate(self.settings.fisher_kind, likelihood, forward),
            self.settings.fisher_decay,
            group,
            rank=rank,
            bf16_products=bf16_products,
            takes_shards=True,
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
        reserve_key(optimizer, "refresh")
        # Sets up the base class's hooks; its `__init__` would make groups and state of its own.
        super().__setstate__({})

    # Properties, because the inner optimizer replaces these objects when it loads a state.
    param_groups = property(lambda self: self.optimizer.param_groups)
    state = property(lambda self: self.optimizer.state)
    defaults = property(lambda self: self.optimizer.defaults)

    @property
    def steps(self) -> int:
        """The steps taken so far. A graph's replay is not counted, so set this before a capture."""
        return self._steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps = steps

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def update_curvature(self, batches: Batches) -> None:
        """Adds a finished task to the Fisher. `batches` are as for `diagonal_fisher`."""
        self._curvature.update(batches, self._generator)

    def coverage(self) -> dict[str, str]:
        """For each measured parameter, its kind of curvature, and why if that is a fallback."""
        return self._curvature.coverage()

    def forget(self, names: Collection[str]) -> None:
        """Drops the curvature of parameters that were removed or started afresh."""
        self._curvature.forget(names)

    def step(self, closure: Closure | None = None, ascent_closure: Closure | None = None) -> Any:
        """One step. Returns what the first pass returned, which is at the original weights.

        Args:
            closure: zeroes the gradients, runs backward and returns the loss. It is called again
                at the unlearned weights, so it must use the same batch each time. It may be left
                out only after `refresh_gradients`.
            ascent_closure: the same for another loss, to ascend along instead. The authors' code
                ascends on the cross-entropy of the current batch alone.
        """
        if closure is None:
            return self._descend()
        self._refuse_unscaled(self._scaler)
        self._follow_growth()
        refreshing, self._refreshed = self._steps % self.settings.interval == 0, False

        def gradients() -> Any:
            with torch.enable_grad():
                if not refreshing:
                    return closure()
                loss = run_afresh(ascent_closure or closure, self._trainable())
                self._refresh(closure, ascent_closure or closure, self._scaler)
                return loss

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

    def refresh_gradients(
        self, closure: Closure, *, scaler: torch.amp.GradScaler | None = None
    ) -> None:
        """The first half of a step, for a loop that clips or steps by itself.

        Call it after the backward passes of all micro-batches. If this step refreshes, it ascends
        along `.grad` and leaves the gradient of the unlearned weights there. Then clip as usual,
        and call `step()` without a closure.

        Args:
            closure: repeats those backward passes, after zeroing the gradients.
            scaler: in place of the constructor's. The gradients are scaled before and after, and
                the caller unscales, steps and updates it as torch's recipe does.
        """
        scaler = scaler if scaler is not None and scaler.is_enabled() else self._scaler
        self._refuse_unscaled(scaler)
        self._follow_growth()
        if self._steps % self.settings.interval == 0:
            with torch.enable_grad():
                self._refresh(closure, closure, scaler)
        self._steps, self._refreshed = self._steps + 1, True

    def _descend(self) -> None:
        # torch.distributed.checkpoint creates an optimizer's state by a step of size 0.
        if not self._refreshed and any(group.get("lr", 1) for group in self.param_groups):
            raise TypeError(
                "Refresh.step needs a closure that zeroes the gradients, runs backward and returns "
                "the loss, or else a call of refresh_gradients before it. A GradScaler goes to "
                "Refresh(scaler=...). Under Lightning or transformers, use clkernels.integrations"
            )
        if self._refreshed and self._scaler is not None and not self._is_unscaled(self._scaler):
            raise RuntimeError("the gradients are still scaled: call scaler.step(optimizer)")
        self._refreshed = False
        self.optimizer.step()
        torch.clear_autocast_cache()

    def _is_unscaled(self, scaler: torch.amp.GradScaler) -> bool:
        return any(torch_private.has_unscaled(scaler, part) for part in (self, self.optimizer))

    def _refuse_unscaled(self, scaler: torch.amp.GradScaler | None) -> None:
        if scaler is not None and self._curvature.is_sharded:
            raise ValueError("Refresh takes no GradScaler on a sharded model: use bf16")
        if scaler is not None and self._is_unscaled(scaler):
            raise RuntimeError(
                "scaler.unscale_ was called before the step's last backward pass. To clip, call "
                "refresh_gradients(closure) first; then unscale_, clip, scaler.step and update"
            )

    def _follow_growth(self) -> None:
        for param in self._trainable():
            if not is_lazy(param) and self._shapes.setdefault(param, param.shape) != param.shape:
                self._shapes[param] = param.shape
                pad_state(self.optimizer, param)

    def _refresh(
        self, closure: Closure, ascent_closure: Closure, scaler: torch.amp.GradScaler | None
    ) -> None:
        """Replaces the gradient in `.grad` by that of the unlearned weights."""
        self._refuse_unscaled(scaler)
        params = [p for p in self._trainable() if p.grad is not None]
        if not params:
            return
        watch = None if scaler is None else OverflowWatch(scaler, self.optimizer)
        saved = self._copies_for(params) if self.settings.restore or watch else None
        self._ascend(params, saved, watch)
        try:
            with _statistics_kept(self.model):
                for _ in range(self.settings.ascent_steps - 1):
                    run_afresh(ascent_closure, params)
                    self._ascend([p for p in params if p.grad is not None], None, watch)
                run_afresh(closure, params)
            if watch:
                watch.before_descent([p.grad for p in self._trainable() if p.grad is not None])
        finally:
            with torch.no_grad():
                if saved and self.settings.restore:
                    torch._foreach_copy_(sharding.local(params), sharding.local(saved))
                elif saved and watch:
                    for param, old in zip(params, saved, strict=True):
                        torch.where(torch.as_tensor(watch.finite), param, old, out=param)
        torch.clear_autocast_cache()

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
        temperature: float | Tensor = 0.0
        if samples:
            temperature = 1 / samples if settings.temperature is None else settings.temperature
        lr: float | Tensor = settings.lr
        if self._scaled:
            share = smallest_rate(self.optimizer) / Settings.lr
            lr = lr * share if "lr" in self._scaled else lr
            temperature = temperature * share if "temperature" in self._scaled else temperature
        # Dividing F by its mean is multiplying lr and λ by it, which needs no second copy of F.
        # A mean too small for that in fp32 is a Fisher of zeros.
        scale = mean if settings.relative_fisher and mean > 1e-20 else 1.0
        return Step(lr * scale, settings.damping * scale, temperature, settings.normalize)

    def _copies_for(self, params: list[Tensor]) -> list[Tensor]:
        """Room for the weights. It is kept between steps, since fresh memory costs page faults."""
        if list(map(_signature, params)) != list(map(_signature, self._saved)):
            self._saved = [torch.empty_like(param) for param in params]
        return self._saved

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state dict, with one more key: "refresh"."""
        for hook in torch_private.state_dict_hooks(self, "state_dict_pre"):
            hook(self)
        plain, curvature = self.optimizer.state_dict(), self._curvature.state_dict()
        if self._curvature.is_sharded:
            plain, curvature = moved_into_state(plain, curvature, self.optimizer, self.model)
        extra = {
            "steps": self._steps,
            "rng": self._rng.clone(),
            "generator": None if self._generator is None else self._generator.get_state(),
            "curvature": curvature,
            "scaled": self._scaled,
        }
        state = with_extra(plain, "refresh", extra)
        for hook in torch_private.state_dict_hooks(self, "state_dict_post"):
            state = hook(self, state) or state
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes a bare optimizer's state dict, to start refreshing in the middle of a run."""
        state_dict = state_dict.copy()
        for hook in torch_private.state_dict_hooks(self, "load_state_dict_pre"):
            state_dict = hook(self, state_dict) or state_dict
        plain, extra = split_extra(state_dict, "refresh")
        if extra is not None:
            if "sharded" in (curvature := extra["curvature"]):
                plain, curvature = taken_from_state(plain, curvature)
            self._curvature.load_state_dict(curvature)
            self._steps, self._rng = extra["steps"], extra["rng"].clone()
            self._scaled = tuple(name for name in self._scaled if name in extra.get("scaled", ()))
            if self._generator is not None and extra["generator"] is not None:
                self._generator.set_state(extra["generator"].cpu())
        self.optimizer.load_state_dict(plain)
        pad_all_state(self.optimizer)
        for hook in torch_private.state_dict_hooks(self, "load_state_dict_post"):
            hook(self)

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
