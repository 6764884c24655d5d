import itertools
import subprocess
import sys

import pytest

from clkernels.integrations import Continual
from tests.integrations.classifiers import problem


def test_an_endless_task_is_read_up_to_max_batches_or_refused():
    model, (task, _) = problem()
    with pytest.raises(ValueError, match="max_batches"):
        Continual(model, ewc=1).begin_task(itertools.repeat(task))
    continual = Continual(model, refresh=True, replay=1000, max_batches=3)
    continual.begin_task(itertools.repeat(task))
    continual.end_task(lambda: itertools.repeat(task), list)
    state = continual.state_dict()
    assert (len(state["memory"][0]), state["refresh"]["curvature"]["samples"]) == (48, 48)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ewc": -1}, "ewc must be"),
        ({"olora": -1}, "olora must be"),
        ({"inflora": True}, "share from 0 to 1"),
        ({"olora": 1, "inflora": 0.9}, "choose one"),
        ({"replay": True}, "number of samples"),
        ({"track": 0.5}, "number of samples"),
        ({"max_batches": 0}, "at least 1"),
        ({"refresh": 0.1}, "mapping of options"),
        ({"refresh": {"rate": 1}}, "no option 'rate'"),
        ({"likelihood": "causal"}, "unknown likelihood"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Continual(problem()[0], **options)


def test_the_state_of_other_methods_is_refused():
    model, _ = problem()
    with pytest.raises(ValueError, match="whether they use ewc, replay"):
        Continual(model, ewc=1).load_state_dict(Continual(model, replay=4).state_dict())


def test_importing_the_library_loads_no_optional_package():
    code = (
        "import sys, clkernels; print({'avalanche', 'lightning', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
