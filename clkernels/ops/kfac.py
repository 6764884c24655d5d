"""The ascent step under Kronecker-factored curvature."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clkernels.backends.reference.rows import result_dtype
from clkernels.ops import ascent, checks, layout
from clkernels.ops.dispatch import Kernels
from clkernels.ops.kfac_workspace import Layout, plan
from clkernels.ops.library import as_list, as_scalar, define

_KERNELS = Kernels("kfac_ascent_", ascent.BACKENDS)
Tensors = list[Tensor]


class KroneckerFactor(NamedTuple):
    """G ⊗ A = (U_g ⊗ U_a) diag(scales) (U_g ⊗ U_a)ᵀ. The eigenvectors are columns."""

    a_vectors: Tensor
    g_vectors: Tensor
    scales: Tensor
    """[out, in]: g aᵀ, or for EKFAC, second moments measured in this basis."""


def kronecker_factor(a: Tensor, g: Tensor) -> KroneckerFactor:
    """Decomposes A [in, in] and G [out, out] in float64, with eigenvalues below 0 taken as 0.

    Eigenvectors are not unique, so store the result: computing it again may give other noise.
    """
    dtype = result_dtype(a, g)
    (a_values, a_vectors), (g_values, g_vectors) = _decomposed("a", a), _decomposed("g", g)
    parts = a_vectors, g_vectors, torch.outer(g_values, a_values.to(g_values.device))
    return KroneckerFactor(*(part.to(dtype).to(a.device).contiguous() for part in parts))


def _decomposed(name: str, factor: Tensor) -> tuple[Tensor, Tensor]:
    checks.check_tensor(name, factor, factor.device)
    if factor.dim() != 2 or factor.shape[0] != factor.shape[1]:
        raise ValueError(f"{name} must be a square matrix, not of shape {tuple(factor.shape)}")
    if not factor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    values, vectors = torch.linalg.eigh(
        (factor if factor.is_cuda else factor.cpu()).detach().double()
    )
    return values.clamp_min(0), vectors


def kfac_ascent_(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    factors: Sequence[tuple[Tensor, Tensor, Tensor]],
    *,
    lr: float | Tensor,
    damping: float | Tensor,
    temperature: float | Tensor = 1.0,
    rng: Tensor | None = None,
    biases: Sequence[Tensor | None] | None = None,
    bias_grads: Sequence[Tensor | None] | None = None,
) -> None:
    """W += U_g [lr·(U_gᵀ ∇W U_a)/S + √(2·|lr|·τ/S)·ξ] U_aᵀ with S = scales + λ, in place.

    That is `fisher_ascent_` with G ⊗ A for F, and the scalars and `rng` are as they are there.

    Args:
        params: weights [out, in], or a convolution's as they are.
        grads: of the same shapes.
        factors: from `kronecker_factor`.
        biases, bias_grads: for each layer, its bias [out] or None. A bias is A's last column.
    """
    params, factors = as_list("params", params), list(factors)
    for index, factor in enumerate(factors):
        if not isinstance(factor, tuple) or len(factor) != 3:
            raise TypeError(f"factors[{index}] must be what kronecker_factor(a, g) returns")
    given = [[None] * len(params) if part is None else list(part) for part in (biases, bias_grads)]
    biased = [index for index, bias in enumerate(given[0]) if bias is not None]
    if len(given[0]) != len(params) or [b is None for b in given[0]] != [
        b is None for b in given[1]
    ]:
        raise ValueError(
            "biases and bias_grads need an entry for each layer, None in the same places"
        )
    with torch.no_grad():
        _OP(
            params,
            as_list("grads", grads),
            *(as_list("factors", [factor[part] for factor in factors]) for part in range(3)),
            as_list("biases", [given[0][index] for index in biased]),  # type: ignore[misc]
            as_list("bias_grads", [given[1][index] for index in biased]),  # type: ignore[misc]
            biased,
            as_scalar("lr", lr),
            as_scalar("damping", damping),
            as_scalar("temperature", temperature),
            rng,
        )


def _run(
    params: Tensors,
    grads: Tensors,
    a_vectors: Tensors,
    g_vectors: Tensors,
    scales: Tensors,
    biases: Tensors,
    bias_grads: Tensors,
    biased: list[int],
    lr: Tensor,
    damping: Tensor,
    temperature: Tensor,
    rng: Tensor | None,
) -> None:
    read = {"grads": grads, "a_vectors": a_vectors, "g_vectors": g_vectors, "scales": scales}
    dtypes = checks.check_lists({"params": params} | read)
    device = ascent.check_step(params, lr, damping, temperature, rng)
    shapes = checks.shapes_of(params)
    _check_layers(shapes, biases, biased)
    dtypes |= checks.check_lists({"biases": biases, "bias_grads": bias_grads})
    for bias in biases[:1]:
        checks.check_tensor("biases", bias, device)
    checks.check_shapes("grads", grads, shapes)
    checks.check_shapes("bias_grads", bias_grads, checks.shapes_of(biases))
    dtype = torch.float64 if torch.float64 in dtypes else torch.float32
    layers = Layout(tuple(shapes), tuple(biased), dtype, device)
    _check_factors(layers.matrices(), a_vectors, g_vectors, scales)
    # The gradients and the factors are all read before a weight is written.
    layout.check_no_overlap({"params": params, "biases": biases}, {})
    kernel = _KERNELS.choose(device, dtypes)

    rng = ascent.given_or_drawn(rng, device)
    if not params:
        rng[1] += 1
        return
    with torch.no_grad():
        groups, first, second = plan(layers)
        a_stacks, g_stacks = (
            [_stacked(own, g, dtype) for g in groups] for own in (a_vectors, g_vectors)
        )
        products = list(zip(a_stacks, g_stacks, first.stacks, second.stacks, strict=True))
        torch._foreach_copy_(first.parts, grads + bias_grads)
        for a, g, rotated, half in products:
            torch.matmul(torch.matmul(g.mT, rotated, out=half), a, out=rotated)
        second.flat.zero_()
        operands = [second.matrices, first.matrices, layout.contiguous(scales), []]
        state = rng.clone()
        kernel(operands, [lr, damping, temperature], state, False)
        for a, g, half, update in products:
            torch.matmul(torch.matmul(g, update, out=half), a.mT, out=update)
        _add(kernel, params + biases, second.parts, rng)
        rng.copy_(state)


def _stacked(vectors: Tensors, layers: list[int], dtype: torch.dtype) -> Tensor:
    if len(layers) == 1 and vectors[layers[0]].dtype is dtype:
        return vectors[layers[0]]
    own = [vectors[layer].to(dtype) for layer in layers]
    return torch.stack(own) if len(own) > 1 else own[0]


def _add(kernel: Any, params: Tensors, updates: Tensors, rng: Tensor) -> None:
    if all(param.element_size() > 2 for param in params):
        torch._foreach_add_(params, updates)
        torch.autograd.graph.increment_version(params)
        return
    # θ += 1·update/(0 + 1), for the kernel's stochastic rounding.
    dense = layout.densely(params)
    operands = [dense, layout.laid_out_like(updates, dense), list(map(torch.zeros_like, dense)), []]
    kernel(operands, [as_scalar("", value) for value in (1.0, 1.0, 0.0)], rng.clone(), False)
    layout.write_back(params, dense)


def _check_layers(shapes: list[tuple[int, ...]], biases: Tensors, biased: list[int]) -> None:
    if len(biased) != len(biases) or biased != sorted(set(biased) & set(range(len(shapes)))):
        raise ValueError("biased must list the layers of the biases, in rising order")
    for index, shape in enumerate(shapes):
        if len(shape) < 2:
            raise ValueError(f"params[{index}] has shape {tuple(shape)}, but must be [out, in]")
    for layer, bias in zip(biased, biases, strict=True):
        checks.check_shape(f"biases[{layer}]", bias, shapes[layer][:1])


def _check_factors(shapes: list[tuple[int, int]], *factors: Tensors) -> None:
    sizes = zip(shapes, *map(checks.shapes_of, factors), strict=True)
    for index, ((height, width), *own) in enumerate(sizes):
        if own != [(width, width), (height, height), (height, width)]:
            found = list(map(tuple, own))
            raise ValueError(
                f"factors[{index}] has shapes {found}, but its layer has {height} outputs and "
                f"{width} inputs, counting one for a bias if biases holds one"
            )


def _fake(*lists: Any) -> None:
    names = "params", "grads", *KroneckerFactor._fields, "biases", "bias_grads"
    checks.check_devices(dict(zip(names, lists, strict=False)))


_OP = define(
    "kfac_ascent_(Tensor(a!)[] params, Tensor[] grads, Tensor[] a_vectors, Tensor[] g_vectors, "
    "Tensor[] scales, Tensor(b!)[] biases, Tensor[] bias_grads, int[] biased, Tensor lr, "
    "Tensor damping, Tensor temperature, Tensor(c!)? rng) -> ()",
    _run,
    _fake,
    tags=[torch.Tag.nondeterministic_seeded],
)
