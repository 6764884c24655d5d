import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

import clkernels as ck
from tests.helpers import flat, relative_error
from tests.integrations.classifiers import by_hand, problem
from tests.integrations.plain_loop import CLIP, change_error, everything

avalanche = pytest.importorskip("avalanche", reason="needs the avalanche extra")
integration = pytest.importorskip("clkernels.integrations.avalanche")
plugins = avalanche.training.plugins


class Clipping(plugins.SupervisedPlugin):
    def before_update(self, strategy, **_):
        nn.utils.clip_grad_norm_(strategy.model.parameters(), CLIP)


def benchmark_of(inputs, classes, tasks, **options):
    data = TensorDataset(inputs, torch.arange(len(inputs)) % classes)
    return avalanche.benchmarks.nc_benchmark(data, data, tasks, shuffle=False, **options)


def stream_of(tasks):
    wrap = avalanche.benchmarks.utils.as_taskaware_classification_dataset
    datasets = [wrap(TensorDataset(*task)) for task in tasks]
    return avalanche.benchmarks.benchmark_from_datasets(train=datasets).train_stream


def strategy_of(model, own_plugins, kind=None, batch_size=8):
    return (kind or avalanche.training.Naive)(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        criterion=nn.CrossEntropyLoss(),
        train_mb_size=batch_size,
        plugins=own_plugins,
        evaluator=plugins.EvaluationPlugin(loggers=[]),
    )


def test_the_steps_are_those_of_a_plain_loop():
    (start, wanted, tracker) = by_hand(replay=False, tracker=ck.analysis.ForgettingTracker)
    model, tasks = problem()
    continual, stream = everything(model, replay=0, track=16), stream_of(tasks)
    strategy = strategy_of(model, [integration.ContinualPlugin(continual, stream), Clipping()])
    strategy.train(stream, shuffle=False)
    assert change_error(model, wanted, start) < 1e-4
    assert continual.tracker.report()["cga"] == pytest.approx(tracker.report()["cga"], rel=1e-3)


def test_another_plugins_term_counts_once_in_each_pass_beside_replay():
    class Decay(plugins.SupervisedPlugin):
        def before_backward(self, strategy, **_):
            strategy.loss += strategy.model[0].weight.square().sum()

    (model, (first, second)), (twin, _) = problem(), problem()
    first, second = [part[:2] for part in first], [part[:8] for part in second]
    options = {"lr": 0.2, "interval": 1, "temperature": 0, "fisher_kind": "empirical"}
    continual = ck.integrations.Continual(model, refresh=options, replay=2)
    start = flat(model.parameters())
    strategy = strategy_of(model, [Decay(), integration.ContinualPlugin(continual)])
    strategy.train(stream_of([first, second]))
    optimizer = ck.optim.Refresh(torch.optim.SGD(twin.parameters(), 0.1), twin, **options)
    for batches in ([first], [second, first]):

        def closure(batches=batches):
            optimizer.zero_grad()
            losses = [nn.functional.cross_entropy(twin(x), y) for x, y in batches]
            (sum(losses) + twin[0].weight.square().sum()).backward()

        optimizer.step(closure)
        optimizer.update_curvature(batches[:1])
    assert change_error(model, flat(twin.parameters()), start) < 1e-4


@pytest.mark.parametrize("curvature", ["diagonal", "kfac"])
def test_a_growing_head_resumes_from_a_pickle(curvature):
    benchmark = benchmark_of(torch.randn(48, 5), 6, 3, task_labels=False)
    model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), avalanche.models.IncrementalClassifier(8))
    whole = everything(model, track=8, curvature=curvature)

    def train(continual, experiences):
        torch.manual_seed(1)
        plugin = integration.ContinualPlugin(continual, benchmark.test_stream)
        strategy_of(continual.model, [plugin]).train(experiences)

    train(whole, benchmark.train_stream[0])
    resumed = pickle.loads(pickle.dumps(whole))
    for continual in (whole, resumed):
        train(continual, benchmark.train_stream[1:])
    assert (resumed.tasks, resumed.model[2].classifier.out_features) == (3, 6)
    assert torch.equal(flat(resumed.model.parameters()), flat(model.parameters()))
    assert resumed.tracker.report() == whole.tracker.report()


def test_a_head_for_each_task_gets_the_fisher_of_a_loop():
    model = avalanche.models.MTSimpleMLP(5, 8)
    options = {"task_labels": True, "class_ids_from_zero_in_each_exp": True}
    stream = benchmark_of(torch.randn(24, 5), 4, 2, **options).train_stream
    with pytest.raises(ValueError, match="forward=forward_with_tasks"):
        integration.ContinualPlugin(everything(model))
    continual = everything(model, forward=integration.forward_with_tasks, fisher_decay=0)
    strategy_of(model, [integration.ContinualPlugin(continual)]).train(stream)
    params, squares = dict(model.eval().named_parameters()), []
    for inputs, label, task in stream[1].dataset:
        loss = nn.functional.cross_entropy(model(inputs[None], task)[0], torch.as_tensor(label))
        grads = torch.autograd.grad(loss, list(params.values()), materialize_grads=True)
        squares.append(flat(grads).square())
    fisher = continual.state_dict()["ewc"]["curvature"]["fisher"]
    assert relative_error(flat(map(fisher.get, params)), torch.stack(squares).mean(0)) < 1e-5


def test_the_evaluators_metrics_are_kept_for_a_report(tmp_path):
    model, tasks = problem()
    continual, stream = everything(model, out=tmp_path), stream_of(tasks)
    strategy = strategy_of(model, [integration.ContinualPlugin(continual, stream)])
    metric = avalanche.evaluation.metrics.loss_metrics(experience=True)
    strategy.evaluator.metrics += metric
    strategy.train(stream)
    wanted = [nn.functional.cross_entropy(model(x), y).item() for x, y in tasks]
    assert continual.report()["Loss_Exp"]["matrix"][1] == pytest.approx(wanted, rel=1e-5)
    assert (tmp_path / "scores.json").is_file()


def on_each_rank():
    """For test_ranks.py."""
    model, tasks = problem()
    plugin = integration.ContinualPlugin(everything(model, replay=0))
    strategy = strategy_of(DistributedDataParallel(model), [plugin, Clipping()])
    strategy.train(stream_of(tasks), shuffle=False)
    return model.state_dict()


def test_a_strategy_with_a_loop_of_its_own_is_refused():
    model, tasks = problem()
    plugin = integration.ContinualPlugin(everything(model))
    with pytest.raises(ValueError, match="DER has its own training_epoch"):
        strategy_of(model, [plugin], avalanche.training.DER).train(stream_of(tasks))


def test_refresh_lets_cope_and_gss_record_each_batch_once():
    class Counting(plugins.SupervisedPlugin):
        passes = 0

        def after_forward(self, strategy, **_):
            self.passes += 1

    model, (first, _) = problem()
    first, counting = [part[:8] for part in first], Counting()
    cope, gss = plugins.CoPEPlugin(), plugins.GSS_greedyPlugin(50, 1, list(first[0].shape[1:]))
    cope.initialized = True  # It then leaves the model and the loss as they are.
    cope.after_training_exp = lambda *_, **__: None
    plugin = integration.ContinualPlugin(ck.integrations.Continual(model, refresh=True))
    strategy_of(model, [cope, gss, counting, plugin]).train(stream_of([first]))
    assert counting.passes == 2
    assert gss.ext_mem_list_current_index == 8
    assert sum(count for _, count in cope.tmp_p_mem.values()) == 8
