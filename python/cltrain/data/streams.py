"""Long-tailed, few-shot and blurry splits: which training rows each task gets."""

import itertools

import torch
from torch import Tensor

from cltrain.config.options import Config
from cltrain.data.rows import Rows
from cltrain.errors import InputError

_MOST_DRAWS = 1000


def thinned(rows: Rows, plan: list[list[int]], config: Config, first_task: int) -> Rows:
    """The rows that --imbalance and --shots keep. `first_task` is the index of the plan's first."""
    train = list(rows.train)
    if config.imbalance < 1 and first_task == 0:
        numbers = list(itertools.chain(*plan))
        largest = max(len(train[number]) for number in numbers)
        ranked = numbers if config.imbalance_order == "ordered" else sorted(numbers)
        for rank, number in enumerate(ranked):
            share = config.imbalance ** (rank / max(1, len(ranked) - 1))
            train[number] = train[number][: max(1, int(largest * share))]
    if config.shots is not None:
        for number in itertools.chain(*plan[first_task == 0 :]):
            train[number] = train[number][: config.shots]
    return Rows(train, rows.test)


def blurred(
    rows: Rows, plan: list[list[int]], config: Config
) -> tuple[list[list[int]], list[Rows]]:
    """Each task's classes and rows in i-Blurry (Koh et al., 2022) or Si-Blurry (Moon et al., 2023).

    Every class has a home task, which is scored on the class's test samples. Like the order of the
    classes, the split depends on --class-seed, and not on --seed.
    """
    generator = torch.Generator().manual_seed(config.class_seed or 0)
    is_random, numbers = config.scenario == "si-blurry", list(itertools.chain(*plan))
    disjoint, blurry = _homes(numbers, len(plan), config.disjoint, is_random, generator)
    owner = torch.empty(1 + max(int(rows.train[n].max()) for n in numbers), dtype=torch.long)
    for task, home in enumerate(map(list.__add__, disjoint, blurry)):
        owner[torch.cat([rows.train[number] for number in home])] = task
    empty = owner[:0]
    sources = [
        _shuffled(torch.cat([empty, *(rows.train[n] for n in home)]), generator) for home in blurry
    ]
    if is_random:
        wanted = _random_sizes(round(config.blur * sum(map(len, sources))), len(plan), generator)
        given = received = list(map(min, wanted, map(len, sources)))
    else:
        given = [round(config.blur * len(source)) for source in sources]
        received = _even_sizes(sum(given), len(plan))
    pool = torch.cat([source[:count] for source, count in zip(sources, given, strict=True)])
    owner[_shuffled(pool, generator)] = torch.repeat_interleave(torch.tensor(received))
    tasks, chosen = [], []
    for task, home in enumerate(map(list.__add__, disjoint, blurry)):
        train, test = [empty] * len(rows.train), [empty] * len(rows.test)
        for number in home:
            test[number] = rows.test[number]
        for number in itertools.chain(disjoint[task], *blurry):
            train[number] = rows.train[number][owner[rows.train[number]] == task]
        tasks.append([n for n in numbers if len(train[n]) or n in home])
        chosen.append(Rows(train, test))
    return tasks, chosen


def _homes(
    numbers: list[int], tasks: int, share: float, is_random: bool, generator: torch.Generator
) -> tuple[list[list[int]], list[list[int]]]:
    """Each task's disjoint classes, and its blurry ones. Every task gets some class."""
    count = round(share * len(numbers))
    kinds = numbers[:count], numbers[count:]
    sizes = [_even_sizes(count, tasks), _even_sizes(len(numbers) - count, tasks)[::-1]]
    for _ in range(_MOST_DRAWS if is_random else 0):
        sizes = [_random_sizes(len(kind), tasks, generator) for kind in kinds]
        if all(map(max, *sizes)):
            break
    if not all(map(max, *sizes)):
        raise InputError("si-blurry would leave a task without a class: lower --tasks")
    disjoint, blurry = (
        [part.tolist() for part in torch.tensor(kind, dtype=torch.long).split(counts)]
        for kind, counts in zip(kinds, sizes, strict=True)
    )
    return disjoint, blurry


def _even_sizes(total: int, parts: int) -> list[int]:
    return [total // parts + (index < total % parts) for index in range(parts)]


def _random_sizes(total: int, parts: int, generator: torch.Generator) -> list[int]:
    cuts = sorted(torch.randint(total + 1, (parts - 1,), generator=generator).tolist())
    return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]


def _shuffled(rows: Tensor, generator: torch.Generator) -> Tensor:
    return rows[torch.randperm(len(rows), generator=generator)]
