import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from clkernels.ops import transformer
from tests.conftest import CPU, on_each
from tests.helpers import LAYOUTS, assert_same_with_gradients, laid_out, wide

cpu = on_each(["reference", *CPU])


def check_attention(queries, keys, width, layouts=("contiguous",) * 3, scale=None):
    values = (torch.randn(2, 3, count, width) for count in (queries, keys, keys))
    operands = [tensor.requires_grad_() for tensor in map(laid_out, values, layouts)]
    found, exact = transformer.attention(*operands, scale), list(map(wide, operands))
    expected = F.scaled_dot_product_attention(*exact, scale=scale)
    assert_same_with_gradients(found, expected, operands, exact, torch.randn(found.shape))


@given(
    queries=st.integers(1, 40),
    keys=st.integers(2, 40),
    width=st.sampled_from([3, 16, 24, 72]),
    layouts=st.tuples(*[st.sampled_from(LAYOUTS)] * 3),
    scale=st.sampled_from([None, -0.3]),
)
def test_attention_matches_float64(cpu, queries, keys, width, layouts, scale):
    check_attention(queries, keys, width, layouts, scale)


def test_attention_over_several_bands_of_queries(cpu):
    check_attention(150, 900, 8)


def test_attention_survives_huge_scores_and_passes_nan_on(cpu):
    query, key, value = torch.randn(3, 1, 1, 20, 8).unbind()
    query[..., 4, 0] = torch.nan
    found = transformer.attention(query, key, value, 1e6)
    assert found.isnan().any(3).flatten().tolist() == [row == 4 for row in range(20)]
    torch.testing.assert_close(found[0, 0, 0], value[0, 0, (key @ query[0, 0, 0]).argmax()])


def test_gelu_is_within_rounding_everywhere(cpu):
    inputs = torch.cat([torch.linspace(-15, 15, 70_001), torch.tensor([1e30, -1e30, 1e-30])])
    found, exact = transformer.gelu(inputs.requires_grad_()), wide(inputs)
    grads = [torch.autograd.grad(y.sum(), x) for y, x in ((found, inputs), (F.gelu(exact), exact))]
    torch.testing.assert_close(found.double(), F.gelu(exact), rtol=1e-6, atol=1e-6)
    torch.testing.assert_close(grads[0][0].double(), grads[1][0], rtol=0, atol=1e-6)
    assert transformer.gelu(torch.tensor([torch.nan])).isnan().all()


@pytest.mark.parametrize("is_attention", [False, True])
def test_second_derivatives(is_attention):
    def penalty(module, inputs):
        attend = getattr(module, "attention", lambda q, k, v, s: (s * q @ k.mT).softmax(-1) @ v)
        output = attend(inputs, inputs.sin(), inputs, 0.5) if is_attention else module.gelu(inputs)
        return torch.autograd.grad(output.square().sum(), inputs, create_graph=True)[0]

    inputs = torch.randn(1, 2, 5, 4, requires_grad=True)
    exact = wide(inputs)
    assert_same_with_gradients(penalty(transformer, inputs), penalty(F, exact), inputs, exact)
