"""The Fisher-preconditioned noisy ascent step of refresh learning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from clkernels.backends.native import ascent as native
from clkernels.backends.reference import ascent as reference
from clkernels.ops import checks, layout
from clkernels.ops.dispatch import Kernels, implementations
from clkernels.ops.library import as_list, as_scalar, define, without_grad

# The tensor's place in the list has 23 bits of the Philox counter.
MOST_TENSORS = 1 << 23
_TINY = torch.finfo(torch.float32).tiny

BACKENDS = implementations(reference.fisher_ascent_, native.cpu, native.cuda)
_KERNELS = Kernels("fisher_ascent_", BACKENDS)


def fisher_ascent_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    fishers: Sequence[Tensor],
    *,
    lr: float | Tensor,
    damping: float | Tensor,
    temperature: float | Tensor = 1.0,
    rng: Tensor | None = None,
    saved: Sequence[Tensor] | None = None,
    normalize: bool = False,
) -> None:
    """θ += lr·g/(F + λ) + √(2·|lr|·τ/(F + λ))·ξ, in place, in one pass over the whole list.

    With `normalize`, each tensor takes θ += lr·(‖θ‖·g/‖g‖ + √τ·ξ)/(F + λ) instead, and one
    whose gradient is zero stays as it is. 16-bit parameters are rounded stochastically.

    On a GPU the norms square in fp32, so a gradient whose entries are all below 1e-22 counts as
    zero. Nothing is allocated that grows with the parameters, but for a temporary copy of a
    parameter with gaps, or of an operand in another memory order than its parameter's.

    Args:
        params: the tensors θ, on one device.
        grads: g, of the same shapes.
        fishers: F ≥ 0, of the same shapes.
        lr: the step size. With lr < 0 and τ = 0 this is a natural-gradient step.
        damping: λ > 0.
        temperature: τ ≥ 0; at 0 there is no noise.
        rng: int64 `[seed, offset]` on the same device; each call adds 1 to the offset.
            Without it, `torch.manual_seed` governs.
        saved: tensors like `params` that receive the old weights, in the same pass.
    """
    params = as_list("params", params)
    if saved is not None and params and not len(saved):  # to the op, that means none
        raise ValueError(f"saved has 0 tensors, but params has {len(params)}")
    with torch.no_grad():
        _OP(
            params,
            as_list("grads", grads),
            as_list("fishers", fishers),
            [] if saved is None else as_list("saved", saved),
            as_scalar("lr", lr),
            as_scalar("damping", damping),
            as_scalar("temperature", temperature),
            rng,
            normalize,
        )


def _run(
    params: list[Tensor],
    grads: list[Tensor],
    fishers: list[Tensor],
    saved: list[Tensor],
    lr: Tensor,
    damping: Tensor,
    temperature: Tensor,
    rng: Tensor | None,
    normalize: bool,
) -> None:
    written = {"params": params, "saved": saved} if saved else {"params": params}
    read = {"grads": grads, "fishers": fishers}
    lists = written | read
    dtypes = checks.check_lists(lists)
    device = check_step(params, lr, damping, temperature, rng)
    checks.check_alike(lists)
    if len(dtypes) > 1:
        _check_saved(saved, params)
    layout.check_no_overlap(written, read)
    kernel = _KERNELS.choose(device, dtypes)

    rng = given_or_drawn(rng, device)
    state = rng.contiguous()
    operands = layout.lined_up(params, grads, fishers, saved)
    if params:
        without_grad(kernel, operands, [lr, damping, temperature], state, normalize)
    else:
        state[1] += 1
    layout.write_back([*params, *saved, rng], [*operands[0], *operands[3], state])


def _fake(params: list[Tensor], grads: list[Tensor], fishers: list[Tensor], *_: object) -> None:
    checks.check_devices({"params": params, "grads": grads, "fishers": fishers})


def given_or_drawn(rng: Tensor | None, device: torch.device) -> Tensor:
    return torch.randint(1 << 62, (2,), device=device) if rng is None else rng


def check_step(
    params: list[Tensor], lr: Tensor, damping: Tensor, temperature: Tensor, rng: Tensor | None
) -> torch.device:
    """Returns the device of the step."""
    device = params[0].device if params else lr.device if rng is None else rng.device
    checks.check_scalar("lr", lr, device)
    checks.check_scalar("damping", damping, device, least=_TINY)
    checks.check_scalar("temperature", temperature, device, least=0)
    if len(params) > MOST_TENSORS:
        raise ValueError(f"params has {len(params)} tensors; the limit is {MOST_TENSORS}")
    if rng is not None:
        checks.check_counters("rng", rng, device, "seed", "offset")
    return device


def _check_saved(saved: list[Tensor], params: list[Tensor]) -> None:
    for index, (copy, param) in enumerate(zip(saved, params, strict=False)):
        if copy.dtype != param.dtype:
            raise TypeError(f"saved[{index}] is {copy.dtype}, but params[{index}] is {param.dtype}")


_OP = define(
    "fisher_ascent_(Tensor(a!)[] params, Tensor[] grads, Tensor[] fishers, Tensor(b!)[] saved, "
    "Tensor lr, Tensor damping, Tensor temperature, Tensor(c!)? rng, bool normalize) -> ()",
    _run,
    _fake,
    tags=[torch.Tag.nondeterministic_seeded],
)
