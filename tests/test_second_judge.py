"""No system is measured by the judge that trained it or chose its endings."""

import json
import shutil

import pytest
from conftest import ROOT, SAMPLE

import clseg
from clseg.cli import main
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.plan import Plan
from clseg.experiment.presets import load_settings
from clseg.migrations import chosen_by
from clseg.notebook import Experiment
from clseg.report.runs import cautions
from clseg.reward.judge import read_card
from clseg.reward.rewards import named

RECIPE = {"systems": "hard", "hard_negatives": "sampled", "candidates": 2, "fit_below": 100, "max_train": 8}


@pytest.fixture
def judged(quick, tiny_judge, fault_judge):
    return quick | {"judge_model": str(tiny_judge), "second_judge": str(fault_judge), "bf16": False}


@pytest.fixture
def judges_of(judged, tmp_path):
    options = {name: judged[name] for name in ("judge_model", "second_judge", "nli_model", "cache_dir")}
    folders = (tmp_path / f"compared{n}" for n in range(9))
    return lambda *given, **more: clseg.compare(*given, out=next(folders), **options | more).metrics["judges"]


def test_a_run_and_its_endings_are_measured_by_the_second_judge(judged, judges_of, tiny_judge, fault_judge, tmp_path):
    Experiment("sample", tmp_path / "run", **judged | RECIPE).report()
    run = clseg.Run(tmp_path / "run")
    both = {"fit": named(fault_judge).label, "training_reward": named(tiny_judge).label}
    assert run.metrics["judges"] == both
    for system in "hard", "control":
        scores = json.loads((run.path / f"scores/{system}.json").read_text())["scores"]
        for metric, judge in ("fit", fault_judge), ("training_reward", tiny_judge):
            assert scores[metric] == pytest.approx(clseg.judge(run.stories, run.endings(system), judge), abs=0.1)
    assert " fit (" in run.metrics["verdict"]["hard"] and "training reward" not in run.metrics["verdict"]["hard"]
    page = (run.path / "report.html").read_text("utf-8")
    assert all(label in page for label in both.values())
    assert both["fit"] in (run.path / "models/hard/README.md").read_text()

    files = {name: run.path / f"endings/{name}.jsonl" for name in ("control", "hard")}
    assert judges_of(run, [run]) == judges_of(run, files) == both
    assert judges_of(run, [tmp_path / "compared1"]) == both
    assert judges_of(run, {"a": files["control"], "b": files["control"]}) == {"fit": both["training_reward"]}
    assert judges_of(run, files, judge_model=str(fault_judge)) == {"fit": both["fit"]}


def test_endings_that_the_judge_chose_are_too(judged, judges_of, tiny_judge, fault_judge, tmp_path, capsys):
    file = str(SAMPLE / "roc_val.csv")
    assert main(["generate", judged["model"], file, "--best-of", "2", "--judge", str(tiny_judge)]) == 0
    (tmp_path / "chosen.jsonl").write_text(capsys.readouterr().out)
    renamed = shutil.copytree(tiny_judge, tmp_path / "renamed")
    systems = {"other": ["One.", "Two.", "Three.", "Four."], "chosen": tmp_path / "chosen.jsonl"}
    assert judges_of(file, systems, judge_model=str(renamed))["fit"] == named(fault_judge).label


def test_the_training_judge_cannot_be_named_to_give_the_verdict(judged, tiny_judge):
    for changes, message in [
        ({"second_judge": str(tiny_judge)}, "second_judge: .* cannot measure"),
        ({"primary": "training_reward"}, "cannot give its verdict"),
    ]:
        with pytest.raises(clseg.InputError, match=message):
            Pipeline(load_settings("sample", **judged | RECIPE | changes))


def test_the_writer_preset_has_a_second_judge_on_another_model(quick, monkeypatch):
    monkeypatch.setattr("clseg.reward.judge.Card.check_available", lambda card: None)
    plan = Plan.of(load_settings("writer", cache_dir=quick["cache_dir"]))
    assert {metric: each.name for metric, each in plan.rewards.items()} == {"fit": "second", "training_reward": "large"}
    assert read_card("second").model not in {read_card("large").model, read_card("small").model}
    with pytest.raises(clseg.InputError, match="a judge with its training data"):
        Plan.of(load_settings("writer", cache_dir=quick["cache_dir"], second_judge="small"))


def test_a_stored_run_that_was_measured_by_its_training_judge_says_so():
    run = clseg.Run(ROOT / "tests/format1/run")
    run.manifest["settings"] |= {"judge_model": "large", "fit_below": 60}
    run.metrics["systems"]["clseg"] |= {"fit": 70.0}
    assert "overrates" not in " ".join(cautions(run))
    run.metrics["systems"]["clseg"] |= {"system": "hard"}
    assert "overrates" in " ".join(cautions(run))
    assert chosen_by(run.manifest["settings"], run.metrics["systems"]["clseg"]) == "large"
