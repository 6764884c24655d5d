"""The library's classes in a user's own loop, on the stand-in GPU. Each must do what it does on the
CPU, and must not wait for the device within a step."""

import copy
import math
import warnings

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

import clkernels as ck
from tests import stand_in
from tests.helpers import flat, relative_error


class Loop:
    """A small model with a task's data. `batches` are on the host, as a loader's are."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.device, self.generator = device, torch.Generator().manual_seed(1)
        layers = (
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.Flatten(),
            nn.Linear(144, 8),
            nn.Linear(8, 4),
        )
        self.model = nn.Sequential(*layers).to(device)
        self.batches = [(torch.randn(8, 3, 8, 8), torch.arange(8) % 4)]
        self.inputs, self.labels = (part.to(device) for part in self.batches[0])
        self.sgd = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.5)

    def backward(self, extra=0):
        self.model.zero_grad()
        loss = F.cross_entropy(self.model(self.inputs), self.labels) + extra
        loss.backward()
        return loss.detach()

    def features(self):
        return self.model[:-1](self.inputs)


def reloaded(holder):
    state = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, holder.state_dict())
    holder.load_state_dict(copy.deepcopy(state))
    return holder


def options_of(curvature):
    return {"curvature": "kfac", "rank": 3} if curvature == "low rank" else {"curvature": curvature}


def refresh(loop, curvature):
    optimizer = ck.optim.Refresh(
        loop.sgd, loop.model, interval=1, generator=loop.generator, **options_of(curvature)
    )
    optimizer.update_curvature(loop.batches)
    ck.nn.grow_linear(loop.model[-1], 5, optimizer)
    reloaded(optimizer)
    return lambda: [optimizer.step(loop.backward)]


def natural_gradient(loop, curvature):
    optimizer = ck.optim.NaturalGradient(
        loop.model.parameters(), loop.model, 0.01, generator=loop.generator, **options_of(curvature)
    )
    optimizer.update_curvature(loop.batches)
    reloaded(optimizer)
    return lambda: [optimizer.step(loop.backward)]


def weight_penalty(loop, curvature):
    penalty = ck.objective.WeightPenalty(loop.model, **options_of(curvature))
    penalty.update(loop.batches)
    reloaded(penalty)

    def step():
        values = [loop.backward(penalty(weight=3)), penalty.add_to_grads_(weight=2)]
        loop.sgd.step()
        return values

    return step


def schedules(loop):
    kinds = ck.optim.ConstantRate, ck.optim.IntraTaskDecay, ck.optim.ContinuousDecay
    rates = [kind(loop.sgd) for kind in kinds]

    def step():
        loss = loop.sgd.step(loop.backward)
        for rate in rates:
            rate.step()
        return [loss]

    return step


def potentials(loop):
    class Smooth(ck.objective.Potential):
        def value(self, points):
            return (25 + points.square()).sqrt().sum(-1)

    kinds = ck.objective.NegativeEntropy(2), ck.objective.SquaredNorm(), Smooth()
    quadratic = ck.objective.Quadratic(torch.ones(4, device=loop.device))

    def step():
        logits = loop.model(loop.inputs)
        losses = [
            kind.loss(targets, logits) for kind in kinds for targets in (loop.labels, -logits)
        ]
        return [
            *losses,
            quadratic.loss(-logits, logits),
            ck.objective.GaussianEntropy.between(*logits[:4]),
        ]

    return step


def streaming_lda(loop):
    lda, features = ck.nn.StreamingLDA(3, 0.1).to(loop.device), loop.inputs.mean((2, 3))
    lda.update(features, loop.labels)
    reloaded(lda)
    return lambda: [lda(features), ck.objective.supervised_contrastive(features, loop.labels)]


def kernel_lda(loop):
    lda, features = ck.nn.KernelLDA(3, 4).to(loop.device), loop.inputs.mean((2, 3))
    lda.update(features, loop.labels)
    reloaded(lda)
    return lambda: lda(features)


def class_statistics(loop):
    gaussians, features = ck.nn.ClassGaussians(3).to(loop.device), loop.inputs.mean((2, 3))
    gaussians.update(features, loop.labels)
    reloaded(gaussians)
    ridge = ck.nn.RidgeRegression(3, loop.device)
    ridge.add(features, features)
    readout = ridge.solution(1.0)
    return lambda: [gaussians.covariance(0), features.double() @ readout, ck.nn.herd(features, 2)]


def merging(loop):
    base = {name: value.clone() for name, value in loop.model.state_dict().items()}
    return lambda: list(ck.nn.merge_models(base, [loop.model.state_dict()], scale=0.5).values())


def frozen_casts(loop):
    casts = ck.nn.FrozenCasts(loop.model.requires_grad_(False), torch.bfloat16)

    def step():
        with casts:
            return [loop.model(loop.inputs)]

    return step


def familiarity(loop):
    features = loop.inputs.mean((2, 3))
    near = reloaded(ck.nn.Familiarity(features[:2]).fit(features[2:]))
    return lambda: [near(features)]


def replay_buffer(loop):
    buffer = ck.nn.ReplayBuffer(12, generator=loop.generator)
    images = (40 * loop.inputs + 128).clamp(0, 255).byte()
    buffer.add(images, loop.labels)
    reloaded(buffer)

    def step():
        buffer.add(images, loop.labels)
        rows = [None, buffer.draw(4)]
        batch = ck.assemble_batch([images, buffer.columns["inputs"]], rows, mean=(0.1, 0.2, 0.3))
        return [batch, buffer.sample(5)["labels"]]

    return step


def progressive_etf(loop):
    head = ck.nn.ProgressiveETF(8).to(loop.device)
    head.fit(loop.features().detach(), loop.labels)
    head.grow(2, generator=loop.generator)
    reloaded(head)

    def step():
        features = loop.features()
        loss = loop.backward(head.loss(features, loop.labels, features.detach().flip(0)))
        return [loss, head(features), head.predict(features)]

    return step


def koppa(loop):
    vit = timm.models.VisionTransformer(8, 4, num_classes=0, embed_dim=16, depth=2, num_heads=2)
    vit = ck.nn.PrefixViT(vit).to(loop.device)
    pool = ck.nn.PromptPool(16, 2, layers=2, components=4, length=2, generator=loop.generator)
    pool, head = pool.to(loop.device), ck.nn.OVAHead(16).to(loop.device)
    queries = vit(loop.inputs)
    head.grow(4)
    head.remember(queries, loop.labels, 4, generator=loop.generator)
    pool.protect(queries, energy=0.5)
    pool.next_task(generator=loop.generator)
    reloaded(pool), reloaded(head)

    def step():
        features = vit(loop.inputs, pool(queries))
        loss = head.loss(features, loop.labels) + features[:, 0].mean()
        loss.backward()
        return [loss, head(features), head.predict(features, features[:, :4])]

    return step


def adapters(loop):
    torch.manual_seed(0)
    vit = timm.models.VisionTransformer(8, 4, num_classes=0, embed_dim=16, depth=2, num_heads=2)
    own = torch.nn.ModuleList(ck.nn.Adapter(16, 4, dropout=0) for _ in range(2))
    torch.nn.init.normal_(own[0].up.weight)
    vit, own = ck.nn.AdapterViT(vit).to(loop.device), own.to(loop.device)

    def step():
        plain, adapted = vit(loop.inputs, [None, own])
        adapted[:, 0].mean().backward()
        return [plain, adapted, own[0].down.weight.grad]

    return step


def tracker(loop):
    def loss(inputs, labels, _task):
        return F.cross_entropy(loop.model(inputs), labels)

    watcher = ck.analysis.ForgettingTracker(loop.model, loss, generator=loop.generator)
    for _ in range(2):
        watcher.before_step()
        loop.sgd.step(loop.backward)
        watcher.after_step()
        watcher.end_task(loop.batches, loop.batches)
    figures = torch.tensor([watcher.report()[key] for key in ("empirical_forgetting", "cga")])
    return lambda: [figures]


def measures(loop):
    inputs, labels = loop.inputs, loop.labels
    peak, stream = ck.analysis.PeakMemory(inputs.device), ck.analysis.Prequential()
    collapse, shift = ck.analysis.Collapse(4), ck.analysis.FeatureShift()
    shift.remember(0, loop.model(inputs))
    for _ in range(2):
        stream.add(loop.model(inputs), labels)
        loop.sgd.step(loop.backward)
    collapse.add(outputs := loop.model(inputs), labels)
    figures = [stream.accuracy / 100, *shift.measure([0], outputs, [len(outputs)])]
    figures += [collapse.measures()["within_class_spread"]]
    assert peak.bytes() != 0

    def step():
        with ck.analysis.FlopCounter() as counter:
            loop.sgd.step(loop.backward)
        return [torch.tensor([*figures, math.log(counter.total)])]

    return step


CURVATURES = "diagonal", "kfac", "ekfac", "low rank"
USES = [(use, kind) for use in (refresh, natural_gradient, weight_penalty) for kind in CURVATURES]
USES += [(use,) for use in (schedules, potentials, replay_buffer, progressive_etf, koppa, tracker)]
USES += [(streaming_lda,), (class_statistics,), (frozen_casts,), (familiarity,), (measures,)]
USES += [(adapters,), (merging,), (kernel_lda,)]


def test_every_public_class_is_used_here():
    with open(__file__, encoding="utf-8") as file:
        source = file.read()
    for part in ("nn", "optim", "objective", "analysis"):
        classes = [name for name in getattr(ck, part).__all__ if name[0].isupper()]
        assert [name for name in classes if f"ck.{part}.{name}" not in source] == []


@pytest.mark.parametrize("installed", [stand_in.WITH_NVCC, stand_in.WITHOUT_NVCC, ()], ids=str)
@pytest.mark.parametrize("use", USES, ids=lambda use: "-".join([use[0].__name__, *use[1:]]))
def test_a_class_does_what_it_does_on_the_cpu_without_a_wait(use, installed):
    start, *options = use
    with ck.use_backend("reference"):
        step = start(Loop("cpu"), *options)
        expected = flat([step(), step()][1])
    with stand_in.gpu(installed) as device, warnings.catch_warnings(action="ignore"):
        step = start(Loop("cuda"), *options)
        step()  # which may move a counter or a constant to the device
        with device.counting() as counts:
            values = step()
        found = flat(values)
    assert counts.waits == []
    assert relative_error(found, expected) < 1e-4


def test_the_sampled_fisher_does_not_wait_for_each_batch():
    waits = []
    with stand_in.gpu() as device:
        loop = Loop("cuda")
        for count in (1, 3):
            with device.counting() as counts:
                batches = [(loop.inputs, loop.labels)] * count
                ck.curvature.diagonal_fisher(loop.model, batches, generator=loop.generator)
            waits.append(len(counts.waits))
    assert waits[0] == waits[1]
