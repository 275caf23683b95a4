"""clseg deletes or replaces only what it made."""

import json
import shutil

import pytest
from conftest import ROOT, SAMPLE, flags

import clseg
from clseg.cli import main
from clseg.notebook import Experiment

MINE = ["trash/draft.txt", "done/chapter1/text.txt", "partial/notes.txt", "claims/insurance.json"]


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def mine(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix() for path in files if path.read_bytes() == b"mine"}


@pytest.fixture
def small(quick):
    return quick | {"systems": "ft", "control": False, "max_train": 8, "max_test": 2}


def test_a_users_folder_is_not_pruned(tmp_path, capsys):
    put(tmp_path, MINE)
    before = sorted(tmp_path.rglob("*"))
    assert main(["cache", "prune", "--days", "0", "--cache-dir", str(tmp_path)]) == 2
    assert "not a clseg cache" in capsys.readouterr().err and sorted(tmp_path.rglob("*")) == before


def test_a_format_1_cache_is_pruned_around_a_users_files(tmp_path):
    cache = shutil.copytree(ROOT / "tests" / "format1" / "cached" / "cache", tmp_path / "cache")
    put(cache, MINE)
    for _ in range(2):
        assert main(["cache", "prune", "--days", "0", "--cache-dir", str(cache)]) == 0
    assert mine(cache) == set(MINE) and not list(cache.glob("*/model-*"))


@pytest.mark.parametrize("name", ["report.ipynb", "report.html", "manifest.json", "models/mine.txt", ".lock"])
def test_a_folder_that_is_not_a_run_is_refused_untouched(small, tmp_path, capsys, name):
    put(out := tmp_path / "out", [name])
    before = sorted(out.rglob("*"))
    assert main(["run", *flags(small), "--out", str(out)]) == 2
    assert capsys.readouterr().err.count("\n") == 1 and mine(out) == {name} and sorted(out.rglob("*")) == before


@pytest.mark.parametrize("setting", ["data_dir", "cache_dir", "out"])
def test_a_folder_that_cannot_be_made_is_refused(small, tmp_path, setting):
    put(tmp_path, ["notes.csv"])
    with pytest.raises(clseg.InputError, match="notes.csv.*a file"):
        Experiment("sample", **small | {"out": tmp_path / "run", setting: tmp_path / "notes.csv" / "below"})


def test_another_run_in_an_unfinished_folder_removes_only_clsegs_files(small, tmp_path):
    Experiment("sample", out := tmp_path / "run", **small).report()
    manifest = json.loads((out / "manifest.json").read_text())
    (out / "manifest.json").write_text(json.dumps(manifest | {"finished": False}))
    added = ["notes.txt", "endings/mine.jsonl", "models/ft/notes.txt", "helpers/a/b.txt", "scores/ft.json"]
    put(out, added)
    Experiment("sample", out, **small | {"systems": "pt"}).report()
    assert mine(out) == set(added) and clseg.Run(out).endings("pt")
    assert not (out / "endings" / "ft.jsonl").exists() and not (out / "models" / "ft" / "config.json").exists()


def test_a_users_file_in_the_way_stops_a_run_from_finishing(small, tmp_path):
    experiment = Experiment("sample", out := tmp_path / "run", **small)
    put(out, ["metrics.json"])
    with pytest.raises(clseg.InputError, match="metrics.json: not written by this run"):
        experiment.report()
    (out / "metrics.json").rename(out / "moved.json")
    Experiment("sample", out, **small).report()
    assert mine(out) == {"moved.json"} and clseg.Run(out).metrics


def test_the_same_run_again_keeps_edits_and_mends_what_is_lost(small, tmp_path, capsys):
    Experiment("sample", out := tmp_path / "run", **small).report()
    weights = out / "models" / "ft" / "model.safetensors"
    content, edited = weights.read_bytes(), ["tables/table1.tex", "models/ft/README.md"]
    put(out, edited)
    weights.write_bytes(content[:1000])
    (out / "report.html").unlink()
    Experiment("sample", out, **small).report()
    assert mine(out) == set(edited) and "table1.tex: not as clseg wrote it" in capsys.readouterr().err
    assert weights.read_bytes() == content and (out / "report.html").exists()


@pytest.mark.slow
def test_workers_keep_the_stories_and_the_plugin_that_the_run_began_with(small, tmp_path):
    file, plugin = shutil.copy(SAMPLE / "roc_train.csv", tmp_path), tmp_path / "plugin.py"
    plugin.write_text("from clseg import System\nSYSTEMS = {'mine': System(('gcl',))}")
    changes = {"stories": file, "plugin": plugin, "systems": "mine", "processes": 2}
    experiment = Experiment("sample", tmp_path / "run", **small | changes)
    put(tmp_path, ["roc_train.csv", "plugin.py"])
    assert list(experiment.train_helpers().index) == ["base"]


def test_overwriting_a_runs_model_leaves_other_runs_and_the_cache_alone(small, tmp_path):
    experiments = [Experiment("sample", tmp_path / name, **small) for name in "ab"]
    for experiment in experiments:
        experiment.report()
    first, second = (tmp_path / name / "models" / "ft" / "model.safetensors" for name in "ab")
    weights = second.read_bytes()
    with first.open("r+b") as file:
        file.write(b"mine")
    assert second.read_bytes() == weights and not experiments[0].pipeline.remaining
    assert second.stat().st_mode == (tmp_path / "b" / "metrics.json").stat().st_mode


def test_a_judges_hidden_states_are_pruned(tmp_path):
    put(tmp_path, [f"states/{'0' * 16}/{'1' * 32}.safetensors", "states/notes/mine.txt"])
    assert main(["cache", "prune", "--days", "0", "--cache-dir", str(tmp_path)]) == 0
    assert mine(tmp_path) == {"states/notes/mine.txt"}
