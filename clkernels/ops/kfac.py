"""The ascent step under Kronecker-factored curvature."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clkernels.backends.reference.rows import result_dtype
from clkernels.ops import ascent, checks, layout
from clkernels.ops.dispatch import Kernels
from clkernels.ops.kfac_eigen import check_rank, eigenpairs, is_truncated
from clkernels.ops.kfac_low_rank import layer_step, noise_count
from clkernels.ops.kfac_workspace import Layout, noise_space, plan
from clkernels.ops.library import as_list, as_scalar, define
from clkernels.ops.linear import product

_KERNELS = Kernels("kfac_ascent_", ascent.BACKENDS)
Tensors = list[Tensor]
# Layers that step one by one have seeds this far apart: 2⁶⁴ over the golden ratio, as an int64.
_SEED_STRIDE = -0x61C8864680B583EB


class KroneckerFactor(NamedTuple):
    """G ⊗ A = (U_g ⊗ U_a) diag(scales) (U_g ⊗ U_a)ᵀ. The eigenvectors are columns."""

    a_vectors: Tensor
    g_vectors: Tensor
    scales: Tensor
    """[out, in]: g aᵀ, or for EKFAC, second moments measured in this basis.

    Where a side has only k vectors, it has k + 1 scales. The last is that of all other directions.
    """


def kronecker_factor(
    a: Tensor, g: Tensor, *, rank: int | None = None, bf16_products: bool = False
) -> KroneckerFactor:
    """Decomposes A [in, in] and G [out, out] in float64, with eigenvalues below 0 taken as 0.

    Eigenvectors are not unique, so store the result: computing it again may give other noise.

    A low-rank side has k vectors and k + 1 scales. The last is that of the remaining directions,
    and must be the least. Other scales in the same basis give EKFAC.

    Args:
        rank: a factor that is wider keeps only so many of its largest eigenpairs, and every other
            direction gets the mean of the remaining eigenvalues.
        bf16_products: keeps the eigenvectors in bf16, for that option of `kfac_ascent_`.
    """
    return decompose(a, g, rank, bf16_products)[0]


def decompose(
    a: Tensor, g: Tensor, rank: int | None, bf16_products: bool
) -> tuple[KroneckerFactor, Tensor, Tensor]:
    """`kronecker_factor`, followed by the eigenvalues of A and of G."""
    check_rank(rank)
    dtype = result_dtype(a, g)
    a_values, a_vectors = eigenpairs("a", a, rank)
    g_values, g_vectors = eigenpairs("g", g, rank)

    def stored(part: Tensor, dtype: torch.dtype = dtype) -> Tensor:
        return part.to(dtype).to(a.device).contiguous()

    narrow = torch.bfloat16 if bf16_products else dtype
    scales = stored(torch.outer(g_values, a_values.to(g_values.device)))
    factor = KroneckerFactor(stored(a_vectors, narrow), stored(g_vectors, narrow), scales)
    return factor, stored(a_values), stored(g_values)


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
    bf16_products: bool = False,
) -> None:
    """W += U_g [lr·(U_gᵀ ∇W U_a)/S + √(2·|lr|·τ/S)·ξ] U_aᵀ with S = scales + λ, in place.

    That is `fisher_ascent_` with G ⊗ A for F, and the scalars and `rng` are as they are there.

    ξ of layer n is the noise of tensor n, row by row over [out, in]. With low-rank factors or bf16
    products each layer has a seed of its own, so the noise differs from the full step's. The
    products need two workspaces of the weights' size, which the CPU keeps until the next call.

    Args:
        params: weights [out, in], or a convolution's as they are.
        grads: of the same shapes.
        factors: from `kronecker_factor`. The step and its noise are exact for a low-rank one too.
        biases, bias_grads: for each layer, its bias [out] or None. A bias is A's last column.
        bf16_products: multiplies matrices in bf16, with sums in fp32. That is faster on hardware
            that has such products, and slower on other hardware.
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
            bf16_products,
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
    bf16_products: bool = False,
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
    low_rank = _check_factors(layers.matrices(), a_vectors, g_vectors, scales)
    # The gradients and the factors are all read before a weight is written.
    layout.check_no_overlap({"params": params, "biases": biases}, {})
    kernel = _KERNELS.choose(device, dtypes)

    rng = ascent.given_or_drawn(rng, device)
    if not params:
        rng[1] += 1
        return
    if low_rank or bf16_products:
        factors = list(map(KroneckerFactor, a_vectors, g_vectors, scales))
        with_bias = dict(zip(biased, zip(biases, bias_grads, strict=True), strict=True))
        dtypes_used = dtype, torch.bfloat16 if bf16_products else dtype
        scalars = [lr, damping, temperature]
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            _layer_by_layer(kernel, params, grads, with_bias, factors, scalars, rng, *dtypes_used)
        return
    with torch.no_grad():
        groups, first, second = plan(layers)
        a_stacks, g_stacks = (
            [_stacked(eigenvectors, g, dtype) for g in groups]
            for eigenvectors in (a_vectors, g_vectors)
        )
        products = list(zip(a_stacks, g_stacks, first.stacks, second.stacks, strict=True))
        torch._foreach_copy_(first.parts, grads + bias_grads)
        for a, g, rotated, half in products:
            _multiply(_multiply(g.mT, rotated, half), a, rotated)
        second.flat.zero_()
        operands = [second.matrices, first.matrices, layout.contiguous(scales), []]
        state = rng.clone()
        kernel(operands, [lr, damping, temperature], state, False)
        for a, g, half, update in products:
            _multiply(_multiply(g, update, half), a.mT, update)
        _add(kernel, params + biases, second.parts, rng)
        rng.copy_(state)


def _layer_by_layer(
    kernel: Any,
    params: Tensors,
    grads: Tensors,
    biases: dict[int, tuple[Tensor, Tensor]],
    factors: list[KroneckerFactor],
    scalars: Tensors,
    rng: Tensor,
    dtype: torch.dtype,
    product_dtype: torch.dtype,
) -> None:
    """The step for low-rank factors and bf16 products. `biases` holds (bias, gradient) by layer."""
    lr, damping, temperature = scalars
    # A scalar on the device is not checked before the call, and must give NaN if out of range.
    damping = torch.where(damping > 0, damping, torch.nan).reshape(())
    counts = [noise_count(*factor[:2]) for factor in factors]
    noise, zeros = noise_space(max(counts), dtype, rng.device)
    states = rng.repeat(len(params), 1)
    states[:, 0] += _SEED_STRIDE * torch.arange(len(params), device=rng.device)
    # A gradient that is also a weight must be read before that weight is written.
    written = [*params, *(bias for bias, _ in biases.values())]
    memories = {tensor.untyped_storage().data_ptr() for tensor in written}

    def unshared(grad: Tensor) -> Tensor:
        return grad.clone() if grad.untyped_storage().data_ptr() in memories else grad

    grads = list(map(unshared, grads))
    bias_grads = {layer: unshared(grad) for layer, (_, grad) in biases.items()}
    for layer, (param, factor, count) in enumerate(zip(params, factors, counts, strict=True)):
        # With no gradient, no curvature and a damping of 1, the kernel writes plain noise.
        operands = [[noise[:count].zero_()], [zeros[:count]], [zeros[:count]], []]
        kernel(operands, [lr, as_scalar("", 1.0), temperature], states[layer].clone(), False)
        grad, targets = grads[layer].flatten(1), [param]
        width = grad.shape[1]
        if layer in biases:
            grad = torch.cat([grad, bias_grads[layer][:, None]], 1)
            targets.append(biases[layer][0])
        step = layer_step(grad, factor, noise, lr.reshape(()), damping, product_dtype)
        parts = [step[:, :width].view(param.shape), *step[:, width:].T]
        _add(kernel, targets, parts, states[layer])
    rng[1] += 1


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    return product(left, right, out) if out.dim() == 2 else torch.bmm(left, right, out=out)


def _stacked(vectors: Tensors, layers: list[int], dtype: torch.dtype) -> Tensor:
    if len(layers) == 1 and vectors[layers[0]].dtype is dtype:
        return vectors[layers[0]]
    chosen = [vectors[layer].to(dtype) for layer in layers]
    return torch.stack(chosen) if len(chosen) > 1 else chosen[0]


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


def _check_factors(shapes: list[tuple[int, int]], *factors: Tensors) -> bool:
    """Returns whether any factor is low-rank."""
    low_rank, sizes = False, zip(shapes, *map(checks.shapes_of, factors), strict=True)
    for index, ((height, width), *found) in enumerate(sizes):
        if found == [(width, width), (height, height), (height, width)]:
            continue
        a_rank, g_rank = (shape[-1] if shape else 0 for shape in found[:2])
        scales = min(g_rank + 1, height), min(a_rank + 1, width)
        if found != [(width, min(a_rank, width)), (height, min(g_rank, height)), scales]:
            raise ValueError(
                f"factors[{index}] has shapes {list(map(tuple, found))}, but its layer has "
                f"{height} outputs and {width} inputs, counting one for a bias if biases holds one"
            )
        _check_rest_is_least(index, *(parts[index] for parts in factors))
        low_rank = True
    return low_rank


def _check_rest_is_least(index: int, a_vectors: Tensor, g_vectors: Tensor, scales: Tensor) -> None:
    """On a GPU, where looking would wait, such scales give NaN."""
    rest = scales[-1 if is_truncated(g_vectors) else 0 :, -1 if is_truncated(a_vectors) else 0 :]
    if scales.is_cpu and (scales < rest).any():
        raise ValueError(
            f"factors[{index}] is low-rank, so the last of its scales, which is that of the "
            "remaining directions, must be the least: use the result of kronecker_factor"
        )


def _fake(*lists: Any) -> None:
    names = "params", "grads", *KroneckerFactor._fields, "biases", "bias_grads"
    checks.check_devices(dict(zip(names, lists, strict=False)))


_OP = define(
    "kfac_ascent_(Tensor(a!)[] params, Tensor[] grads, Tensor[] a_vectors, Tensor[] g_vectors, "
    "Tensor[] scales, Tensor(b!)[] biases, Tensor[] bias_grads, int[] biased, Tensor lr, "
    "Tensor damping, Tensor temperature, Tensor(c!)? rng, bool bf16_products=False) -> ()",
    _run,
    _fake,
    tags=[torch.Tag.nondeterministic_seeded],
)
