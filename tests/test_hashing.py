"""A function's hash follows all that it reads, and nothing that belongs to the process."""

import importlib
import os
import subprocess
import sys

import pytest

from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings
from clseg.hashing import code_id

VOLATILE = """
from random import choice
from numpy.random import permutation
from clseg.hashing import code_id
MOODS = frozenset(["happy", "sad", "glad", "mad", "bad"])
print(code_id(lambda word: (word in {"happy", "sad", "glad", "mad", "bad"}, MOODS, choice, permutation)))
"""


def test_sets_and_shared_random_generators_hash_alike_in_every_process():
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({subprocess.check_output([sys.executable, "-c", VOLATILE], env=each) for each in environments}) == 1


@pytest.mark.parametrize("statement", ["from my_package import inner", "import my_package.inner", "import my_outer"])
def test_an_edit_behind_a_late_import_is_seen(tmp_path, monkeypatch, statement):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_package", raising=False)
    (tmp_path / "my_package").mkdir()
    for name, text in {"my_package/__init__": "", "my_package/inner": "from . import deep"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    (tmp_path / "my_outer.py").write_text("import my_package.inner")
    exec(compile(f"def late():\n    {statement}", str(tmp_path / "plugin.py"), "exec"), names := {})
    hashes = set()
    for number in 1, 1, 2:
        (tmp_path / "my_package" / "deep.py").write_text(f"N = {number}")
        importlib.invalidate_caches()
        hashes.add(code_id(names["late"]))
    assert len(hashes) == 2


def test_a_plugins_stages_notice_edited_negatives(quick, stories, tmp_path):
    (tmp_path / "plugin.py").write_text("MEASURES = {'mine': lambda stories: []}\nFILTERS = {'f': lambda some: some}")
    quick |= {"plugin": tmp_path / "plugin.py", "systems": "hard", "hard_negatives": "gcl", "filters": "f"}
    keys = []
    for wrong in "No.", "Never.":
        rows = [f"{story.id}\t{story.prompt}\t{story.ending}\t{wrong}" for story in stories]
        (tmp_path / "a.tsv").write_text("\n".join(["id\tcontext\tending\trejected", *rows]))
        stages = Pipeline(load_settings("sample", **quick, stories=tmp_path / "a.tsv")).stages.values()
        keys.append({stage.name: stage.key for stage in stages})
    assert keys[0]["train base"] == keys[1]["train base"]
    assert all(keys[0][name] != keys[1][name] for name in ("mine hard", "filter hard_gcl: f"))
