import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import clkernels as ck
from clkernels.ops.memory import check_no_overlap


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD = {
    "grads has 1 tensors, but params has 2": lambda a: a["grads"].pop(),
    r"fishers\[1\] has shape \(5,\)": lambda a: a["fishers"].__setitem__(1, torch.ones(5)),
    r"grads\[1\] is torch.int64": lambda a: a["grads"].__setitem__(1, torch.ones(4).long()),
    r"grads\[1\] must be a tensor, not NoneType": lambda a: a["grads"].__setitem__(1, None),
    r"grads\[1\] must be a dense": lambda a: a["grads"].__setitem__(1, torch.ones(4).to_sparse()),
    r"grads\[1\] has no memory": lambda a: a["grads"].__setitem__(1, freed()),
    r"grads\[1\] is on meta": lambda a: a["grads"].__setitem__(1, torch.ones(4, device="meta")),
    r"params\[0\].*shares memory with params\[1\]": lambda a: a.update(params=a["params"][:1] * 2),
    r"params\[\d\].*shares memory with saved\[\d\]": lambda a: a.update(saved=a["params"]),
    r"params\[1\].*overlap": lambda a: a["params"].__setitem__(1, torch.ones(1).expand(4)),
    r"saved\[0\] is torch.float16": lambda a: a.update(saved=[p.half() for p in a["params"]]),
    "saved has 0 tensors": lambda a: a.update(saved=[]),
    "params must be a list": lambda a: a.update(params=a["params"][0]),
    "damping must be positive.*not 0": lambda a: a.update(damping=0),
    "damping must be positive.*not -1": lambda a: a.update(damping=torch.tensor(-1.0)),
    "temperature must be at least 0": lambda a: a.update(temperature=-1),
    "lr must be finite": lambda a: a.update(lr=float("nan")),
    "lr must be one number": lambda a: a.update(lr=torch.ones(2)),
    "lr must be a number": lambda a: a.update(lr="0.1"),
    "rng is torch.int32": lambda a: a.update(rng=torch.zeros(2).int()),
    r"rng must be \[seed, offset\]": lambda a: a.update(rng=torch.zeros(1).long()),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_is_named_before_anything_is_written(message):
    arguments = {name: [torch.ones(4), torch.ones(4)] for name in ("params", "grads", "fishers")}
    arguments |= {"lr": 0.1, "damping": 1.0}
    first = arguments["params"][0]
    BAD[message](arguments)
    with pytest.raises((ValueError, TypeError), match=message):
        ck.fisher_ascent_(**arguments)
    assert first.tolist() == [1] * 4


def test_the_raw_op_is_checked_too():
    lists = [torch.ones(1000)], [torch.ones(2)], [torch.ones(2)], []
    with pytest.raises(ValueError, match=r"grads\[0\] has shape"):
        torch.ops.clkernels.fisher_ascent_(*lists, *torch.ones(3), None, False)


def test_an_empty_list_only_advances_the_offset():
    rng = torch.tensor([1, 1])
    ck.fisher_ascent_([], [], [], lr=1.0, damping=1.0, rng=rng)
    assert rng.tolist() == [1, 2]


views = st.tuples(
    st.tuples(st.integers(0, 3), st.integers(1, 3)),
    st.tuples(st.integers(0, 7), st.integers(0, 7)),
    st.integers(0, 30),
)


@settings(max_examples=300)
@given(written=st.lists(views, max_size=2), read=st.lists(views, max_size=2))
def test_overlap_is_refused_exactly_when_an_element_is_shared(written, read):
    memory = torch.arange(64.0)
    written, read = ([memory.as_strided(*view) for view in group] for group in (written, read))
    writes, reads = ([x for t in group for x in t.flatten().tolist()] for group in (written, read))
    if len(set(writes)) < len(writes) or set(writes) & set(reads):
        with pytest.raises(ValueError, match="is written to"):
            check_no_overlap({"w": written}, {"r": read})
    else:
        check_no_overlap({"w": written}, {"r": read})
