import torch

import clkernels as ck
from bench import timing, workloads


def gradients(device, count):
    name, shapes = workloads.parameter_shapes(device)
    return name, [[torch.randn(shape, device=device) for shape in shapes] for _ in range(count)]


def per_tensor(xs, ys):
    return torch.stack(
        [torch.dot(x.flatten(), y.flatten()) for x, y in zip(xs, ys, strict=True)]
    ).sum()


def fusable(xs, ys):
    return sum((x * y).sum() for x, y in zip(xs, ys, strict=True))


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def test_multi_dot(compare, device):
    name, (xs, ys) = gradients(device, 2)
    compiled, same_bytes = torch.compile(fusable), flat(xs + ys)
    contenders = {
        timing.OURS: lambda: ck.multi_dot(xs, ys),
        "one `torch.dot` a tensor": lambda: per_tensor(xs, ys),
        "flatten, then one `torch.dot`": lambda: torch.dot(flat(xs), flat(ys)),
        "`torch.compile`": lambda: compiled(xs, ys),
        "floor: one `sum` of as many bytes": same_bytes.sum,
    }
    compare(f"`multi_dot`, {name}", timing.with_replays(contenders, device), rounds=31)


def per_tensor_gram(lists):
    stacks = (torch.stack(column).flatten(1) for column in zip(*lists, strict=True))
    return sum(rows @ rows.T for rows in stacks)


def test_multi_gram(compare, device):
    name, lists = gradients(device, 8)
    compiled, same_bytes = torch.compile(per_tensor_gram), torch.stack(list(map(flat, lists)))
    compare(
        f"`multi_gram`, 8 gradients of {name}",
        {
            timing.OURS: lambda: ck.multi_gram(lists),
            "stack, then one product a tensor": lambda: per_tensor_gram(lists),
            "`torch.compile`": lambda: compiled(lists),
            "floor: one `sum` of as many bytes": same_bytes.sum,
        },
        rounds=7,
    )


def scaled_add(ys, xs, alpha):
    torch._foreach_addcmul_(ys, xs, [alpha] * len(xs))


def test_multi_add(compare, device):
    name, (xs, ys) = gradients(device, 2)
    alpha, compiled, whole = (
        torch.tensor(1e-3, device=device),
        torch.compile(scaled_add),
        (flat(xs), flat(ys)),
    )
    compare(
        f"`multi_add_`, {name}",
        {
            timing.OURS: lambda: ck.multi_add_(ys, xs, alpha=alpha),
            "`_foreach`": lambda: scaled_add(ys, xs, alpha),
            "`_foreach`, with a float": lambda: torch._foreach_add_(ys, xs, alpha=1e-3),
            "`torch.compile`": lambda: compiled(ys, xs, alpha),
            "floor: one `add_`": lambda: whole[0].add_(whole[1], alpha=1e-3),
        },
    )
