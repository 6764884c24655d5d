"""What earlier versions stored, in today's shape. No other file asks how old a state is."""

import random
from collections.abc import Mapping
from typing import Any

from clkernels.integrations.adapters import Adapters
from clkernels.integrations.batch_memory import BatchMemory
from clkernels.integrations.fishers import Fishers
from clkernels.integrations.storable import encoded

STATE_FORMAT = 2
UNRECORDED = "unrecorded"
"""In place of the fingerprint of a task's data. It matches no data."""


def upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state["format"] > STATE_FORMAT:
        raise ValueError(f"this state has format {state['format']}: upgrade clkernels to load it")
    if state["format"] == STATE_FORMAT:
        return state
    tasks, steps = state["counts"]
    new = {key: part for key, part in state.items() if key != "replay"}
    new |= {
        "format": STATE_FORMAT,
        "data": {"ended": [UNRECORDED] * tasks, "current": UNRECORDED if steps else None},
        "passing": None,
        "adapters": Adapters().state_dict(),
        "trained": [],
        "scores": {
            "config": {},
            "tasks": [None] * tasks,
            "scores": [[None] * (task + 1) for task in range(tasks)],
        },
    }
    if "replay" in state:
        # The batches do not know their tasks, so each task gets an equal part of their samples.
        memory, draws = BatchMemory(1 << 62), random.Random(0)
        for _, batch in state["replay"]:
            memory.offer(batch, draws)
        new["memory"] = encoded([memory.held[task::tasks] for task in range(tasks)])
    if "track" in state:
        new["track"] = encoded(state["track"])
    return new


def with_fishers(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `Continual`, which once held those of `Fishers` itself."""
    new = dict(fields)
    if "_fishers" not in new:
        ewc_options = new.pop("_ewc_options")
        new["_fishers"] = Fishers(
            ewc_options if new["ewc"] else None,
            new.pop("_refresh_options"),
            new["seed"],
            *map(new.pop, ("_generator", "_group", "penalty", "refresh")),
        )
    return new


def unpickled(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments and the state of a `Continual` that was pickled with format 1."""
    memory, tracker, refresh = fields["_memory"], fields["tracker"], fields["_refresh_options"]
    arguments = {name: fields[name] for name in ("model", "ewc", "max_batches", "seed")}
    arguments |= fields["_ewc_options"] | {"replay": memory.samples, "track": fields["_track"]}
    arguments |= {"refresh": refresh or False, "track_every": tracker.every if tracker else 1}
    state = {"format": 1, "counts": (fields["tasks"], fields["task_steps"])}
    if fields["penalty"] is not None:
        state["ewc"] = fields["penalty"].state_dict()
    if refresh is not None:
        state["refresh"] = fields["refresh"].state_dict()["refresh"]
    if memory.samples:
        state["replay"] = memory.held
    if tracker is not None:
        state["track"] = tracker.state_dict(), fields["_tracked"]
    return arguments, state
