"""`clseg end`, and the adapter behind it."""

import io
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, SAMPLE, breaking_objective

import clseg
from clseg.cli import main
from clseg.engine.origins import NotFetched
from clseg.engine.packing import encode
from clseg.engine.scoring import log_likelihoods, score_endings
from clseg.evaluation.ratings import Rated
from clseg.method.objectives import masked_unlikelihood
from clseg.settings import Training
from clseg.stories.story import CAKE
from clseg.writer import load_writer
from clseg.writer_training import OWN, Lesson, lesson_loss, lessons, train_writer


@pytest.fixture(scope="module")
def rated(stories):
    """SYNTHETIC labels: the gold ending is good, and one stock sentence is the model's own wrong one."""
    rows = [(s, s.ending, 2) for s in stories] + [(s, "Purple monkeys sang.", 0) for s in stories]
    return [Rated(*row, (min(OWN),)) for row in rows]


@pytest.fixture(scope="module")
def writer(rated, tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    train_writer(rated, folder, str(tiny_models / "gpt2"))
    return folder


def test_the_loss_is_the_mean_over_good_endings(tiny):
    model, tokenizer = tiny
    so, cr, rs = CAKE.negatives.values()
    (whole,) = encode(tokenizer, [CAKE], 256)
    batch = [Lesson(**vars(whole), good=2), Lesson("short", whole.context, whole.endings[:1], 1)]
    found = lesson_loss(0.5)(model, batch)
    turns = [clseg.Story("a", CAKE.context, good, {"cr": cr, "rs": rs}) for good in (CAKE.ending, so)]
    wanted = masked_unlikelihood(score_endings(model, encode(tokenizer, turns, 256), packed=False), 0.5)
    assert all(torch.allclose(found[name][0], wanted[name].mean(), atol=1e-5) for name in wanted)
    assert found["unlikelihood"][1] == 0 < found["unlikelihood"][0]


def test_held_out_labels_teach_nothing(rated):
    assert len(lessons(rated)) == 48
    assert lessons([Rated(r.story, r.ending, r.rating, r.writers, "test") for r in rated]) == []


def test_the_saved_adapter_has_learnt_and_loads_as_any_model(writer, tiny, stories):
    before, after, plain = (
        torch.tensor(log_likelihoods(*model, stories))
        for model in (tiny, load_writer(writer), clseg.load_model(writer))
    )
    assert after.mean() > before.mean() and torch.allclose(after, plain)
    assert {path.name for path in writer.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "writer.json",
    }


def test_training_goes_on_after_a_break(writer, rated, tiny_models, tmp_path, monkeypatch):
    breaking, calls = breaking_objective(at_call=30)
    monkeypatch.setattr("clseg.writer_training.Training", lambda **given: Training(**given, checkpoint_seconds=0))
    monkeypatch.setattr(
        "clseg.writer_training.masked_unlikelihood", lambda *given: breaking(*given) and masked_unlikelihood(*given)
    )
    with pytest.raises(KeyboardInterrupt):
        train_writer(rated, tmp_path, str(tiny_models / "gpt2"))
    train_writer(rated, tmp_path, str(tiny_models / "gpt2"))
    assert len(calls) == 30 + 24
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == (writer / "adapter_model.safetensors").read_bytes()
    with pytest.raises(clseg.InputError, match="never overwritten"):
        train_writer(rated, tmp_path, str(tiny_models / "gpt2"))


def test_the_ending_is_the_candidate_that_fits_best(writer, tiny_judge, capsys, monkeypatch):
    options = ["--writer", str(writer), "--judge", str(tiny_judge), "--best-of", "5"]
    assert main(["end", CAKE.prompt, *options, "--candidates"]) == 0
    texts = [line[5:] for line in capsys.readouterr().out.splitlines()]
    fits = clseg.judge([CAKE] * 5, texts, tiny_judge)
    assert fits == sorted(fits, reverse=True) and fits[0] > fits[-1]
    greedy = " ".join(clseg.generate(*load_writer(writer), [CAKE])[0].split())
    assert greedy in texts and clseg.end(CAKE.prompt, 1, writer=writer, judge="not needed") == greedy
    piped = "\ufeff" + "\r\n".join(CAKE.context) + "\r\n"
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(piped.encode())))
    assert main(["end", "-", *options]) == 0 and capsys.readouterr().out == texts[0] + "\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" \n"], "the story is empty"),
        (["caf\udce9"], "not UTF-8"),
        (["It rained.", "--best-of", "0"], "at least 1"),
        (["It rained.", "--writer", "nowhere"], "unknown writer 'nowhere'"),
    ],
)
def test_bad_input_is_one_clear_line(arguments, cause, capsys):
    assert main(["end", *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_generate_lets_the_judge_choose(tiny_models, tiny_judge, capsys):
    stories, fits = clseg.read_stories(SAMPLE / "roc_val.csv"), []
    command = ["generate", str(tiny_models / "gpt2"), str(SAMPLE / "roc_val.csv"), "-p", "max_new_tokens", "6"]
    for extra in [], ["--best-of", "4", "--judge", str(tiny_judge)]:
        assert main([*command, *extra]) == 0
        endings = [json.loads(line)["ending"] for line in capsys.readouterr().out.splitlines()]
        fits.append(torch.tensor(clseg.judge(stories, endings, tiny_judge)))
    assert (fits[1] > fits[0] - 0.1).all() and fits[1].mean() > fits[0].mean()


def test_without_the_judges_model_the_verifier_still_chooses(tiny_models, capsys, monkeypatch):
    def absent(name):
        raise NotFetched("not cached")

    command = ["generate", str(tiny_models / "gpt2"), str(SAMPLE / "roc_val.csv"), "-p", "max_new_tokens", "6"]
    command += ["--best-of", "3"]
    monkeypatch.setattr("clseg.evaluation.judge.Judge.load", absent)
    monkeypatch.setattr(clseg.settings.SETTINGS["verifier_model"], "default", str(tiny_models / "verifier"))
    assert main([*command, "--verifier", str(tiny_models / "verifier")]) == 0
    named = capsys.readouterr().out
    assert main(command) == 0
    printed = capsys.readouterr()
    assert printed.out == named and "the NLI verifier chooses" in printed.err
    assert main([*command, "--judge", "large"]) == 2


def test_the_shipped_adapter_is_small_and_pinned():
    folder = ROOT / "data" / "writer"
    assert (folder / "adapter_model.safetensors").stat().st_size < 10e6
    assert len(json.loads((folder / "writer.json").read_text())["revision"]) == 40
