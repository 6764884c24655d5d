"""Reservoir sampling whose count and generator stay on the device, in [seed, offset, seen].

That int64 tensor is `ReplayBuffer.state`. A number below m is (w₀·2³¹ + ⌊w₁/2⌋) mod m, from the
random words w in the layout of docs/ops.md.

`reservoir_update_` puts sample number s, from 0, in slot s while there is room. Later it goes to a
number below s + 1, if that is a slot, so the batch size changes nothing. Its counter has ⌊i/4⌋ = s,
n = 1 and offset 0.

`reservoir_draw` takes the first steps of a Fisher–Yates shuffle of the rows that are held. Its
counter has ⌊i/4⌋ = the step and n = 2, and a call adds 1 to the offset.
"""

from torch import Tensor

from clkernels.backends.native import fast_checks, shortcuts
from clkernels.backends.native import reservoir as native
from clkernels.backends.reference import reservoir as reference
from clkernels.ops import checks, layout
from clkernels.ops.dispatch import Kernels, implementations
from clkernels.ops.library import define

_UPDATE_KERNELS = Kernels(
    "reservoir_update_", implementations(reference.update_, native.cpu_update_, native.cuda_update_)
)
_DRAW_KERNELS = Kernels(
    "reservoir_draw", implementations(reference.draw, native.cpu_draw, native.cuda_draw)
)


def update_(stores: list[Tensor], values: list[Tensor], state: Tensor) -> None:
    """Offers each row of the values to the stores. The values get no gradient."""
    if not _UPDATE_KERNELS.shortcut(shortcuts.reservoir_update_, state, stores, values, state):
        values = [new.detach() if new.requires_grad else new for new in values]
        reservoir_update_(stores, values, state)


def draw(state: Tensor, capacity: int, count: int) -> Tensor:
    """The indices of `count` distinct rows among those that are held."""
    rows = _DRAW_KERNELS.shortcut(shortcuts.reservoir_draw, state, state, capacity, count)
    return reservoir_draw(state, capacity, count) if rows is None else rows


def _update(stores: list[Tensor], values: list[Tensor], state: Tensor) -> None:
    if len(stores) != len(values) or not stores:
        raise ValueError(f"values has {len(values)} tensors, but stores has {len(stores)}")
    device = state.device
    checks.check_counters("state", state, device, "seed", "offset", "seen")
    # It also vouches for contiguous tensors on the CPU, which a small step cannot afford to check.
    plain = fast_checks.apart(2, stores, [state], values)
    capacity, count = stores[0].shape[:1], values[0].shape[:1]
    for index, (store, new) in enumerate(zip(stores, values, strict=True)):
        if not plain or store.dtype != new.dtype:
            checks.check_tensor(f"stores[{index}]", store, device, frozenset((new.dtype,)))
            checks.check_tensor(f"values[{index}]", new, device, frozenset((new.dtype,)))
        held, given = store.shape, new.shape
        if not (held and given and (held[:1], held[1:], given[:1]) == (capacity, given[1:], count)):
            raise ValueError(
                f"values[{index}] has shape {tuple(given)} and stores[{index}] {tuple(held)}, but "
                "they must be [count, ...] and [capacity, ...]"
            )
    staged = written = [*stores, state]
    if not plain:
        layout.check_no_overlap({"stores": stores, "state": [state]}, {"values": values})
        staged, values = layout.contiguous(written), layout.contiguous(values)
    _UPDATE_KERNELS.choose(device, ())(staged[:-1], values, staged[-1])
    layout.write_back(written, staged)


def _draw(state: Tensor, capacity: int, count: int) -> Tensor:
    checks.check_counters("state", state, state.device, "seed", "offset", "seen")
    held = min(capacity, state.tolist()[2]) if state.is_cpu else capacity
    if not 0 <= count <= held:
        raise ValueError(f"count is {count}, but must be from 0 to the {held} rows that are held")
    staged = state.contiguous()
    rows = _DRAW_KERNELS.choose(state.device, ())(staged, capacity, count)
    layout.write_back([state], [staged])
    return rows


reservoir_update_ = define(
    "reservoir_update_(Tensor(a!)[] stores, Tensor[] values, Tensor(b!) state) -> ()",
    _update,
    lambda stores, values, state: checks.check_devices(
        {"stores": stores, "values": values, "state": [state]}
    ),
)
reservoir_draw = define(
    "reservoir_draw(Tensor(a!) state, SymInt capacity, SymInt count) -> Tensor",
    _draw,
    lambda state, _capacity, count: state.new_empty(count),
)
