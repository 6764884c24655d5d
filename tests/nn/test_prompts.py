import pytest
import torch
import torch.nn.functional as F

import clkernels as ck
from tests.helpers import relative_error


def make(**options):
    return ck.nn.PromptPool(24, 3, **{"layers": 2, "components": 7, "length": 2} | options)


def train(pool, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        (pool(torch.randn(5, 24) + 1) - 1).square().mean().backward()
        optimizer.step()


def test_frozen_keys_are_orthogonal_to_the_basis_and_past_queries_keep_their_prefixes():
    pool, past = make(), torch.randn(50, 6) @ torch.randn(6, 24)
    optimizer = torch.optim.AdamW(pool.parameters(), 0.1, weight_decay=0.5)
    train(pool, optimizer)
    pool.protect(past, energy=1.0)
    before = pool(past)
    pool.next_task(optimizer)
    train(pool, optimizer)
    others = torch.randn(4, 24)
    looking_ahead = pool(others)
    pool.freeze_keys()
    assert relative_error(pool(others), looking_ahead) < 1e-5
    keys, prompts = pool.frozen_keys.clone(), pool.prompts.clone()
    train(pool, optimizer)
    assert (F.normalize(keys[:, 2:], dim=2) @ pool.basis.T).norm(dim=2).max() < 1e-5
    assert torch.equal(pool.frozen_keys, keys)
    assert not torch.equal(pool.prompts, prompts)
    assert relative_error(pool(past), before) < 1e-5


def test_new_components_start_orthonormal_to_the_trained_ones():
    pool = make(attention=True)
    train(pool, torch.optim.Adam(pool.parameters(), 0.1))
    pool.next_task()
    for name, param in pool.named_parameters():
        new, old = param.flatten(2), getattr(pool, f"frozen_{name}").flatten(2)
        assert (new @ old.mT).abs().max() < 1e-6
        assert (new @ new.mT - torch.eye(2)).abs().max() < 1e-6


def test_more_components_than_dimensions_start_as_unit_vectors():
    assert relative_error(make(components=90).keys.norm(dim=2), torch.ones(2, 30)) < 1e-6


@pytest.mark.parametrize("frozen", [False, True])
def test_a_new_pool_loads_a_state_from_any_point(frozen):
    pool, twin, queries = make(attention=True), make(attention=True), torch.randn(4, 24)
    with torch.inference_mode():
        pool.protect(queries)
        pool.next_task()
    if frozen:
        pool.freeze_keys()
    twin.load_state_dict(pool.state_dict())
    assert (twin.task, twin.keys_frozen) == (1, frozen)
    assert torch.equal(twin(queries), pool(queries))
    pool(queries).sum().backward()


def test_the_limits_are_named():
    with pytest.raises(ValueError, match="2 components is too small for 3 tasks"):
        make(components=2)
    pool = make()
    pool.next_task(), pool.next_task()
    with pytest.raises(RuntimeError, match="made for 3 tasks"):
        pool.next_task()
    pool = make()
    pool.protect(torch.randn(99, 24), energy=1.0)
    with pytest.raises(RuntimeError, match="fills all 24 dimensions"):
        pool.next_task()
