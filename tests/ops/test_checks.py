import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import clkernels as ck
from clkernels.backends.native import fast_checks
from clkernels.ops.layout import check_no_overlap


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


def test_the_survey_answers_for_plain_tensors():
    ours, theirs = (
        [torch.ones(2, 3), torch.ones(())],
        [torch.ones(7)[1:].view(2, 3), torch.ones(())],
    )
    assert fast_checks.plain(ours, theirs)
    assert fast_checks.alike(ours, theirs)
    assert not fast_checks.alike(ours, [torch.ones(2), torch.ones(3)])
    assert fast_checks.shapes(ours) == [(2, 3), ()]
    assert fast_checks.apart(1, ours, theirs, theirs)
    assert not fast_checks.apart(2, ours, theirs, theirs)
    addresses = [[tensor.data_ptr() for tensor in tensors] for tensors in (ours, theirs, [])]
    assert fast_checks.lists(ours, theirs, []) == (addresses, [[0, 0], [0, 0], []], [6, 1])


NOT_PLAIN = {
    "float64": lambda: torch.ones(4).double(),
    "bfloat16": lambda: torch.ones(4).bfloat16(),
    "int32": lambda: torch.ones(4).int(),
    "transposed": lambda: torch.ones(2, 2).T,
    "expanded": lambda: torch.ones(1).expand(4),
    "empty": lambda: torch.ones(4)[:0],
    "sparse": lambda: torch.ones(4).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(4)], layout=torch.jagged),
    "meta": lambda: torch.ones(4, device="meta"),
    "freed": freed,
    "none": lambda: None,
}


@pytest.mark.parametrize("kind", NOT_PLAIN)
def test_the_survey_leaves_other_tensors_to_python(kind):
    tensors = [torch.ones(4), NOT_PLAIN[kind]()]
    for ask in (fast_checks.plain, fast_checks.alike, fast_checks.shapes, fast_checks.lists):
        assert not ask(tensors)
    assert fast_checks.apart(1, tensors) == (kind in ("float64", "bfloat16", "int32"))


spans = st.lists(st.tuples(st.integers(0, 20), st.integers(1, 6)), max_size=3)


@settings(max_examples=300)
@given(written=spans, read=spans)
def test_plain_tensors_are_apart_exactly_when_no_written_element_is_shared(written, read):
    memory = torch.arange(32.0)
    written, read = ([memory.narrow(0, *span) for span in group] for group in (written, read))
    writes, reads = ([x for t in group for x in t.tolist()] for group in (written, read))
    shared = len(set(writes)) < len(writes) or set(writes) & set(reads)
    assert fast_checks.apart(1, written, read) == (not shared)


def test_a_copy_on_write_tensor_leaves_its_source_alone():
    source = torch.zeros(4)
    copy = torch._lazy_clone(source)
    ck.multi_add_([copy], [torch.ones(4)])
    assert (source.tolist(), copy.tolist()) == ([0] * 4, [1] * 4)


def test_forward_mode_is_refused_and_not_ignored():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        ck.project_keys(forward_ad.make_dual(torch.ones(1, 2), torch.ones(1, 2)), torch.eye(2))
