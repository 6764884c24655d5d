from torch import Tensor

from clkernels.backends.native import modules
from clkernels.backends.native.table import Tile, launch

# A block copies one row: 192 threads move a CIFAR image in one access each. Not yet tuned.
TILE = Tile(threads=192, chunk=0)


def _update_arguments(stores: list[Tensor], values: list[Tensor], state: Tensor) -> tuple:
    count = values[0].shape[0]
    columns = [
        (store.data_ptr(), new.data_ptr(), new.nbytes // (count or 1))
        for store, new in zip(stores, values, strict=True)
    ]
    return columns, count, stores[0].shape[0], state.data_ptr()


def cpu_update_(stores: list[Tensor], values: list[Tensor], state: Tensor) -> None:
    modules.load("cpu").reservoir_update(*_update_arguments(stores, values, state))


def cuda_update_(stores: list[Tensor], values: list[Tensor], state: Tensor) -> None:
    slots = state.new_empty(len(values[0]))
    modules.load("cuda").reservoir_update(
        *_update_arguments(stores, values, state), slots.data_ptr(), launch(state.device, TILE)
    )


def cpu_draw(state: Tensor, capacity: int, count: int) -> Tensor:
    rows = state.new_empty(count)
    modules.load("cpu").reservoir_draw(rows.data_ptr(), count, capacity, state.data_ptr())
    return rows


def cuda_draw(state: Tensor, capacity: int, count: int) -> Tensor:
    rows, partners = state.new_empty(count), state.new_empty(count)
    addresses = state.data_ptr(), partners.data_ptr()
    modules.load("cuda").reservoir_draw(
        rows.data_ptr(), count, capacity, *addresses, launch(state.device, TILE)
    )
    return rows
