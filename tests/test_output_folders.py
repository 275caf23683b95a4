"""The folders that judge-train and writer-train write into. All ratings and teachers here are SYNTHETIC."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
from conftest import SAMPLE, breaking_objective

import clseg
from clseg.cli import main
from clseg.method import writer_training as writer
from clseg.reward import judge

FILES = {
    "judge": {"head.safetensors", "judge.json"},
    "writer": {"adapter_config.json", "adapter_model.safetensors", "writer.json"},
}


@pytest.fixture(params=FILES)
def kind(request):
    return request.param


@pytest.fixture
def command(kind, tiny_models, stories, teacher, tmp_path):
    """The arguments that train a judge or a writer, but for the folder."""
    model = ["--model", str(tiny_models / "gpt2")]
    if kind == "writer":
        return ["writer-train", *model, "--stories", str(SAMPLE / "roc_train.csv"), "--teacher", teacher, "--most", "8"]
    rows = [
        {"context": s.prompt, "ending": text, "rating": n} for s in stories[:20] for text, n in [("A", 0), ("B", 2)]
    ]
    (tmp_path / "rated.json").write_text(json.dumps(rows))
    ratings = ["--ratings", str(tmp_path / "rated.json")]
    return ["judge-train", *model, "--layers", "1", *ratings, "--cache-dir", str(tmp_path / "cache")]


def before_the_card(monkeypatch, kind, action):
    """Do something when the weights are written, and the card that marks the folder as finished is not yet."""

    def write_json(path, value):
        monkeypatch.undo()
        action()
        clseg.basics.write_json(path, value)

    monkeypatch.setattr(judge if kind == "judge" else writer, "write_json", write_json)


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_a_second_trainer_is_refused(kind, command, tmp_path, monkeypatch, capsys):
    arguments = [*command, str(tmp_path / "out")]
    second = []
    before_the_card(monkeypatch, kind, lambda: second.append(main(arguments)))
    assert main(arguments) == 0 and second == [2]
    assert "another command is training" in capsys.readouterr().err and names(tmp_path / "out") == FILES[kind]
    assert main(arguments) == 2 and names(tmp_path / "out") == FILES[kind]


def test_what_a_kill_leaves_is_taken_up_again(kind, command, tmp_path, monkeypatch):
    before_the_card(monkeypatch, kind, lambda: shutil.copytree(tmp_path / "whole", tmp_path / "late"))
    assert main([*command, str(tmp_path / "whole")]) == 0
    for folder in tmp_path / "early", tmp_path / "late":
        folder.mkdir(exist_ok=True)
        for name in ".checkpoint.safetensors.77.tmp", ".tmpAb3xYz":
            (folder / name).write_text("cut")
        assert main([*command, str(folder)]) == 0 and names(folder) == FILES[kind]
        weights = next(folder.glob("*.safetensors"))
        assert weights.read_bytes() == (tmp_path / "whole" / weights.name).read_bytes()


@pytest.mark.slow
def test_a_killed_trainer_leaves_no_lock(kind, command, tmp_path):
    arguments = [*command, str(tmp_path / "out")]
    program = f"""
import os, pathlib, signal, clseg.cli
replace = pathlib.Path.replace
def die(scratch, path):
    if path.parent.name == "out" and path.suffix == ".safetensors":
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(scratch, path)
pathlib.Path.replace = die
clseg.cli.main({arguments!r})
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert any(name.endswith(".tmp") for name in names(tmp_path / "out"))
    assert main(arguments) == 0 and names(tmp_path / "out") == FILES[kind]


@pytest.mark.parametrize("name", ["notes.txt", "adapter_model.safetensors", "head.safetensors"])
def test_someone_elses_files_are_left_alone(command, name, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert main([*command, str(tmp_path / "out")]) == 2
    assert "never overwritten" in capsys.readouterr().err and names(tmp_path / "out") == {name}


@pytest.mark.parametrize("umask, mode", [(0o022, 0o644), (0o002, 0o664)])
def test_files_get_the_umasks_mode(command, umask, mode, tmp_path, request):
    request.addfinalizer(partial(os.umask, os.umask(umask)))
    assert main([*command, str(tmp_path / "out")]) == 0
    files = [*(tmp_path / "out").iterdir(), *tmp_path.glob("cache/states/*/*")]
    assert {path.stat().st_mode & 0o777 for path in files} == {mode}


@pytest.mark.parametrize("kind", ["writer"])
@pytest.mark.parametrize("changed", ["--model", "--teacher"])
def test_a_writer_resumes_only_with_the_same_inputs(command, changed, tiny, teacher, tmp_path, monkeypatch, capsys):
    model, tokenizer = tiny
    model.transformer.ln_f.bias.data += 1
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    with open(teacher) as file:
        (tmp_path / "teacher.jsonl").write_text(file.read().replace("went home", "went out"))
    other = {"--model": tmp_path / "model", "--teacher": tmp_path / "teacher.jsonl"}[changed]
    breaking, _ = breaking_objective(at_call=2)
    monkeypatch.setattr(
        "clseg.method.writer_training.train", partial(clseg.train, objective=breaking, checkpoint_seconds=0)
    )
    arguments = [*command, str(tmp_path / "out")]
    assert main(arguments) == 130 and "checkpoint.safetensors" in names(tmp_path / "out")
    assert main([*arguments, changed, str(other)]) == 2 and "this checkpoint" in capsys.readouterr().err
    assert main(arguments) == 0 and "from step 1" in capsys.readouterr().err
