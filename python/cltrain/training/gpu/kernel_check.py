"""Checking the kernels that a run on a GPU will use, before it trains and while it does."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

import clkernels as ck
from cltrain.data.augment import PRECISIONS
from cltrain.models import users
from cltrain.options.settings import Settings

# Those of batches, of the replay memory, and of every kind of curvature.
_BASIC = "assemble_batch", "reservoir_update_", "reservoir_draw"
_OF_CURVATURE = (
    "accumulate_squares_",
    "accumulate_gradient_squares_",
    "fisher_ascent_",
    "kfac_ascent_",
)
_OF_BATCH_NORM = "segment_batch_norm", "segment_batch_norm_backward"
_WITHOUT_BATCH_NORM = "mlp", "alexnet"


def needed(settings: Settings, model: nn.Module | None) -> list[str] | None:
    """The ops that the run may call. None stands for all, since users' code may call any."""
    config = settings.config
    classes = settings.strategy, *settings.plugins.values()
    own_model = model is not None or users.is_factory(config.model)
    if (
        own_model
        or settings.terms
        or not all(kind.__module__.startswith("cltrain.") for kind in classes)
    ):
        return None
    ops = [*_BASIC, *(op for kind in classes for op in kind.ops)]
    if "etf_classify" in ops:  # The calibration needs the scores behind its classes.
        ops += ["etf_logits"]
    if settings.refresh or settings.natural:
        ops += _OF_CURVATURE
    if config.model not in _WITHOUT_BATCH_NORM:
        ops += _OF_BATCH_NORM
    if config.analyze:
        ops += ["multi_dot"]
    return list(dict.fromkeys(ops))


def before_training(settings: Settings, device: torch.device, model: nn.Module | None) -> list[str]:
    """Replaces each kernel that fails by the next backend's, and returns a line for each."""
    if device.type != "cuda":
        return []
    ops, config = needed(settings, model), settings.config
    dtypes = dict.fromkeys([torch.float32, PRECISIONS[config.precision]])
    checks = ck.check_kernels(device, ops, dtypes)
    failed = {(check.op, check.backend): check for check in checks if check.verdict == "failed"}
    serving = ck.explain_backends(device)
    return [
        f"{check.reason}, so the {serving[check.op].backend} backend took its place"
        for check in failed.values()
    ]


@contextlib.contextmanager
def at_own_shapes(note: Callable[[Iterable[str]], None]) -> Iterator[None]:
    """Checks the very binaries that the block calls. `note` gets a line for each that failed."""
    with ck.check_calls() as checks:
        try:
            yield
        finally:
            note(
                f"{check.reason}, so the reference backend took its place"
                for check in checks
                if check.verdict == "failed"
            )
