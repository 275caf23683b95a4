"""A changed input gives a new result, and a result says what bears on it."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, SAMPLE, breaking_objective, flags
from scipy.stats import wilcoxon

import clseg
from clseg.cli import main
from clseg.evaluation.significance import paired
from clseg.experiment.plan import Plan
from clseg.experiment.presets import load_settings
from clseg.hashing import code_id
from clseg.method.scl import unlikelihood
from clseg.notebook import Experiment
from clseg.report.runs import cautions

STORED = ROOT / "tests" / "format1" / "run"
TEST = clseg.read_stories(SAMPLE / "roc_test.csv")


@pytest.fixture
def small(quick):
    return quick | {"systems": "ft", "control": False, "max_train": 8, "max_test": 3, "max_cloze": 2}


@pytest.fixture
def evaluation(quick):
    return {name: quick[name] for name in ("nli_model", "cache_dir", "judge_model")}


def finished(out, **changes):
    Experiment("sample", out, **changes).report()
    return clseg.Run(out)


def weights(folder):
    return (folder / "models" / "hard" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "run", [finished, pytest.param(lambda out, **changes: clseg.run("sample", out, **changes), marks=pytest.mark.slow)]
)
def test_an_edited_teacher_is_trained_on_and_the_earlier_run_is_kept(small, teacher, tmp_path, run):
    file = Path(shutil.copy(teacher, tmp_path))
    small |= {"systems": "hard", "hard_negatives": "gcl", "positives": "taught", "teacher": file}
    before = weights(run(tmp_path / "run", **small).path)
    (tmp_path / "run" / "notes.txt").write_text("mine")
    file.write_text(file.read_text().replace("went home", "went out"))
    assert weights(run(tmp_path / "run", **small).path) != before
    (earlier,) = (tmp_path / "run" / "superseded").iterdir()
    assert weights(clseg.Run(earlier).path) == before and (tmp_path / "run" / "notes.txt").exists()


PLUGINS = {
    "the plugin": "def mine(endings):\n    return [1111] * len(endings)",
    "a module that it imports": "from my_measures import mine",
    "a module's attribute": "import my_measures\nmine = lambda endings: my_measures.mine(endings)",
    "a late import": "def mine(endings):\n    import my_measures\n    return my_measures.mine(endings)",
    "a file that it reads": "N = int(open('n.txt').read())\nmine = lambda endings: [N] * len(endings)",
}


@pytest.mark.parametrize("edited", PLUGINS)
def test_an_edited_measure_is_measured_again(evaluation, tmp_path, monkeypatch, edited):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    endings = {"a": [story.ending for story in TEST], "b": [story.context[1] for story in TEST]}
    for number in "1111", "2222":
        Path("plugin.py").write_text(PLUGINS[edited].replace("1111", number) + "\nMEASURES = {'mine': mine}")
        Path("my_measures.py").write_text(PLUGINS["the plugin"].replace("1111", number))
        Path("n.txt").write_text(number)
        sys.modules.pop("my_measures", None)
        importlib.invalidate_caches()
        assert clseg.compare(TEST, endings, out="run", plugin="plugin.py", **evaluation).systems.mine["a"] == int(
            number
        )


@pytest.mark.slow
def test_a_functions_hash_is_the_same_in_every_process():
    source = """
import threading, torch
from clseg.hashing import code_id
WORDS, LOCK, LAYER = {"a", "b", "c"}, threading.Lock(), torch.nn.Linear(1, 1).requires_grad_(False)
LAYER.weight.fill_(1), LAYER.bias.fill_(2)
class Scale:
    def __call__(self, x):
        return LAYER(x) if x in {"d", "e", "f"} else (WORDS, LOCK, again)
def again():
    return Scale()
print(code_id(again))
"""
    printed = {subprocess.check_output([sys.executable, "-c", source]) for _ in range(2)}
    assert len(printed) == 1


def weighted(weight):
    return lambda scores, alpha: unlikelihood(scores, weight * alpha)


class Weighted:
    def __init__(self, weight):
        self.weight = torch.tensor(weight)

    def __call__(self, scores, alpha):
        return unlikelihood(scores, self.weight * alpha)


@pytest.mark.parametrize("make", [weighted, Weighted, lambda weight: torch.enable_grad()(weighted(weight))])
def test_a_function_is_known_by_what_it_holds(make):
    assert code_id(make(1.0)) == code_id(make(1.0)) != code_id(make(2.0))


def test_a_checkpoint_is_refused_to_another_objective(tiny_models, stories, tmp_path):
    def train(objective):
        options = {"batch_size": 2, "checkpoint": tmp_path / "checkpoint", "checkpoint_seconds": 0}
        return clseg.train(*clseg.load_model(tiny_models / "gpt2"), stories[:6], objective=objective, **options)

    breaking, _ = breaking_objective(at_call=2)
    with pytest.raises(KeyboardInterrupt):
        train(breaking)
    with pytest.raises(clseg.InputError, match="checkpoint was made with other"):
        train(weighted(2.0))
    assert len(train(breaking)) == 3


def test_a_new_version_makes_the_stage_and_those_after_it_again(quick):
    plan, made = Plan.of(load_settings("sample", **quick)), []
    for version in 1, 1, 2:
        first = plan.stage("first", "demo", lambda folder: made.append("first"), {}, version=version)
        second = plan.stage("second", "demo", lambda folder: made.append("second"), {}, {"before": first})
        for stage in first, second:
            plan.store.build(stage, stage.make)
    assert made == ["first", "second"] * 2 and plan.store.record(first)["version"] == 2


def test_a_format_1_run_is_repeated_from_its_own_settings(small, tmp_path):
    out = shutil.copytree(STORED, tmp_path / "run")
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["settings"] |= small | {"systems": ["ft"], "filters": ["duplicates"]}  # so that it takes seconds
    (out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(clseg.InputError, match="now called repeats"):
        finished(out, **manifest["settings"] | {"systems": "hard"})
    assert list(finished(out, **clseg.Run(out).manifest["settings"]).metrics["systems"])[0] == "ft"
    (earlier,) = (out / "superseded").iterdir()
    assert clseg.Run(earlier).endings("clseg") == clseg.Run(STORED).endings("clseg")


def test_a_preset_that_is_gone_gives_the_upgrade_step(capsys):
    assert main(["run", "recommended"]) == 2 and "CHANGELOG.md" in capsys.readouterr().err


def test_between_two_runs_the_baseline_must_be_named(evaluation, tmp_path):
    other = shutil.copytree(STORED, tmp_path / "other")
    with pytest.raises(clseg.InputError, match="--baseline run/control"):
        clseg.compare(STORED, [STORED, other], out=tmp_path / "out", **evaluation)


def test_empty_and_collapsed_systems_are_called_that(evaluation, tmp_path):
    gold = [story.ending for story in TEST]
    endings = {"gold_": gold, "gaps": ["", "", "", "", *gold[4:]], "mute": [""] * 12, "stuck": ["It was fun."] * 12}
    run = clseg.compare(TEST, endings, out=tmp_path / "out", **evaluation)
    verdict = run.metrics["verdict"]
    assert verdict["mute"].startswith("It has collapsed: 12 of its 12 endings are empty")
    assert verdict["stuck"].startswith("It has collapsed: 12 of its 12 endings are the same")
    assert "collapsed" not in verdict["gaps"]
    assert "gaps: 4 of its 12 endings are empty" in (run.path / "report.html").read_text()


@pytest.mark.filterwarnings("ignore")
def test_warnings_that_bear_on_the_figures_are_in_the_report(small, stories, tmp_path):
    rows = [{"context": story.context * 9, "ending": f"{story.ending} Then it rained."} for story in stories[:30]]
    (tmp_path / "long.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in "first", "cached":
        with pytest.warns(UserWarning):
            run = finished(tmp_path / name, **small, stories=tmp_path / "long.jsonl")
        page = (run.path / "report.html").read_text()
        assert "gold endings are longer than one sentence" in page and page.count("context tokens to fit") == 1
    assert not any("longer than" in line for line in cautions(clseg.Run(STORED)))


def test_a_saved_model_stops_as_in_its_run(small, tmp_path, capsys):
    run = finished(tmp_path / "run", **small | {"stop": "eos", "max_new_tokens": 30})
    capsys.readouterr()
    command = ["generate", str(run.path / "models" / "ft"), str(run.path / "stories.jsonl")]
    written = []
    for changes in {}, {"max_new_tokens": 40, "stop": "sentence"}:
        assert main([*command, *flags(changes)]) == 0
        written.append({row["id"]: row["ending"] for row in map(json.loads, capsys.readouterr().out.splitlines())})
    assert written[0] == run.endings("ft") != written[1]


@pytest.mark.parametrize("count, digits", [(12, 6), (9, 0), (14, 0), (40, 6), (200, 0)])
def test_the_wilcoxon_test_is_scipys_own(count, digits):
    ours, control = np.random.default_rng(0).normal([[1], [0]], 2, (2, count)).round(digits)
    assert paired("a", "fit", ours, control, resamples=10).p == pytest.approx(wilcoxon(ours, control).pvalue)
