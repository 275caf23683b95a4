"""Before a run: fetching for an offline machine, the forecast, and the disk."""

import os
import re
import shutil
import socket
import subprocess
from itertools import accumulate, cycle
from types import SimpleNamespace

import datasets
import pandas as pd
import pytest
import transformers
from conftest import CLSEG, ROOT, flags

import clseg
from clseg.cli import main
from clseg.data.readers import read_split
from clseg.experiment.forecast import Cost, Forecast, probe
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings
from clseg.launch import _as_file
from clseg.notebook import Experiment

# Loaded by every Python process that the run starts. It refuses and records each attempt to reach a host.
NO_NETWORK = """
import os, sys

def refuse(event, arguments):
    if event == "socket.getaddrinfo" or event == "socket.connect" and isinstance(arguments[1], tuple):
        with open(os.environ["ATTEMPTS"], "a") as log:
            print(event, arguments, file=log)
        raise OSError("the network is blocked")

sys.addaudithook(refuse)
"""


@pytest.mark.slow
def test_after_a_fetch_the_run_makes_no_network_call(quick, tmp_path):
    quick |= {"model": "distilbert/distilgpt2", "systems": "pt", "control": False, "max_test": 2, "max_cloze": 2}
    (tmp_path / "sitecustomize.py").write_text(NO_NETWORK)
    home = {"HF_HUB_CACHE": str(tmp_path / "hub"), "ATTEMPTS": str(tmp_path / "attempts")}
    blocked = home | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}

    def command(name, environment):
        return subprocess.run(
            [CLSEG, name, *flags(quick)], capture_output=True, text=True, cwd=tmp_path, env=os.environ | environment
        )

    assert "model distilbert/distilgpt2 at" in command("fetch", home).stdout
    done = command("run", blocked)
    assert done.returncode == 0, done.stderr[-2000:]
    assert not (tmp_path / "attempts").exists()
    subprocess.run(
        [CLSEG.replace("bin/clseg", "bin/python"), "-c", "import socket; socket.getaddrinfo('localhost', 1)"],
        env=os.environ | blocked,
        capture_output=True,
    )
    assert (tmp_path / "attempts").exists()  # so the block does see an attempt


def test_a_model_that_is_not_cached_is_called_that(quick, capsys, monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("the network was tried"))
    assert (
        main(
            [
                "run",
                "small",
                "--dry-run",
                "-p",
                "data_dir",
                "sample",
                "-p",
                "model",
                "someone/absent",
                "-p",
                "download",
                "false",
            ]
        )
        == 2
    )
    message = capsys.readouterr().err
    assert "'someone/absent' is not cached" in message
    assert message.endswith("run: clseg fetch small -p data_dir sample -p model someone/absent\n")


def test_the_dry_run_forecasts_each_stage_and_the_whole(quick, capsys):
    assert (
        main(["run", "--dry-run", *flags(quick), "-p", "train_sentiment", "true", "-p", "systems", "hard,dpo,gcl"]) == 0
    )
    *stages, total = capsys.readouterr().out.splitlines()
    assert all(re.search(r"\d+ s, disk +[\d.]+ GB, memory +[\d.]+ GB +\w+-[0-9a-f]{20}$", line) for line in stages)
    assert total.startswith(f"total: {len(stages)} stages, about ")


@pytest.mark.filterwarnings("ignore:.*plain path")
@pytest.mark.parametrize("kind, writes", [("gemma2", True), ("qwen2", True), ("mamba", True), ("bart", False)])
def test_the_probe_times_other_families(tiny, stories, kind, writes):
    size = {
        "hidden_size": 16,
        "num_hidden_layers": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 8,
    }
    size |= {"decoder_attention_heads": 2, "intermediate_size": 16, "vocab_size": len(tiny[1])}
    rates = probe(transformers.AutoConfig.for_model(kind, **size), writes, tiny[1], stories)
    assert rates["score"] > 0 and ("write" in rates) == writes


@pytest.mark.parametrize("stalled", range(3))
def test_a_stall_does_not_move_the_probe_and_training_is_never_free(tiny, stories, monkeypatch, stalled):
    def rates(seconds):
        """On a clock that gives every job the same three times."""
        marks = accumulate(cycle([0, *seconds]))
        monkeypatch.setattr("clseg.experiment.forecast.time", SimpleNamespace(perf_counter=lambda: next(marks)))
        return probe(tiny[0].config, True, tiny[1], stories)

    steady = rates([1, 1, 1])
    assert steady["train"] == pytest.approx(steady["score"] / 3, rel=1e-6, abs=0)
    assert rates([60 if turn == stalled else 1 for turn in range(3)]) == steady


@pytest.mark.slow
def test_the_forecast_follows_the_work():
    def cost(name, **changes):
        pipeline = Pipeline(load_settings("sample", **{"systems": "gcl"} | changes))
        return Forecast(pipeline.plan, probing=False)(next(s for s in pipeline.stages.values() if s.name == name))

    usual = cost("train control")
    assert usual.disk == 4 * 81_912_576 and usual.checkpoint == 3 * usual.disk
    assert cost("train gcl").seconds > 1.3 * usual.seconds
    assert cost("train control", epochs=10).seconds > 7 * usual.seconds
    assert cost("train control", lora_rank=4).memory < usual.memory - 2 * usual.disk
    judged = {"systems": "hard", "hard_negatives": "sampled", "fit_below": 50}
    few, many = (cost("judge hard_sampled", candidates=count, **judged) for count in (2, 16))
    assert many.seconds > 2 * few.seconds
    assert sum([usual, usual], Cost()) == Cost(2 * usual.seconds, 2 * usual.disk, usual.checkpoint, usual.memory)


@pytest.mark.slow
def test_a_run_that_cannot_fit_on_the_disk_is_refused_at_the_start(quick, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2e9))
    with pytest.raises(clseg.InputError, match="needs 5.9 GB of disk in .*, and 2.0 GB are free"):
        Experiment("sample", tmp_path / "run", **quick | {"model": "distilbert/distilgpt2"})
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_stories_in_memory_are_the_stories_of_the_run(quick, stories, tmp_path):
    rows = [{"key": s.id, "start": s.prompt, "end": s.ending} for s in stories]
    settings = load_settings("sample", **quick, columns="id=key,context=start,ending=end")
    files = {
        _as_file(given, settings) for given in (stories, rows, pd.DataFrame(rows), datasets.Dataset.from_list(rows))
    }
    assert len(files) == 1 and clseg.read_stories(*files) == stories
    split = datasets.DatasetDict(train=datasets.Dataset.from_list(rows[3:]), test=datasets.Dataset.from_list(rows[:3]))
    assert read_split(_as_file(split, settings)).test == stories[:3]
    run = clseg.run(
        "sample", tmp_path / "run", **quick, stories=split, columns=settings.columns, systems="pt", control=False
    )
    assert sorted(run.endings().index) == [story.id for story in stories[:3]] and run.differences.empty


def test_a_run_gives_typed_tables_and_displays_as_its_verdict():
    run = clseg.Run(ROOT / "tests" / "format1" / "run")
    assert run.systems.loc["clseg", "perplexity"] == run.metrics["systems"]["clseg"]["perplexity"]
    assert {str(kind) for kind in run.systems.dtypes} == {"float64", "int64"}
    assert run.differences.detected.dtype == bool and len(run.differences) == len(run.metrics["differences"])
    assert run.endings()["clseg"].to_dict() == run.endings("clseg")
    assert run.metrics["verdict"]["clseg"] in run._repr_html_()
