"""Releases wrote these runs, by tools/make_method_fixtures.py. Never write them again.

Each is from the first release that had its method: commit 91b49b8, or else c7e8dce.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cltrain
from tests.helpers import flat, relative_error
from tools.make_method_fixtures import RUNS

STORED = Path(__file__).parents[1] / "format_1" / "methods"

DATA = {"dataset": "data.npz"}
# Another processor rounds otherwise, and two runs enlarge that, in their release too. Resuming
# moves co2l's weights by 0.75 of their norm, and those of pass by 0.08.
TOLERANCES = {"co2l": 1e-2, "pass": 8e-3}


def known(options, earlier):
    """Leaves out the options that came later."""
    if not isinstance(earlier, dict):
        return options
    return {key: known(options[key], value) for key, value in earlier.items()}


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_predicts_and_resumes_to_the_results_of_its_release(name, tmp_path):
    shutil.copy(STORED / name / "checkpoint.pt", tmp_path)
    data, terms = np.load(STORED / "data.npz"), RUNS[name].get("terms", ())
    assert set(cltrain.load(tmp_path, device="cpu").predict(data["x_test"])) <= {"0", "1"}
    results = cltrain.run(dataset=STORED / "data.npz", out=tmp_path, resume=True, terms=terms)
    expected = json.loads((STORED / name / "resumed.json").read_bytes())
    assert expected.keys() <= results.keys()
    assert known(results["config"], expected["config"]) | DATA == expected["config"]
    for key in ("steps", "curvature", "classes"):
        assert results[key] == expected[key]
    if name == "slca":
        # Its head is refitted on draws along eigenvectors, whose signs depend on the processor.
        # So one of a task's six samples may get another answer.
        for kind, rows in expected["accuracy"].items():
            assert results["accuracy"][kind] == [pytest.approx(row, abs=17) for row in rows]
        assert results["routing"] == [pytest.approx(row, abs=17) for row in expected["routing"]]
    else:
        for key in ("accuracy", "routing"):
            assert results[key] == expected[key]
    weights = cltrain.load(tmp_path, device="cpu").model.state_dict()
    expected_weights = torch.load(STORED / name / "resumed_weights.pt")
    assert list(weights) == list(expected_weights)
    floats = [
        key
        for key, value in weights.items()
        if torch.is_tensor(value) and value.is_floating_point()
    ]
    found, stored = (flat(own[key] for key in floats) for own in (weights, expected_weights))
    assert relative_error(found, stored) < TOLERANCES.get(name, 2e-5)
