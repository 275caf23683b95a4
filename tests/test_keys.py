"""Stage keys against those of format 1, which format1_keys.json records and which are never regenerated."""

import json

import pytest
from conftest import ROOT

from clseg.experiment import measures
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.plan import Plan
from clseg.experiment.settings import load_settings

RELEASED = json.loads((ROOT / "tests" / "format1_keys.json").read_text())


@pytest.mark.parametrize("preset", RELEASED)
def test_released_keys(preset, request, monkeypatch):
    # Neither the hub's newest commits nor the installed metric packages may move the recorded keys.
    monkeypatch.setattr(Plan, "revision", lambda self, name: name)
    monkeypatch.setattr(measures, "signature", lambda recipe: recipe)
    changes = {} if preset == "sample" else {"data_dir": request.getfixturevalue("corpora")}
    keys = {stage.name: key for key, stage in Pipeline(load_settings(preset, **changes)).stages.items()}
    assert keys == RELEASED[preset]
