"""Real processes: killed, interrupted, out of disk, side by side, and spread by accelerate."""

import os
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
import torch
from conftest import CLSEG, ROOT, flags
from safetensors.torch import load_file

import clseg
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings
from clseg.notebook import Experiment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="results are exact only on a CPU")]


def start(settings, out, **environment):
    command = [CLSEG, "run", *flags(settings), "--out", out]
    with open(f"{out}.log", "w") as log:
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment, preexec_fn=listen)


def wait_until(condition, what):
    deadline = time.monotonic() + 280
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_run_broken_three_ways_ends_as_an_unbroken_one(quick, tmp_path):
    quick |= {"plugin": ROOT / "tests" / "pausing_plugin.py", "systems": "pausing", "checkpoint_seconds": 0}
    out, marker, log = tmp_path / "broken", tmp_path / "marker", tmp_path / "broken.log"
    for point, how, status in ("negatives", signal.SIGINT, 130), ("training", signal.SIGKILL, -9):
        process = start(quick, out, BREAK_AT=point, MARKER=str(marker))
        wait_until(lambda process=process: marker.exists() or process.poll() is not None, point)
        assert marker.exists(), log.read_text()
        kernels = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        assert process.wait(60) == status and kernels
        wait_until(lambda kernels=kernels: all(map(gone, kernels)), "the kernel to end")
        assert "Traceback" not in log.read_text()
        marker.unlink()
    assert "resuming after 2 of 2 shards" in log.read_text()  # the first half of the negatives was not written again
    with pytest.raises(clseg.InputError, match="has not finished"):
        clseg.Run(out)

    assert start(quick, out, BREAK_AT="full disk").wait() == 1
    assert "resuming from step 2" in log.read_text() and "cannot write" in log.read_text().splitlines()[-1]
    assert start(quick, out).wait() == 0
    assert "resuming from step 4" in log.read_text()

    Experiment("sample", tmp_path / "whole", **quick | {"cache_dir": tmp_path / "other"}).report()
    for name in "models/pausing/model.safetensors", "endings/pausing.jsonl", "negatives.jsonl", "losses.json":
        assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes(), name


def test_two_runs_share_a_cache(quick, tmp_path):
    quick |= {"systems": "so", "helper_epochs": 20}
    both = [start(quick, tmp_path / name, OMP_NUM_THREADS="1") for name in "ab"]
    assert [process.wait() for process in both] == [0, 0]
    logs = "".join((tmp_path / f"{name}.log").read_text() for name in "ab")
    assert logs.count("base: 120 of 120 steps") == 1  # the base model was trained once
    assert clseg.Run(tmp_path / "a").metrics == clseg.Run(tmp_path / "b").metrics


def test_two_processes_give_what_one_does(quick, tmp_path):
    # 41 stories in batches of 8 leave one story for two processes, and three shards of negatives.
    quick |= {"systems": "so", "max_train": 41, "micro_tokens": 200, "negative_decoding": "nucleus"}
    results, scores = [], []
    for processes in 1, 2:
        changes = {"processes": processes, "cache_dir": tmp_path / str(processes)}
        pipeline = Pipeline(load_settings("sample", **quick | changes))
        plan, so = pipeline.plan, pipeline.models[0]
        pipeline.build([so])
        before = {child.pid for child in psutil.Process().children(recursive=True)}
        measures = [
            stage
            for each in pipeline.variants
            if each.system == "pt"
            for stage in (each.endings, *each.measures.values())
        ]
        pipeline.build(measures)
        workers = [child for child in psutil.Process().children(recursive=True) if "worker.py" in str(child.cmdline())]
        assert len(workers) == (3 if processes == 2 else 0) and {child.pid for child in workers} <= before
        pipeline.close()
        wait_until(lambda workers=workers: all(map(gone, workers)), "the workers to end")
        scores.append([plan.result(stage) for stage in measures])
        weights = load_file(f"{plan.path(so)}/model.safetensors")
        # A key's bias has no true gradient, and Adam blows its rounding noise up to a full step.
        weights = {name: weight for name, weight in weights.items() if not name.endswith("c_attn.bias")}
        results.append((plan.result(pipeline.negatives["so"]), plan.result(so), weights))
    (negatives, log, weights), (spread_negatives, spread_log, spread_weights) = results
    for one, two in zip(*scores, strict=True):
        assert two == ({k: pytest.approx(v, 1e-4) for k, v in one.items()} if "gold_loss" in one else one)
    assert spread_negatives == negatives and len({row.id for row in negatives}) == len(negatives) == 41
    assert spread_log == [pytest.approx(step, rel=1e-4) for step in log]
    torch.testing.assert_close(spread_weights, weights, atol=2e-5, rtol=0)
