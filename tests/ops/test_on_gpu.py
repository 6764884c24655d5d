"""The parts of the op contract that only a real GPU can show."""

import pytest
import torch

import clkernels as ck
from tests.helpers import relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    with ck.use_backend(request.param):
        yield request.param


def lists(device="cuda"):
    return [[torch.full((10_000,), value, device=device)] for value in (0.0, 1.0, 0.0)]


@pytest.mark.parametrize("own_rng", [True, False])
def test_a_graph_replay_draws_afresh_and_reads_the_newest_lr(backend, own_rng):
    (weight,), *others = lists()
    rng = torch.tensor([1, 0], device="cuda") if own_rng else None
    lr = torch.zeros((), device="cuda")
    ck.fisher_ascent_([weight], *others, lr=lr, damping=1.0, rng=rng)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ck.fisher_ascent_([weight], *others, lr=lr, damping=1.0, rng=rng)
    draws = []
    for value in (1.0, 2.0):
        weight.zero_(), lr.fill_(value), graph.replay()
        draws.append(weight.clone())
        assert float(weight.mean()) == pytest.approx(value, abs=0.1)
    assert abs(float(torch.stack(draws).corrcoef()[0, 1])) < 0.05


def test_a_step_never_waits_for_the_device(backend):
    operands, rows = lists(), torch.ones(2, 10_000, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        ck.fisher_ascent_(*operands, lr=1.0, damping=1.0, temperature=0.0, normalize=True)
        ck.accumulate_squares_(operands[0], [rows])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert operands[0][0].unique().tolist() == [2]


def test_the_last_gpu_and_a_side_stream(backend):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), torch.cuda.device(0):
        (weight,), (grad,), fishers = lists(device)
        torch.cuda._sleep(10**8)
        grad *= 3
        ck.fisher_ascent_([weight], [grad], fishers, lr=1.0, damping=1.0, temperature=0.0)
    stream.synchronize()
    assert relative_error(weight, torch.full((10_000,), 3)) < 1e-6
    assert torch.cuda.current_device() == 0


def test_mixed_devices_raise():
    params, _, fishers = lists()
    with pytest.raises(ValueError, match=r"grads\[0\] is on cpu"):
        ck.fisher_ascent_(params, lists("cpu")[1], fishers, lr=1.0, damping=1.0)


def test_a_bad_damping_on_the_device_gives_nan(backend):
    operands = lists()
    ck.fisher_ascent_(*operands, lr=1.0, damping=torch.zeros((), device="cuda"))
    assert operands[0][0].isnan().all()


def test_the_etf_ops_replay_in_a_graph_with_few_launches():
    features = torch.randn(64, 512, device="cuda", requires_grad=True)
    vertices, labels = torch.eye(100, 512, device="cuda"), torch.arange(64, device="cuda")
    one = torch.ones((), device="cuda")

    def step():
        loss = ck.etf_loss(features, vertices, labels, vertices[:64])
        grad = torch.autograd.grad(loss, features, one)[0]
        return loss.detach(), grad, ck.etf_classify(features, vertices)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with ck.use_backend("triton"):
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            replayed = step()
        features.data.normal_()
        graph.replay()
        with torch.profiler.profile() as profile:
            eager = step()
    torch.testing.assert_close(replayed, eager)
    launches = [event.name for event in profile.events() if "LaunchKernel" in event.name]
    assert 0 < len(launches) <= 2 + 1 + 3  # cuBLAS may split a product in two


@pytest.mark.parametrize(("precision", "tolerance"), [("ieee", 1e-5), ("tf32", 2e-3)])
def test_the_products_at_full_size(monkeypatch, matmul_settings, precision, tolerance):
    matmul_settings.fp32_precision = precision
    features, vertices = (torch.randn(rows, 768, device="cuda") for rows in (4096, 1000))
    with ck.use_backend("triton"):
        cosines = ck.etf_logits(features, vertices)
        monkeypatch.setattr("clkernels.backends.triton.etf.MOST_SCORES", 0)
        winners = ck.etf_classify(features, vertices)
    expected = torch.nn.functional.normalize(features.double()) @ vertices.double().T
    assert relative_error(cosines, expected) < tolerance
    assert relative_error(expected.gather(1, winners[:, None]), expected.amax(1, True)) < tolerance


def list_ops_step():
    xs, ys, fishers = ([torch.rand(40, 30, device="cuda") for _ in range(3)] for _ in range(3))
    factors = [ck.kronecker_factor(x.T @ x, x @ x.T) for x in xs]

    def step():
        moved = [x.clone() for x in xs]
        ck.kfac_ascent_(moved, ys, factors, lr=1.0, damping=1.0, temperature=0.0)
        value = ck.quadratic_penalty_(moved, xs, ys, fishers)
        ck.multi_add_(moved, ys, alpha=-ck.multi_dot(xs, ys) / value)
        return ck.multi_gram([moved, xs, ys])

    return xs[0], step


def prompt_ops_step():
    queries, basis = torch.randn(64, 384, device="cuda"), torch.eye(20, 384, device="cuda")
    shapes = (2, 10, 384), (2, 10, 2, 384), (7, 2, 384)
    keys, prompts, weight = trained = [
        torch.randn(s, device="cuda", requires_grad=True) for s in shapes
    ]
    labels = torch.arange(64, device="cuda") % 7

    def step():
        features = ck.prompt_mix(queries, keys, prompts, basis=basis, frozen=5).sum((0, 2))
        grads = torch.autograd.grad(ck.ova_loss(features, weight, labels), trained)
        features, sizes = features.detach(), [3, 2, 2]
        scores = ck.ova_scores(features, weight.detach(), sizes)
        return *grads, scores, ck.ova_predict(features, weight, features[:, :7], sizes)

    return queries, step


@pytest.mark.parametrize(
    ("name", "make"),
    [("cuda", list_ops_step), ("triton", list_ops_step), ("triton", prompt_ops_step)],
)
def test_a_step_of_the_other_ops_replays_in_a_graph(name, make):
    """Capture also fails on any wait for the device."""
    (source, step), stream, graph = make(), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with ck.use_backend(name):
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            replayed = step()
        source.uniform_()
        graph.replay()
        torch.testing.assert_close(replayed, step())


def test_replay_and_assembly_in_a_graph_draw_what_eager_calls_do(backend):
    images = torch.randint(256, (32, 3, 32, 32), dtype=torch.uint8, device="cuda")

    def stepping():
        buffer = ck.nn.ReplayBuffer(100, generator=torch.Generator().manual_seed(0))
        rng = torch.tensor([1, 0], device="cuda")
        buffer.add(images)
        buffer.reserve()

        def step():
            stores, rows = [images, buffer.columns["inputs"]], [None, buffer.draw(32)]
            buffer.add(images)
            return ck.assemble_batch(stores, rows, padding=4, flip=True, rng=rng)

        step()
        return step

    eager, captured, graph = stepping(), stepping(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        batch = captured()
    for _ in range(6):
        images.random_(256)
        graph.replay()
        assert torch.equal(batch, eager())
