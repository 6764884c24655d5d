"""`clkernels check`: every op's fused kernel against the reference, on this machine's devices."""

import itertools
from collections.abc import Callable

import torch
from rich.table import Table
from torch import Tensor

import clkernels as ck
from cltrain import display
from cltrain.commands.info import devices

Draw = Callable[..., Tensor]

# Relative norms. In 16 bits the two may round a few elements to neighbouring values.
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 4e-3, torch.float16: 5e-4}
_SHAPES = [(3,), (64, 33), (17, 5, 3, 3), (70001,)]
_TASK_SIZES = [20, 20, 1, 29]


def _ascent(draw: Draw) -> list[Tensor]:
    updates = []
    for normalize, temperature in itertools.product((False, True), (0.0, 0.5)):
        params, grads, fishers = ([draw(*shape) for shape in _SHAPES] for _ in range(3))
        saved = [torch.zeros_like(param) for param in params]
        rng = torch.tensor([1, 2], device=params[0].device)
        ck.fisher_ascent_(
            params,
            grads,
            [fisher.abs() for fisher in fishers],
            lr=1.0,
            damping=0.5,
            temperature=temperature,
            rng=rng,
            saved=saved,
            normalize=normalize,
        )
        updates.append(torch.cat([(p - s).flatten() for p, s in zip(params, saved, strict=True)]))
    return updates


def _squares(draw: Draw) -> list[Tensor]:
    totals = [draw(*shape).float() for shape in _SHAPES]
    ck.accumulate_squares_(totals, [draw(11, *shape) for shape in _SHAPES])
    return totals


def _kfac_ascent(draw: Draw) -> list[Tensor]:
    params, grads = ([draw(17, 5, 3, 3), draw(64, 33), draw(64, 33)] for _ in range(2))
    # Any matrices will do here, and unlike eigenvectors they are the same on every device.
    shapes = [(len(param), param[0].numel()) for param in params]
    factors = [(draw(n, n) / n**0.5, draw(m, m) / m**0.5, draw(m, n).abs()) for m, n in shapes]
    before, rng = [param.clone() for param in params], torch.tensor([1, 2], device=params[0].device)
    ck.kfac_ascent_(params, grads, factors, lr=1.0, damping=0.5, rng=rng)
    return [param - old for param, old in zip(params, before, strict=True)]


def _penalty(draw: Draw) -> list[Tensor]:
    grads, params, anchors, fishers = ([draw(*shape) for shape in _SHAPES] for _ in range(4))
    operands = [param.requires_grad_() for param in params], anchors, [f.abs() for f in fishers]
    values = [ck.quadratic_penalty_(grads, *operands, weight=3), ck.quadratic_penalty(*operands)]
    both = grads, torch.autograd.grad(values[1], params)
    return [*values, *(torch.cat([grad.flatten() for grad in each]) for each in both)]


def _dots(draw: Draw) -> list[Tensor]:
    lists = [[draw(*shape).abs() for shape in _SHAPES] for _ in range(5)]
    outputs = [ck.multi_dot(*lists[:2]), ck.multi_gram(lists)]
    ck.multi_add_(*lists[:2], alpha=-3)
    return [*outputs, torch.cat([tensor.flatten() for tensor in lists[0]])]


def _features(draw: Draw) -> list[tuple[Tensor, Tensor]]:
    """Features and vertices, for a training batch and for a large one."""
    return [(draw(rows, 200).requires_grad_(), draw(70, 200) / 200**0.5) for rows in (33, 300)]


def _etf_loss(draw: Draw) -> list[Tensor]:
    outputs = []
    for features, vertices in _features(draw):
        labels = torch.arange(len(features), device=features.device) % len(vertices)
        loss = ck.etf_loss(features, vertices, labels, draw(*features.shape), align=2, distill=3)
        outputs += [loss, *torch.autograd.grad(100 * loss, features)]
    return outputs


def _etf_classify(draw: Draw) -> list[Tensor]:
    # Whole numbers have exact products, so the winners must agree exactly, ties included.
    pairs = [(x.detach().round(), (20 * e).round()) for x, e in _features(draw)]
    return [ck.etf_classify(x, e, mask=draw(len(x), len(e)) > 0) for x, e in pairs]


def _etf_logits(draw: Draw) -> list[Tensor]:
    return [ck.etf_logits(*pair) for pair in _features(draw)]


def _etf_logits_backward(draw: Draw) -> list[Tensor]:
    pairs = [(ck.etf_logits(x, e), x) for x, e in _features(draw)]
    return [torch.autograd.grad(out, x, draw(*out.shape).float())[0] for out, x in pairs]


def _basis(draw: Draw) -> Tensor:
    return draw(21, 200) / 200**0.5


def _project_keys(draw: Draw) -> list[Tensor]:
    return [ck.project_keys(features, _basis(draw)) for features, _ in _features(draw)]


def _prompt_mix(draw: Draw) -> list[Tensor]:
    outputs = []
    for attends in (False, True):
        keys, prompts = draw(3, 14, 200).requires_grad_(), draw(3, 14, 2, 200).requires_grad_()
        attention = draw(3, 14, 200).requires_grad_() if attends else None
        mixed = ck.prompt_mix(
            draw(33, 200), keys, prompts, basis=_basis(draw), attention=attention, frozen=9
        )
        trained = [tensor for tensor in (keys, prompts, attention) if tensor is not None]
        outputs += [mixed, *torch.autograd.grad(mixed, trained, draw(*mixed.shape))]
    return outputs


def _ova_heads(draw: Draw) -> list[tuple[Tensor, Tensor]]:
    return [(features, (draw(70, 2, 200) / 20).requires_grad_()) for features, _ in _features(draw)]


def _ova_scores(draw: Draw) -> list[Tensor]:
    return [ck.ova_scores(*head, _TASK_SIZES) for head in _ova_heads(draw)]


def _ova_loss(draw: Draw) -> list[Tensor]:
    outputs = []
    for head in _ova_heads(draw):
        loss = ck.ova_loss(*head, torch.arange(len(head[0]), device=head[0].device) % 70)
        outputs += [loss, *torch.autograd.grad(100 * loss, head)]
    return outputs


def _ova_predict(draw: Draw) -> list[Tensor]:
    return [ck.ova_predict(x, w, draw(len(x), 70) / 9, _TASK_SIZES) for x, w in _ova_heads(draw)]


def _assemble(draw: Draw) -> list[Tensor]:
    values = draw(9, 3, 33, 20)
    images, device = (40 * values.float() + 128).clamp(0, 255).byte(), values.device
    return [
        ck.assemble_batch(
            [images, images.contiguous(memory_format=torch.channels_last)],
            [None, torch.tensor([8, 0, 3], device=device)],
            mean=(0.4, 0.5, 0.6),
            std=(0.2, 0.3, 0.4),
            padding=4,
            flip=True,
            rng=torch.tensor([1, 2], device=device),
            dtype=values.dtype,
            memory_format=layout,
        )
        for layout in (torch.contiguous_format, torch.channels_last)
    ]


def _reservoir(draw: Draw) -> list[Tensor]:
    buffer = ck.nn.ReplayBuffer(20, generator=torch.Generator().manual_seed(0))
    for count in (7, 300, 33):
        buffer.add(draw(count, 40), logits=draw(count, 3))
    return [*buffer.columns.values(), *buffer.sample(15).values()]


CASES: dict[str, Callable[[Draw], list[Tensor]]] = {
    "assemble_batch": _assemble,
    "reservoir_update_": _reservoir,
    "reservoir_draw": _reservoir,
    "fisher_ascent_": _ascent,
    "accumulate_squares_": _squares,
    "kfac_ascent_": _kfac_ascent,
    "quadratic_penalty": _penalty,
    "quadratic_penalty_": _penalty,
    "quadratic_penalty_backward": _penalty,
    "multi_dot": _dots,
    "multi_gram": _dots,
    "multi_add_": _dots,
    "etf_loss": _etf_loss,
    "etf_classify": _etf_classify,
    "etf_logits": _etf_logits,
    "etf_logits_backward": _etf_logits_backward,
    "project_keys": _project_keys,
    "prompt_mix": _prompt_mix,
    "prompt_mix_backward": _prompt_mix,
    "ova_scores": _ova_scores,
    "ova_loss": _ova_loss,
    "ova_predict": _ova_predict,
}


def _outputs(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    with ck.use_backend(backend):
        outputs = CASES[op](
            lambda *shape: torch.randn(shape, generator=generator).to(device, dtype)
        )
    return [output.detach().cpu().double() for output in outputs]


def _error(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> float:
    found = _outputs(op, backend, device, dtype)
    expected = _outputs(op, "reference", torch.device("cpu"), dtype)
    errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    return float(torch.stack(errors).max())


def main() -> int:
    table = Table("op", "device", "backend", "dtype", "error", "verdict", box=display.BOX)
    verdicts, reasons = [], set()
    for device, (dtype, tolerance) in itertools.product(devices(), TOLERANCES.items()):
        for op, (backend, reason) in ck.explain_backends(device, dtype).items():
            if backend == "reference":
                shown, verdict = "", "skipped"
                reasons.add(reason)
            else:
                error = _error(op, backend, device, dtype)
                shown, verdict = f"{error:.1e}", "passed" if error <= tolerance else "failed"
            verdicts.append(verdict)
            table.add_row(
                op, str(device), backend, str(dtype).removeprefix("torch."), shown, verdict
            )
    console = display.console()
    console.print(table)
    for reason in sorted(reasons):
        console.print(f"Skipped, with no kernel to check: {reason}")
    console.print(", ".join(f"{verdicts.count(v)} {v}" for v in ("passed", "failed", "skipped")))
    return int("failed" in verdicts)
