"""What every later release owes its users: the public names, and files stored at format 1."""

import ast
import inspect
import json
import shutil

import pytest
from conftest import ROOT

import clseg
from clseg.basics import derive_seed, read_json
from clseg.experiment.data import Data
from clseg.experiment.presets import load_settings
from clseg.experiment.store import Store, entries, prune
from clseg.method.negatives import attach
from clseg.report.page import write_report
from clseg.report.study import score_study
from clseg.settings import SETTINGS, Decoding, Training

STORED = ROOT / "tests" / "format1"
PUBLIC = {
    "Story": "id context ending negatives speakers system verbatim",
    "split_stories": "stories seed",
    "read_stories": "source columns contexts_only",
    "preference_rows": "stories",
    "load_model": "name chat half",
    "Scores": "log_odds tokens mask reference",
    "generate": "model tokenizer stories best_of reward progress options",
    "Negative": "id text source context tag reward fault",
    "sample_negatives": "stories kind seed helpers",
    "scl_loss": "model tokenizer stories alpha",
    "train": "model tokenizer stories alpha objective checkpoint name reference altered positives "
    "validation stop options",
    "System": "negatives objective",
    "score": "endings references recipe",
    "Run": "path",
    "run": "preset out changes",
    "judge": "stories endings model int8",
    "diagnose": "stories endings model int8",
    "compare": "stories endings baseline out changes",
    "end": "text best_of seed judge writer int8",
}


def test_the_public_names_and_their_arguments():
    assert set(clseg.__all__) == set(dir(clseg)) == {*PUBLIC, "InputError"}
    assert {name: " ".join(inspect.signature(getattr(clseg, name)).parameters) for name in PUBLIC} == PUBLIC
    assert {*vars(Training()), *vars(Decoding())} <= set(SETTINGS)
    assert set(clseg.Run(STORED / "run").manifest["settings"]) <= set(SETTINGS)


def test_a_format_1_run_opens(tmp_path):
    run = clseg.Run(shutil.copytree(STORED / "run", tmp_path / "run"))
    assert len(run.stories) == len(run.endings("clseg")) == 12
    assert f"{run.metrics['systems']['clseg']['perplexity']:.2f}" in write_report(run)


def test_a_format_1_cache_opens(tmp_path):
    store = Store(shutil.copytree(STORED / "cached" / "cache", tmp_path / "cache"))
    assert [entry.name for entry in entries(store)] == ["train base", "negatives so", ""]
    assert [entry.state for entry in prune(store, days=0)] == ["done", "done", "partial"]


def test_a_format_1_checkpoint_resumes(tmp_path, capsys):
    cache = shutil.copytree(STORED / "cached" / "cache", tmp_path / "cache")
    (base,), (negatives,), (checkpoint,) = map(cache.rglob, ["model", "negatives-*", "checkpoint.safetensors"])
    negatives = [clseg.Negative(**row) for row in read_json(negatives / "result.json")]
    stories = attach(Data(load_settings("sample")).train, negatives)
    options = {"batch_size": 8, "seed": derive_seed(0, "scl"), "checkpoint": checkpoint}
    with pytest.raises(clseg.InputError, match="other stories or settings"):
        clseg.train(*clseg.load_model(base), stories, alpha=0.5, **options)
    assert len(clseg.train(*clseg.load_model(base), stories, **options)) == 6
    assert "from step 2" in capsys.readouterr().err


def test_a_format_1_study_is_scored():
    result = score_study(STORED / "study" / "key.json", [STORED / "study" / "synthetic-ratings.csv"])
    assert result["table2_mean"]["clseg"] == {"fluency": 3, "coherence": 2, "order": 1, "causal": 0, "sentiment": 2}


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(clseg.InputError, match="has format 2"):
        clseg.Run(tmp_path)


LAYERS = [
    "basics",
    "hashing",
    "migrations",
    "settings",
    "data",
    "engine",
    "reward",
    "method",
    "evaluation",
    "experiment",
    "report",
]
LAYERS += ["notebook", "comparing", "launch", "bench", "commands", "cli"]


def upward_imports(source, layer):
    """The layers above `layer` that this source imports, in any form and at any depth."""
    used, within = set(), f"clseg.{layer}." if (ROOT / "clseg" / layer).is_dir() else "clseg."
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = ["", within, "clseg."][node.level] + (f"{node.module}." if node.module else "")
            used |= {package + alias.name for alias in node.names}
    inside = {name.split(".")[1] for name in used if name.startswith("clseg.")}
    return inside - {*LAYERS[: LAYERS.index(layer) + 1]}


def test_imports_run_one_way():
    for form in "from clseg.method.scl import x", "from ..method import scl", "import clseg.method.scl":
        assert upward_imports(f"def late():\n    {form}", "engine") == {"method"}
    for path in (ROOT / "clseg").rglob("[!_]*.py"):
        layer = path.stem if path.parent.name == "clseg" else path.parent.name
        assert not upward_imports(path.read_text(), layer), path
