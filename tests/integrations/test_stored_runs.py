"""format_1 holds what `stored_runs` wrote with the first released version.

continual_2.pickle is from the last version whose `Continual` held the Fishers' attributes itself.
"""

import pickle
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import flat, relative_error

pytest.importorskip("accelerate", reason="needs the transformers extra")
pytest.importorskip("lightning", reason="needs the lightning extra")
stored_runs = pytest.importorskip("tests.integrations.stored_runs")

pytestmark = pytest.mark.filterwarnings("ignore")
FOLDER = Path(__file__).parent / "format_1"


def assert_ends_as_it_did(continual, loop):
    wanted = torch.load(FOLDER / "final_weights.pt")[loop]
    assert relative_error(flat(continual.model.state_dict().values()), flat(wanted.values())) < 1e-5
    assert continual.tasks == 2
    assert list(map(len, continual.state_dict()["memory"])) == [4, 4]
    assert continual.tracker.report()["cga"] is not None


def test_a_checkpoint_of_trainer_resumes(tmp_path):
    continual, tasks = stored_runs.language_model()
    shutil.copytree(FOLDER / "checkpoint-2", tmp_path / "checkpoint-2")
    stored_runs.train(continual, tasks[1], tmp_path, True)
    assert_ends_as_it_did(continual, "transformers")


@pytest.mark.parametrize(
    "file", ["lightning.ckpt", "between_tasks.pt", "continual.pickle", "continual_2.pickle"]
)
def test_what_a_run_under_lightning_stored_goes_on(file):
    (continual, tasks), path = stored_runs.classifier(), FOLDER / file
    if path.suffix == ".pickle":
        continual = pickle.loads(path.read_bytes())
    elif path.suffix == ".pt":
        weights, state = torch.load(path)
        continual.model.load_state_dict(weights)
        continual.load_state_dict(state)
    stored_runs.fit(continual, tasks[1], path=path if path.suffix == ".ckpt" else None)
    assert_ends_as_it_did(continual, "lightning")
