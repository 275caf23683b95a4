"""The package, installed outside the checkout from a wheel and from a git URL."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
from conftest import ROOT, flags
from packaging.requirements import Requirement

import clseg


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_clseg_runs(source, quick, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    home = tmp_path / "environment"
    venv.create(home)
    install = [sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install", package]
    if source == "wheel" and os.environ.get("CI"):
        run(*install, "-c", ROOT / "constraints.txt")  # every dependency afresh, which shows that none is undeclared
    else:
        run(*install, "--no-deps")
        (site,) = home.glob("lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(home / "bin" / "python", "-c", "import clseg; print(clseg.__file__)", cwd=tmp_path)
    assert where.startswith(str(home))
    run(home / "bin" / "clseg", "run", *flags(quick), "-p", "systems", "so", cwd=tmp_path)
    (folder,) = (tmp_path / "runs").iterdir()
    assert len(clseg.Run(folder).endings("so")) == 12


@pytest.mark.slow
def test_the_lowest_allowed_model_libraries_work(tmp_path):
    """PyTorch stays as it is, since another copy would take gigabytes."""
    required = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    floors = {each.name: bound.version for each in required for bound in each.specifier if bound.operator == ">="}
    install = [sys.executable, "-m", "pip", "install", "--target", tmp_path]
    run(*install, *(f"{name}=={floors[name]}" for name in ("transformers", "huggingface_hub", "safetensors")))
    run(*install, "--no-deps", *(f"{name}=={floors[name]}" for name in ("peft", "accelerate", "datasets")))
    lowest = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    lowest["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the newer copies register plugins that these lack
    version = run(sys.executable, "-c", "import peft; print(peft.__version__)", env=lowest)
    assert version.startswith(floors["peft"])
    tests = [f"tests/test_{name}.py" for name in ("adapters", "training", "architectures")]
    run(sys.executable, "-m", "pytest", "-q", "-m", "not slow", *tests, cwd=ROOT, env=lowest)
