"""Whatever a release has stored is read in today's shape, with the settings that it had."""

import json
from pathlib import Path

import pytest
import torch

import cltrain
from cltrain.report import comparing
from cltrain.store import checkpoint, results, upgrade
from cltrain.strategy.resolving import resolve, settings_of
from cltrain.sweep import reuse
from cltrain.training import resuming

STORED = Path(__file__).parents[1] / "format_1"
DINO = {"model": "facebook/dinov2-small"}


@pytest.mark.parametrize("folder", sorted(STORED.glob("methods/*/")), ids=lambda path: path.name)
def test_every_option_that_came_after_a_release_has_its_earlier_value(folder):
    stored = checkpoint.read(folder)["options"]
    today = settings_of(stored["asked"], stored["terms"]).flat()
    assert today.keys() - upgrade.options(stored["asked"], today).keys() == set()


def test_a_stored_run_gets_no_default_that_came_later():
    before = resolve(DINO | {"method": "vcl", "lr": 0.01, "backbone_lr": 0.01})
    stored = resuming.stored_options(before, before)
    for key in ("backbone_lr", "method.backbone_variance"):
        del stored["asked"][key], stored["resolved"][key]
    now = resuming.settings_from(stored, {"lr": "0.01"}, ())
    assert (now.config.backbone_lr, now.method.backbone_variance) == (None, None)


def test_resuming_sweeps_and_reports_agree_on_a_later_option(tmp_path):
    older = json.loads((STORED / "methods/erace/resumed.json").read_bytes())
    stored = checkpoint.read(STORED / "methods/erace")["options"]
    for seed, switch in enumerate([None, False, True]):
        own = older["config"]["method_options"] | ({} if switch is None else {"from_start": switch})
        config = older["config"] | {"seed": seed, "method_options": own}
        (tmp_path / str(seed)).mkdir()
        results.write(older | {"config": config}, tmp_path / str(seed))
    groups = comparing.gather([tmp_path], None)[0].groups
    assert {group.name: len(group.by_seed) for group in groups} == {
        "erace, method.from_start False": 2,
        "erace, method.from_start True": 1,
    }
    same, other = (resolve({"method": "erace", "method.from_start": on}) for on in (False, True))
    request = reuse.request_of(same, "")
    del request["method_options"]["from_start"]
    assert reuse.difference(request, reuse.request_of(same, "")) is None
    assert "from_start False, not True" in reuse.difference(request, reuse.request_of(other, ""))
    assert not resuming.settings_from(stored, {"method.from_start": "no"}, ()).method.from_start
    with pytest.raises(cltrain.InputError, match="from-start was False, and is now True"):
        resuming.settings_from(stored, {"method.from_start": True}, ())


def test_the_first_releases_checkpoint_has_all_of_todays_layout():
    stored = checkpoint.read(STORED)
    assert stored.keys() == checkpoint.Checkpoint.__required_keys__
    assert (
        stored["record"]["class_names"]
        == stored["results"]["classes"][0] + (stored["results"]["classes"][1])
    )
    assert stored["stages"][0]["form"] == {"revision": 1}


@pytest.mark.parametrize("key", sorted(checkpoint.Checkpoint.__required_keys__ - {"calibration"}))
@pytest.mark.parametrize("value", [None, 7.5])
def test_a_checkpoint_with_a_wrong_part_is_named(tmp_path, key, value):
    torch.save(torch.load(STORED / "checkpoint.pt") | {key: value}, tmp_path / "checkpoint.pt")
    with pytest.raises(cltrain.InputError, match=r"checkpoint\.pt (is damaged|has no format)"):
        cltrain.load(tmp_path)
