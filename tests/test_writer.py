"""`clseg end`, and the adapter behind it."""

import io
import json
import shutil
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from conftest import ROOT, SAMPLE, breaking_objective

import clseg
from clseg.cli import main
from clseg.data.corpora import downloads
from clseg.data.story import CAKE
from clseg.data.tables import clean
from clseg.engine import models
from clseg.engine.decoding import save_decoding
from clseg.engine.scoring import log_likelihoods
from clseg.method.generators import best_of_n
from clseg.method.writer import judge_for, load_writer, writer_examples
from clseg.method.writer_training import teachers_endings, teachers_stories, train_writer
from clseg.reward.judge import Judge, save_judge
from clseg.reward.training import TrainableHead
from clseg.settings import Decoding


def loaded(writer):
    generator = load_writer(writer)
    return generator.model, generator.tokenizer


@pytest.fixture(scope="module")
def writer(stories, teacher, tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("writer")
    train_writer(stories, folder, str(tiny_models / "gpt2"), teacher)
    return folder


def test_a_teacher_of_other_stories_is_refused(stories, tmp_path):
    with pytest.raises(clseg.InputError, match="roc_train.csv: 3 of its stories are not among those given"):
        train_writer(stories, tmp_path, most=5)


@pytest.mark.parametrize(("layer", "shares"), [(1, True), (2, False)])
def test_a_judge_shares_only_untouched_layers(layer, shares, writer, stories, tmp_path):
    generator = load_writer(writer)
    assert generator.untouched.layers == (1,)
    torch.manual_seed(0)
    save_judge(tmp_path, replace(generator.untouched, layers=(layer,)), TrainableHead(1, 16).frozen(), {})
    judge = Judge.load(tmp_path)
    loads = []
    read = judge.states.read
    judge = replace(judge, states=replace(judge.states, read=lambda asked: loads.append(1) or read(asked)))
    found = best_of_n(generator, stories[:9], 3, judge, Decoding(max_new_tokens=8, decode_batch=12))
    assert bool(loads) != shares
    greedy = clseg.generate(*loaded(writer), stories[:9], max_new_tokens=8)
    assert [own[0].text for own in found] == [*map(clean, greedy)]
    for story, own in zip(stories, found, strict=False):
        fits = clseg.judge([story] * len(own), [each.text for each in own], tmp_path)
        assert [each.reward for each in own] == pytest.approx(fits, abs=0.02)


def test_the_saved_adapter_has_learnt_and_loads_as_any_model(writer, tiny, stories):
    before, after, plain = (
        torch.tensor(log_likelihoods(*model, stories)) for model in (tiny, loaded(writer), clseg.load_model(writer))
    )
    assert after.mean() > before.mean() and torch.allclose(after, plain)
    assert {path.name for path in writer.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "writer.json",
    }


def test_training_goes_on_after_a_break(writer, stories, teacher, tiny_models, tmp_path, monkeypatch):
    breaking, calls = breaking_objective(at_call=8)
    monkeypatch.setattr(
        "clseg.method.writer_training.train", partial(clseg.train, objective=breaking, checkpoint_seconds=0)
    )
    again = partial(train_writer, stories, tmp_path, str(tiny_models / "gpt2"), teacher)
    with pytest.raises(KeyboardInterrupt):
        again()
    again()
    assert len(calls) == 8 + 5  # of 12 steps
    assert (tmp_path / "adapter_model.safetensors").read_bytes() == (writer / "adapter_model.safetensors").read_bytes()
    with pytest.raises(clseg.InputError, match="never overwritten"):
        again()


def test_the_ending_is_the_candidate_that_fits_best(writer, tiny_judge, capsys, monkeypatch):
    options = ["--writer", str(writer), "--judge", str(tiny_judge), "--best-of", "5"]
    assert main(["end", CAKE.prompt, *options, "--candidates"]) == 0
    texts = [line[5:] for line in capsys.readouterr().out.splitlines()]
    fits = clseg.judge([CAKE] * 5, texts, tiny_judge)
    assert fits == sorted(fits, reverse=True) and fits[0] > fits[-1]
    greedy = " ".join(clseg.generate(*loaded(writer), [CAKE])[0].split())
    assert greedy in texts and clseg.end(CAKE.prompt, 1, writer=writer, judge="not needed") == greedy
    piped = "\ufeff" + "\r\n".join(CAKE.context) + "\r\n"
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(piped.encode())))
    assert main(["end", "-", *options]) == 0 and capsys.readouterr().out == texts[0] + "\n"


def test_a_writer_is_loaded_once_however_it_is_named(writer):
    assert load_writer(writer) is load_writer(str(writer)) is load_writer(folder=writer, int8=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" \n"], "the story is empty"),
        (["caf\udce9"], "not UTF-8"),
        (["It rained.", "--best-of", "0"], "at least 1"),
        (["It rained.", "--best-of", "1.5"], "not a whole number"),
        (["--candidate"], "unknown option"),
        (["stroy.txt"], "stroy.txt: no such file"),
        (["my stroy.txt"], "no such file"),
        (["stories/first"], "no such file"),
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


def test_generate_lets_a_verifier_choose(tiny_models, capsys):
    from clseg.method.extras import verified_likelihood

    command = ["generate", str(tiny_models / "gpt2"), str(SAMPLE / "roc_val.csv"), "-p", "max_new_tokens", "6"]
    assert main([*command, "--best-of", "3", "--verifier", str(tiny_models / "verifier")]) == 0
    chosen = [json.loads(line)["ending"] for line in capsys.readouterr().out.splitlines()]
    model = clseg.load_model(tiny_models / "gpt2")
    reward = verified_likelihood(*model, str(tiny_models / "verifier"))
    assert chosen == clseg.generate(*model, SAMPLE / "roc_val.csv", best_of=3, reward=reward, max_new_tokens=6)


@pytest.mark.parametrize("command", ["generate {model} {file} --best-of 3", "judge {file}", "end Rain."])
def test_offline_the_advice_fetches_the_large_model(command, tiny_models, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))  # which has no quantised model
    with downloads(False):
        assert main(command.format(model=tiny_models / "gpt2", file=SAMPLE / "roc_val.csv").split()) == 2
    out, err = capsys.readouterr()
    assert (
        out == ""
        and "clseg fetch" in err
        and err.endswith(f"-p judge_model {'second' if 'end' in command else 'large'}\n")
    )


@pytest.mark.parametrize("seed", ["0", "3"])
@pytest.mark.parametrize("as_writer", [True, False])
def test_generate_and_end_have_the_same_candidates(seed, as_writer, writer, tiny_judge, tmp_path, capsys):
    model = shutil.copytree(writer, tmp_path / "model")
    if not as_writer:
        (model / "writer.json").unlink()
    (tmp_path / "stories.csv").write_text(f"id,context\n7,It rained.\n8,{CAKE.prompt}\n")
    options = ["--best-of", "4", "--candidates", "--judge", str(tiny_judge)]
    assert main(["end", CAKE.prompt, "--writer", str(writer), "--seed", seed, *options]) == 0
    typed = [line[5:] for line in capsys.readouterr().out.splitlines()]
    assert main(["generate", str(model), str(tmp_path / "stories.csv"), "-p", "seed", seed, *options]) == 0
    row = json.loads(capsys.readouterr().out.splitlines()[1])
    assert len(typed) == 4 and {each["ending"] for each in row["candidates"]} == set(typed)
    python = clseg.generate(*clseg.load_model(model), [CAKE], best_of=4, reward=tiny_judge, seed=int(seed))
    assert [row["ending"]] == python == typed[:1]


def test_generate_decodes_as_the_models_run_did(tiny, tmp_path, capsys):
    model, tokenizer = tiny
    run = {"decoding": "nucleus", "stop": "line", "max_new_tokens": 5, "seed": 7}
    right = clseg.generate(model, tokenizer, SAMPLE / "roc_val.csv", **run)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    save_decoding(tmp_path, tokenizer, Decoding(**run))
    assert main(["generate", str(tmp_path), str(SAMPLE / "roc_val.csv")]) == 0
    assert [json.loads(line)["ending"] for line in capsys.readouterr().out.splitlines()] == right


@pytest.mark.parametrize(
    "name, content",
    [
        ("story.txt", "\n".join(CAKE.context).encode()),
        ("my story", CAKE.prompt.encode("utf-16")),
        ("story.csv", f"context\n{CAKE.prompt}".encode()),
    ],
)
def test_end_reads_a_file(name, content, writer, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    assert main(["end", name, "--writer", str(writer), "--best-of", "1"]) == 0
    assert capsys.readouterr().out == clseg.end(CAKE.prompt, 1, writer=writer) + "\n"
    assert clseg.end(name, 1, writer=writer) != clseg.end(CAKE.prompt, 1, writer=writer)


@pytest.mark.parametrize("gap", ["\n", "\n\n", "\n---\n"])
def test_end_prints_each_story_of_a_file_before_it_starts_the_next(gap, writer, tmp_path, monkeypatch, capsys):
    texts = [CAKE.prompt, "It rained all day. We were bored."]
    (tmp_path / "two.txt").write_text(gap.join(texts))
    right = [clseg.end(text, 1, writer=writer) + "\n" for text in texts]
    printed = []
    end = clseg.end
    monkeypatch.setattr(
        "clseg.method.writer.end", lambda *a, **k: printed.append(capsys.readouterr().out) or end(*a, **k)
    )
    assert main(["end", str(tmp_path / "two.txt"), "--writer", str(writer), "--best-of", "1"]) == 0
    assert [*printed, capsys.readouterr().out] == ["", *right]


def test_a_writer_that_is_trained_again_is_loaded_again(writer, stories, teacher, tiny_models, tmp_path):
    folder = shutil.copytree(writer, tmp_path / "writer")
    before = log_likelihoods(*loaded(folder), stories[:2])
    shutil.rmtree(folder)
    train_writer(stories, folder, str(tiny_models / "gpt2"), teacher, most=4)
    assert log_likelihoods(*loaded(folder), stories[:2]) == log_likelihoods(*clseg.load_model(folder), stories[:2])
    assert log_likelihoods(*loaded(folder), stories[:2]) != before


def test_on_a_gpu_the_writer_halves_and_is_refused_if_that_does_not_fit(writer, tiny, tmp_path, monkeypatch, capsys):
    """The GPU is stood in for by its free memory."""
    torch.manual_seed(0)
    save_judge(tmp_path, load_writer(writer).untouched, TrainableHead(1, 16).frozen(), {})
    for bytes_a_weight, status in (99, 0), (3, 0), (1, 2):
        monkeypatch.setattr(models, "free_memory", lambda _, n=bytes_a_weight: n * tiny[0].num_parameters())
        folder = shutil.copytree(writer, tmp_path / f"writer{bytes_a_weight}")
        assert main(["end", CAKE.prompt, "--writer", str(folder), "--judge", str(tmp_path)]) == status
        out, err = capsys.readouterr()
        assert "GB free" in err if status else out and load_writer(folder).model.dtype == torch.bfloat16


def test_writer_train_loses_no_sentence_of_unfinished_stories(tiny_models, tmp_path, monkeypatch, capsys):
    trained = []
    monkeypatch.setattr(
        "clseg.method.writer_training.train",
        lambda *given, train=clseg.train, **options: trained.extend(given[2]) or train(*given, **options),
    )
    (tmp_path / "stories.csv").write_text(f"id,text\n1,{CAKE.prompt}\n2,It rained. We were bored.\n")
    (tmp_path / "teacher.csv").write_text("id,ending\n1.0,She left.\n2.0,We slept.\n")
    command = ["writer-train", "--model", str(tiny_models / "gpt2"), "--teacher", str(tmp_path / "teacher.csv")]
    command += ["--stories", str(tmp_path / "stories.csv")]
    assert main([*command, str(tmp_path / "out")]) == 2 and "--contexts-only" in capsys.readouterr().err
    for number, (options, context) in enumerate(
        [
            (["--contexts-only"], CAKE.context),
            (["--columns", "context=text"], CAKE.context),
            (["--no-contexts-only"], CAKE.context[:-1]),
        ]
    ):
        trained.clear()
        assert main([*command, str(tmp_path / f"out{number}"), *options]) == 0
        assert [story.id for story in trained] == ["1", "2"] and trained[0].context == context


@pytest.mark.parametrize(
    "table, sentences",
    [
        ("context\nOne day. Two days. Three days.", 3),
        ("context,ending\nOne day. Two days.,Three days.", 2),
        ("story,ending\nOne day. Two days. Three days.,Three days.", 2),
        ("sentence1,sentence2,sentence3,sentence4,sentence5\nA b.,C d.,E f.,G h.,I j.", 4),
        ("text\nOne day. Two days.\nOne day.", 2),
        ("sentence1,sentence2,sentence3,sentence4\nA b.,C d.,E f.,G h.", None),
    ],
)
def test_a_file_may_say_where_its_contexts_stop(table, sentences, tmp_path):
    (tmp_path / "stories.csv").write_text(table)
    if sentences:
        assert len(teachers_stories(str(tmp_path / "stories.csv"))[0].context) == sentences
    else:
        with pytest.raises(clseg.InputError, match="does not say whether"):
            teachers_stories(str(tmp_path / "stories.csv"))


def test_the_stored_writer_gives_its_recorded_candidates(monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "format1")
    recorded = json.loads((ROOT / "tests/format1/judge-and-writer.json").read_text())
    story = replace(CAKE, id="typed")  # the id seeds the samples, and these were recorded under this one
    (written,) = load_writer("writer")([story], 4, Decoding(temperature=0.8))
    endings = [clean(text) for text in written]
    fits = dict(zip(endings, clseg.judge([story] * 4, endings, "judge"), strict=True))
    assert fits == pytest.approx(recorded["candidates"], abs=0.05)
    assert max(fits, key=fits.get) == recorded["ending"]
    # `end` seeds by the story's text, so it shares only the greedy candidate.
    assert clseg.end(CAKE.prompt, 1, writer="writer") == next(iter(recorded["candidates"]))


def test_the_shipped_adapter_is_small_and_pinned():
    folder = ROOT / "data" / "writer"
    assert (folder / "adapter_model.safetensors").stat().st_size < 10e6
    assert judge_for(None) == "second" and writer_examples() == (ROOT / "data/teacher/examples.txt").read_text()
    assert len(json.loads((folder / "writer.json").read_text())["revision"]) == 40


def test_the_shipped_teacher_alternates_styles_and_its_edits_become_negatives():
    ids = [json.loads(line)["id"] for line in (ROOT / "data/teacher/endings.jsonl").read_text().splitlines()]
    taught = teachers_endings([replace(CAKE, id=id) for id in dict.fromkeys(ids)], most=320)
    assert [story.id.startswith("taught-") for story in taught] == [False, True] * 160
    for story, endings in taught.items():
        (wrong,) = story.negatives.values()
        assert len(endings) > 1 and wrong not in endings


def test_two_rounds_train_against_judged_samples_and_resume(
    stories, teacher, tiny_models, tiny_judge, tmp_path, monkeypatch
):
    calls = []

    def noting(model, tokenizer, given, **options):
        calls.append((given, options))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return clseg.train(model, tokenizer, given, **options)

    def adapter(name, **changes):
        options = {"most": 16, "judge": str(tiny_judge)} | changes
        train_writer(stories, tmp_path / name, str(tiny_models / "gpt2"), teacher, **options)
        assert len(list((tmp_path / name).iterdir())) == 3
        return (tmp_path / name / "adapter_model.safetensors").read_bytes()

    monkeypatch.setattr("clseg.method.writer_training.train", noting)
    whole = adapter("whole")
    (first, _), (second, options) = calls
    assert [story.id for story in first + second] == [story.id for story in stories[:16]]
    assert options["objective"] == "anchored_dpo" and not any(story.negatives for story in first)
    rejected = [(story, text) for story in second for text in story.negatives.values()]
    assert rejected and max(clseg.judge(*zip(*rejected, strict=True), tiny_judge)) < 60.1
    with pytest.raises(KeyboardInterrupt):
        adapter("broken")
    with pytest.raises(clseg.InputError, match="was begun with another"):
        adapter("broken", most=12)
    assert adapter("broken") == whole and len(calls) == 5
    assert adapter("control", alpha=0) != whole
    assert calls[-1][1]["positives"] == options["positives"] and not any(story.negatives for story in calls[-1][0])
