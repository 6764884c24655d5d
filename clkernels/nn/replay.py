"""A replay memory that lives on the device."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from clkernels import torch_private
from clkernels.ops import reservoir
from clkernels.ops.layout import beside

_PREFIX = "columns."


class ReplayBuffer(nn.Module):
    """A reservoir: each sample that was added is held with the same probability.

    A sample is a row of each column. The columns' names, shapes, dtypes and device are those of
    the first `add`, but a column called `logits` may grow wider, which pads it with zeros.
    Neither adding nor drawing waits for the device.

    Args:
        capacity: the most samples to hold. Memory is taken as they arrive.
        generator: seeds what is kept and what is drawn. Else `torch.manual_seed` governs.
    """

    state: Tensor

    def __init__(self, capacity: int, *, generator: torch.Generator | None = None) -> None:
        super().__init__()
        self.capacity = _checked_count("capacity", capacity)
        self.columns: dict[str, Tensor] = {}
        """By name. The first `len(self)` rows of each are samples, and the rest is room."""
        device = "cpu" if generator is None else generator.device
        seed = torch.randint(1 << 62, (1,), generator=generator, device=device)
        self.register_buffer("state", torch.cat([seed, seed.new_zeros(2)]))
        self._count = _Count()

    def __len__(self) -> int:
        """Once a captured graph adds samples, only the device knows, and this waits for it."""
        return self._held(self.capacity)

    def add(self, inputs: Tensor, labels: Tensor | None = None, **more: Tensor) -> None:
        """Offers a batch. Where two of its samples draw one place, the later one stays."""
        given = {"inputs": inputs, **more}
        if labels is not None:
            given["labels"] = labels
        if given.keys() != self.columns.keys() or not isinstance(inputs, Tensor):
            self._check(given)
            self._start(given)
        if "logits" in more:
            self._widen_logits(given)
        count, capturing = self._count, _is_capturing(inputs)
        if capturing:
            self._check_room_to_capture()
        elif count.known < self.capacity and not count.captured:
            self._check(given)
            self._grow(count.known + inputs.shape[0])
        try:
            values = [given[name] for name in self.columns]
            reservoir.update_(
                list(self.columns.values()), values, torch_private.own_buffers(self)["state"]
            )
        except (AttributeError, TypeError, ValueError):
            self._check(given)  # the op has refused it, but cannot name the column
            raise
        if not capturing and count.known < self.capacity:
            count.known = min(self._room(), count.known + inputs.shape[0])

    def available(self, count: int) -> int:
        """min(count, len(self)), which seldom has to wait for the device."""
        return self._held(_checked_count("count", count))

    def draw(self, count: int, among: Tensor | None = None) -> Tensor:
        """The indices of `count` distinct samples, or of all while there are fewer.

        `among` has a boolean for each row of the columns, as `buffer.columns["labels"] < 5` has,
        and only its samples are drawn. It never changes the number of indices, which would need a
        wait for the device: too few samples are repeated evenly, and if it has none, all count.
        """
        state = torch_private.own_buffers(self)["state"]
        if among is None:
            return reservoir.draw(state, self._room(), self.available(count))
        room, count = self._room(), self.available(count)
        if not isinstance(among, Tensor) or (among.dtype, among.shape) != (torch.bool, (room,)):
            raise ValueError(f"among must be {room} booleans, one for each row of the columns")
        held = torch.arange(room, device=state.device) < state[2]
        among = among & held
        among = torch.where(among.any(), among, held)
        # It draws from a buffer that holds just so many samples, and finds the rows of those.
        eligible = among.sum(0, keepdim=True)
        places = reservoir.draw(torch.cat([state[:2], eligible.clamp(min=count)]), room, count)
        state[1:2].add_(1)
        return torch.searchsorted(among.cumsum(0), places % eligible, right=True)

    def sample(self, count: int, among: Tensor | None = None) -> dict[str, Tensor]:
        """Each column at the rows of one `draw`."""
        rows = self.draw(count, among)
        return {name: column.index_select(0, rows) for name, column in self.columns.items()}

    def reserve(self, samples: int | None = None) -> None:
        """Takes the memory for so many more samples, or for all, as capturing an `add` needs.

        Once one is captured, nothing else takes memory: further samples replace held ones.
        """
        if self._count.captured and self._room() < self.capacity:
            self.state[2:].clamp_(max=self._room())  # or the new room would count as samples
        self._count.reserved = self.capacity
        if samples is not None:
            self._count.reserved = min(
                self.capacity, len(self) + _checked_count("samples", samples)
            )
        self._grow(self._count.reserved)

    def clear(self) -> None:
        """Forgets all samples, and the columns."""
        self.columns, self._count = {}, _Count()
        self.state[2] = 0

    def extra_repr(self) -> str:
        return f"capacity={self.capacity}, columns={list(self.columns)}"

    def _held(self, most: int) -> int:
        """min(held, most), which the host can nearly always tell by itself."""
        count, most = self._count, min(most, self.capacity)
        if count.captured and count.known < most:
            count.known = min(self._room(), int(self.state[2]))
        return min(count.known, most)

    def _room(self) -> int:
        return next(iter(self.columns.values())).shape[0] if self.columns else 0

    def _check_room_to_capture(self) -> None:
        if self._room() < (self._count.reserved or self.capacity):
            raise RuntimeError(
                "a captured add cannot take memory: add a batch and call reserve() before capturing"
            )
        self._count.captured = True

    def _grow(self, samples: int) -> None:
        room = self._room()
        if room >= min(samples, self.capacity) or not self.columns:
            return
        reserved = self._count.reserved
        rows = min(self.capacity, reserved if samples <= reserved else 2 * samples)
        with torch.inference_mode(False):
            grown = {n: old.new_empty(rows, *old.shape[1:]) for n, old in self.columns.items()}
        for name, old in self.columns.items():
            grown[name][:room] = old
        self.columns = grown

    def _widen_logits(self, given: dict[str, Tensor]) -> None:
        """A head that has grown gives wider logits. The stored ones are padded with zeros."""
        old, new = self.columns["logits"], given["logits"]
        is_matrix = isinstance(new, Tensor) and old.dim() == new.dim() == 2
        if is_matrix and new.shape[1] > old.shape[1]:
            self._check(given | {"logits": new[:, : old.shape[1]]})
            if self._count.captured or _is_capturing(new):
                raise RuntimeError("the logits cannot grow once an add has been captured")
            with torch.inference_mode(False):
                self.columns["logits"] = nn.functional.pad(old, (0, new.shape[1] - old.shape[1]))

    def _start(self, given: dict[str, Tensor]) -> None:
        with torch.inference_mode(False):
            self.columns = {name: new.new_empty(0, *new.shape[1:]) for name, new in given.items()}
            self.state = beside(self.state, given["inputs"])

    def _check(self, given: dict[str, Tensor]) -> None:
        for name, values in given.items():
            if not isinstance(values, Tensor) or not values.dim():
                raise TypeError(f"{name} must be a tensor with a row for each sample")
            if values.shape[0] != (count := given["inputs"].shape[0]):
                raise ValueError(f"{name} has {len(values)} rows, but inputs has {count}")
        if self.columns and given.keys() != self.columns.keys():
            raise ValueError(f"the buffer holds {', '.join(self.columns)}, not {', '.join(given)}")
        for name, store in self.columns.items():
            new = given[name]
            if new.dtype != store.dtype or new.shape[1:] != store.shape[1:]:
                raise ValueError(
                    f"the buffer holds {name} as {store.dtype} {tuple(store.shape[1:])}, not "
                    f"{new.dtype} {tuple(new.shape[1:])}"
                )

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The columns follow to another device, but keep their dtypes and layout."""
        super()._apply(fn, recurse)
        self.columns = {
            name: held_rows.to(self.state.device) for name, held_rows in self.columns.items()
        }
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[prefix + "state"] = self.state.clone()
        for name, column in self.columns.items():
            destination[prefix + _PREFIX + name] = column[: len(self)].clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        start = prefix + _PREFIX
        stored = {k.removeprefix(start): v for k, v in state_dict.items() if k.startswith(start)}
        if (state := state_dict.get(prefix + "state")) is not None:
            held = min(int(state[2]), self.capacity)
            if other := {len(column) for column in stored.values()} - {held}:
                raise ValueError(
                    f"the stored buffer has another capacity than {self.capacity}: it holds "
                    f"{other.pop()} of {int(state[2])} samples"
                )
            device = self.state.device if self.columns or not self.state.is_cpu else state.device
            self.state = self.state.to(device)
            self.columns = {
                name: held_rows.to(device, copy=True) for name, held_rows in stored.items()
            }
            self._count = _Count(held)
        not_columns = {key: value for key, value in state_dict.items() if not key.startswith(start)}
        super()._load_from_state_dict(not_columns, prefix, *rest)


class _Count:
    """What the host knows. Setting an attribute of a module would cost as much as a kernel."""

    def __init__(self, known: int = 0) -> None:
        self.known = known
        """The samples held, but for those that a graph has added since."""
        self.captured = False
        self.reserved = 0


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _checked_count(name: str, value: int) -> int:
    if not hasattr(value, "__index__") or value < 0:
        raise ValueError(f"{name} must be a whole number of at least 0, not {value!r}")
    return operator.index(value)
