"""Stage keys against those of format 1, which format1_keys.json records and which are never regenerated."""

import json
import re

import pytest
from conftest import ROOT

import clseg
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.plan import Plan
from clseg.experiment.presets import load_settings
from clseg.settings import SETTINGS, RecipeSettings, without_new_defaults

RELEASED = json.loads((ROOT / "tests" / "format1_keys.json").read_text())


# At format 1 a written ending could be cut in the middle, so these stages and all that read them are made again.
WRITTEN = r"negatives (so|cr|rs)|candidates rs|endings (of base|pt|ft|gcl|clseg|so|cr|rs|control|hard)"


@pytest.mark.parametrize("preset", RELEASED)
def test_only_what_rests_on_written_text_has_a_new_key(preset, request, monkeypatch):
    # Neither the hub's newest commits nor the installed metric packages may move the recorded keys.
    monkeypatch.setattr(Plan, "revision", lambda self, name: name)
    monkeypatch.setattr("clseg.experiment.arms.signature", lambda recipe: recipe)
    changes = {} if preset == "sample" else {"data_dir": request.getfixturevalue("corpora")}
    stages, wrong = Pipeline(load_settings(preset, **changes)).stages.values(), set()
    stages = [stage for stage in stages if stage.kind not in {"fit", "crossed"}]  # measures that format 1 lacks
    for stage in stages:
        if re.fullmatch(WRITTEN, stage.name) or wrong & {other.key for other in stage.inputs.values()}:
            wrong.add(stage.key)
    assert len(stages) == len(RELEASED[preset])
    assert {stage.key for stage in stages} - {*RELEASED[preset].values()} == wrong
    assert len(stages) - len(wrong) == {"sample": 29, "recommended": 20}[preset]


def test_a_new_version_makes_the_stage_and_those_after_it_again(quick):
    plan, made = Plan.of(load_settings("sample", **quick)), []
    for version in 1, 1, 2:
        first = plan.stage("first", "demo", lambda folder: made.append("first"), {}, version=version)
        second = plan.stage("second", "demo", lambda folder: made.append("second"), {}, {"before": first})
        for stage in first, second:
            plan.store.build(stage, stage.make)
    assert made == ["first", "second"] * 2 and plan.store.record(first)["version"] == 2


def test_every_setting_that_format_1_lacks_stays_out_of_keys_at_its_default():
    released = clseg.Run(ROOT / "tests" / "format1" / "run").manifest["settings"]
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    assert set(without_new_defaults(defaults)) <= {*released, "cloze_dev", *vars(RecipeSettings())}
    assert without_new_defaults({"stop": "eos"}) == {"stop": "eos"}
