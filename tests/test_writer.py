"""`clseg end`, and the adapter behind it."""

import io
import json
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, SAMPLE, breaking_objective

import clseg
from clseg.cli import main
from clseg.data.story import CAKE
from clseg.data.tables import clean
from clseg.engine import overhearing
from clseg.engine.decoding import Rule, write_endings
from clseg.engine.loading import NotFetched
from clseg.engine.matmul import Int8Layer
from clseg.engine.packing import encode
from clseg.engine.scoring import can_pack, log_likelihoods
from clseg.engine.states import ending_states
from clseg.method.writer import candidates, load_writer
from clseg.method.writer_training import train_writer
from clseg.reward.judge import Head, save_judge
from clseg.settings import Decoding


@pytest.fixture(scope="module")
def writer(stories, teacher, tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    train_writer(stories, folder, str(tiny_models / "gpt2"), teacher)
    return folder


def test_a_teacher_of_other_stories_is_refused(stories, tmp_path):
    with pytest.raises(clseg.InputError, match="roc_train.csv: 5 of its stories are not among those given"):
        train_writer(stories, tmp_path, most=5)


@pytest.mark.parametrize(("layer", "overhears"), [(1, True), (2, False)])
def test_a_judge_overhears_only_untouched_layers(layer, overhears, writer, stories, tmp_path, monkeypatch):
    ready, reread = load_writer(writer), []
    assert ready.untouched.layers == (1,)
    torch.manual_seed(0)
    save_judge(tmp_path, replace(ready.untouched, layers=(layer,)), Head(1, ready.model.config.hidden_size), {})
    recall = overhearing.Overheard._recalled
    monkeypatch.setattr(overhearing.Overheard, "_recalled", lambda *given: reread.append(recall(*given)) or reread[-1])
    found = candidates(ready, stories[:9], 3, tmp_path, max_new_tokens=8, decode_batch=12)
    assert bool(reread) == overhears
    assert [own[0].ending for own in found] == [*map(clean, clseg.generate(*ready[:2], stories[:9], max_new_tokens=8))]
    for story, own in zip(stories, found, strict=False):
        fits = clseg.judge([story] * len(own), [each.ending for each in own], tmp_path)
        assert [each.fit for each in own] == pytest.approx(fits, abs=0.02)


def test_overheard_states_are_those_of_a_second_reading(tiny, stories):
    (model, tokenizer), some = tiny, stories[:20]
    overheard, written = overhearing.Overheard(model, [1, 2]), []

    def dictated(logits, seen, draws, config):
        """Each row writes its story's gold ending, so that rows finish at different steps."""
        texts = tokenizer.batch_decode(seen)
        own = [next(each for s, each in zip(some, encoded, strict=True) if s.prompt in text) for text in texts]
        written.append(len(seen))
        return torch.tensor([each.endings[0][len(written) - 1] for each in own])

    encoded = encode(tokenizer, some, 256)
    with overheard.during(Rule(dictated)) as rule:
        write_endings(model, tokenizer, some, Decoding(max_new_tokens=60, stop="eos"), rule)
    assert len(set(written)) > 3
    assert all(overheard._recalled(each.context, each.endings[0]) is not None for each in encoded)
    asked = [replace(each, endings=[encoded[n - 1].endings[0], each.endings[0]]) for n, each in enumerate(encoded)]
    for ours, right in zip(overheard.states(asked), ending_states(model, asked, [1, 2]), strict=True):
        assert torch.allclose(torch.cat(ours), torch.cat(right), atol=0.01)


def test_the_saved_adapter_has_learnt_and_loads_as_any_model(writer, tiny, stories):
    before, after, plain = (
        torch.tensor(log_likelihoods(*model, stories))
        for model in (tiny, load_writer(writer)[:2], clseg.load_model(writer))
    )
    assert after.mean() > before.mean() and torch.allclose(after, plain)
    assert {path.name for path in writer.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "writer.json",
    }


def test_training_goes_on_after_a_break(writer, stories, teacher, tiny_models, tmp_path, monkeypatch):
    breaking, calls = breaking_objective(at_call=30)
    monkeypatch.setattr(
        "clseg.method.writer_training.train", partial(clseg.train, objective=breaking, checkpoint_seconds=0)
    )
    again = partial(train_writer, stories, tmp_path, str(tiny_models / "gpt2"), teacher)
    with pytest.raises(KeyboardInterrupt):
        again()
    again()
    assert len(calls) == 30 + 20
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == (writer / "adapter_model.safetensors").read_bytes()
    with pytest.raises(clseg.InputError, match="never overwritten"):
        again()


def test_the_ending_is_the_candidate_that_fits_best(writer, tiny_judge, capsys, monkeypatch):
    options = ["--writer", str(writer), "--judge", str(tiny_judge), "--best-of", "5"]
    assert main(["end", CAKE.prompt, *options, "--candidates"]) == 0
    texts = [line[5:] for line in capsys.readouterr().out.splitlines()]
    fits = clseg.judge([CAKE] * 5, texts, tiny_judge)
    assert fits == sorted(fits, reverse=True) and fits[0] > fits[-1]
    greedy = " ".join(clseg.generate(*load_writer(writer)[:2], [CAKE])[0].split())
    assert greedy in texts and clseg.end(CAKE.prompt, 1, writer=writer, judge="not needed") == greedy
    piped = "\ufeff" + "\r\n".join(CAKE.context) + "\r\n"
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(piped.encode())))
    assert main(["end", "-", *options]) == 0 and capsys.readouterr().out == texts[0] + "\n"


def test_a_writer_is_loaded_once_however_it_is_named(writer):
    assert load_writer(writer) is load_writer(str(writer)) is load_writer(folder=writer, int8=False)


def test_packing_is_probed_before_the_weights_are_rounded(writer, monkeypatch):
    load_writer(writer)  # so that the rounded one is loaded afresh
    monkeypatch.setattr(Int8Layer, "forward", lambda *given: pytest.fail("the probe met rounded weights"))
    assert can_pack(load_writer(writer, int8=True).model)


def test_eight_bit_weights_stay_close(writer, tiny_judge, stories, capsys, monkeypatch):
    exact, rounded = (torch.tensor(log_likelihoods(*load_writer(writer, int8)[:2], stories)) for int8 in (False, True))
    assert torch.allclose(exact, rounded, rtol=0.01) and not torch.equal(exact, rounded)
    calls, forward = [], Int8Layer.forward
    monkeypatch.setattr(Int8Layer, "forward", lambda *given: calls.append(1) or forward(*given))
    command = ["end", CAKE.prompt, "--writer", str(writer), "--judge", str(tiny_judge)]
    for extra in [], ["--int8"], ["--int8", "--candidates"]:
        calls.clear()
        assert main([*command, *extra]) == 0 and capsys.readouterr().out.strip()
        assert bool(calls) == bool(extra)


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


@pytest.mark.parametrize("adapted", [True, False])
def test_generate_shows_its_candidates(adapted, writer, tiny_models, tiny_judge, capsys):
    command = ["generate", str(writer if adapted else tiny_models / "gpt2"), str(SAMPLE / "roc_val.csv")]
    command += ["-p", "max_new_tokens", "6"]
    assert main(command) == 0
    greedy = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert main([*command, "--best-of", "3", "--candidates", "--judge", str(tiny_judge)]) == 0
    for plain, row in zip(greedy, map(json.loads, capsys.readouterr().out.splitlines()), strict=True):
        fits = {each["ending"]: each["fit"] for each in row["candidates"]}
        assert (row["id"], clean([*fits][0])) == (plain["id"], clean(plain["ending"]))
        assert fits[row["ending"]] == max(fits.values())
    assert main([*command, "--candidates", "--verifier", "any"]) == 2


def test_without_the_judges_model_the_verifier_still_chooses(tiny_models, capsys, monkeypatch):
    def absent(name):
        raise NotFetched("not cached")

    command = ["generate", str(tiny_models / "gpt2"), str(SAMPLE / "roc_val.csv"), "-p", "max_new_tokens", "6"]
    command += ["--best-of", "3"]
    monkeypatch.setattr("clseg.reward.judge.Judge.load", absent)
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
