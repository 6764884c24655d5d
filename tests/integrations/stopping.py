"""What the tests of broken runs share."""

import torch

from tests.helpers import flat


class Killed(BaseException):
    pass


class Fuse:
    """Raises at its nth call, counted over a whole run."""

    def __init__(self, at=None):
        self.at, self.calls = at, 0

    def __call__(self, *_, **__):
        self.calls += 1
        if self.calls == self.at:
            raise Killed


def assert_same_run(found, wanted):
    """The same bits in the weights, the Fisher, the memory and all else that lasts."""
    assert torch.equal(*(flat(run.model.state_dict().values()) for run in (found, wanted)))
    assert_equal(found.state_dict(), wanted.state_dict())


def assert_equal(found, wanted, path="state"):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys(), path
        for key in wanted:
            assert_equal(found[key], wanted[key], f"{path}.{key}")
    elif isinstance(wanted, list | tuple):
        for number, pair in enumerate(zip(found, wanted, strict=True)):
            assert_equal(*pair, f"{path}.{number}")
    else:
        assert torch.equal(found, wanted) if torch.is_tensor(wanted) else found == wanted, path
