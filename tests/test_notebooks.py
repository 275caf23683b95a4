"""The notebooks are the source and the documentation, so they must run."""

import inspect
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from conftest import ROOT

import clseg
from clseg.settings import SETTINGS


@pytest.mark.slow
@pytest.mark.parametrize(
    "part",
    [path.name for path in sorted((ROOT / "nbs").glob("*/")) if not (path / ".notest").exists()] + ["index.ipynb"],
)
def test_every_notebook_runs(part):
    """A part runs in order in one process, since a chapter may take up the results of those before it."""
    command = [Path(sys.executable).with_name("nbdev-test"), f"nbs/{part}", "--n-workers", "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and "Success" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]


def saved_output(page):
    cells = nbformat.read(ROOT / "nbs" / "manual" / page, 4).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return "".join(output.get("data", {}).get("text/markdown", "") for output in outputs)


def test_the_generated_pages_are_current():
    settings, api = saved_output("settings.ipynb"), saved_output("api.ipynb")
    assert all(f"`{name}`" in settings and setting.metadata["help"] in settings for name, setting in SETTINGS.items())
    assert all(inspect.getdoc(getattr(clseg, name)) in api for name in clseg.__all__)
