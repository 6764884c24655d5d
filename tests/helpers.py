import contextlib
import os

import torch
from hypothesis import strategies as st

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
LAYOUTS = ["contiguous", "reversed", "offset", "strided"]
# More tensors than one launch takes: 320 in CUDA C++, and under 100 for the table in Triton.
MANY = 100 if os.environ.get("TRITON_INTERPRET") == "1" else 330

shapes = st.lists(st.integers(0, 9), max_size=4).map(tuple)


def relative_error(found, expected):
    found, expected = (tensor.detach().cpu().double() for tensor in (found, expected))
    assert found.shape == expected.shape
    return float((found - expected).norm() / expected.norm().clamp_min(1e-300))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def flat(tensors):
    return torch.cat([tensor.detach().cpu().double().flatten() for tensor in tensors])


def laid_out(values, layout):
    """The same values in another arrangement of memory."""
    if layout == "reversed":
        order = tuple(reversed(range(values.dim())))
        return values.permute(order).contiguous().permute(order).clone()
    if layout == "offset":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "strided":
        return values.new_empty(*values.shape, 2)[..., 1].copy_(values)
    return values.clone()


def wide(tensor):
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_()


def assert_same_with_gradients(found, expected, inputs, wide_inputs, upstream=None):
    """A 16-bit result or gradient is rounded once, at the end."""
    assert relative_error(found, expected) < max(1e-5, torch.finfo(found.dtype).eps)
    upstream = (1 + torch.rand(found.shape) if upstream is None else upstream).to(found)
    grads = torch.autograd.grad(found, inputs, upstream)
    exact_grads = torch.autograd.grad(expected, wide_inputs, upstream.cpu().double())
    for grad, exact in zip(grads, exact_grads, strict=True):
        assert relative_error(grad, exact) < max(1e-5, torch.finfo(grad.dtype).eps)
