"""The judge: its shipped heads, training one's own, and its place in a run."""

import json
import os
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import ROOT, SAMPLE, flags

import clseg
from clseg.cli import main
from clseg.data.corpora import HeldOut
from clseg.data.readers import read_cloze
from clseg.data.story import CAKE, fingerprint
from clseg.engine import classifiers, models, states
from clseg.evaluation.checks import choice, correlation, crossing
from clseg.evaluation.significance import compare
from clseg.experiment.data import Data
from clseg.experiment.presets import load_settings
from clseg.notebook import Experiment
from clseg.report.runs import cautions
from clseg.report.study import make_study
from clseg.reward.judge import FAULTS, SHIPPED, Judge, load_head, read_card
from clseg.reward.ratings import PEOPLE, read_labels, read_rated
from clseg.reward.training import new_card

QUIZ = read_cloze(SAMPLE / "sct_1.0_test.csv") + read_cloze(SAMPLE / "sct_1.0_val.csv")


@pytest.mark.slow
def test_the_small_judge_puts_gold_endings_above_traps():
    traps = {
        "wrong": [story.negatives["wrong"] for story in QUIZ],
        "copied": [story.context[1] for story in QUIZ],
        "bland": ["He was happy."] * len(QUIZ),
        "another story's": [story.ending for story in QUIZ[1:] + QUIZ[:1]],
    }
    fits = clseg.judge(QUIZ * 5, [story.ending for story in QUIZ] + sum(traps.values(), []), "small")
    assert all(0 <= fit <= 100 for fit in fits)
    for number, name in enumerate(traps, 1):
        assert sum(map(float.__gt__, fits[:32], fits[32 * number :])) >= 26, name


@pytest.mark.slow
@pytest.mark.parametrize("size", SHIPPED)
def test_a_shipped_head_fits_its_pinned_model(size):
    card = read_card(size)
    config = json.loads((card.files(weights=False) / "config.json").read_text())
    assert len(card.revision) == 40 and max(card.layers) < config["num_hidden_layers"]
    assert load_head(size).faults == FAULTS and load_head(size).shape == (len(card.layers), config["hidden_size"])


def test_a_score_does_not_depend_on_what_else_is_judged(tiny_judge, stories):
    asked = [(story, text) for story in stories[:9] for text in (story.ending, story.context[0], stories[0].ending)]
    alone = [clseg.judge([story], [text], tiny_judge)[0] for story, text in asked]
    assert clseg.judge(*zip(*asked, strict=True), tiny_judge) == pytest.approx(alone, abs=0.1) and len({*alone}) > 20


def test_odd_endings(tiny_judge):
    long = replace(CAKE, context=CAKE.context * 50)
    with pytest.warns(UserWarning, match="cut the oldest"):
        fits = clseg.judge([CAKE, CAKE, CAKE, long], ["", " … ", "x", CAKE.ending], tiny_judge)
    assert fits[:2] == [0, 0] and all(fits[2:]) and clseg.judge([], model=tiny_judge) == []
    for endings, message in (None, "has no ending to judge"), ("One.", "give a list"), (["a", "b"], "has 2 endings"):
        with pytest.raises(clseg.InputError, match=message):
            clseg.judge([replace(CAKE, ending="")], endings, tiny_judge)


def test_the_command(tiny_judge, tmp_path, capsys):
    stories, file = clseg.read_stories(SAMPLE / "roc_val.csv"), str(SAMPLE / "roc_val.csv")
    (tmp_path / "mine.txt").write_text("One.\nTwo.\nThree.\nFour.\n")
    for options, endings in (
        ([], None),
        (["--endings", str(tmp_path / "mine.txt")], ["One.", "Two.", "Three.", "Four."]),
    ):
        assert main(["judge", file, "--model", str(tiny_judge), *options]) == 0
        rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert [row["id"] for row in rows] == [story.id for story in stories]
        assert [row["fit"] for row in rows] == pytest.approx(clseg.judge(stories, endings, tiny_judge), abs=0.1)
        assert all(row["fit"] == pytest.approx(50 + (row["good"] - row["wrong"]) / 2, abs=0.11) for row in rows)


def test_the_shell_and_python_give_one_fit_where_bfloat16_is_fast(tiny_judge, monkeypatch, capsys):
    monkeypatch.setattr(models, "has_bfloat16", lambda model: True)
    stories = clseg.read_stories(SAMPLE / "roc_train.csv")
    assert main(["judge", str(SAMPLE / "roc_train.csv"), "--model", str(tiny_judge)]) == 0
    printed = [json.loads(line)["fit"] for line in capsys.readouterr().out.splitlines()]
    assert printed == [round(fit, 1) for fit in clseg.judge(stories, model=tiny_judge)]
    rounded = Judge.load(tiny_judge, bf16=True)(stories, [story.ending for story in stories])
    assert printed != [round(fit, 1) for fit in rounded]


def test_cached_states_are_kept_apart_by_precision_and_marked_when_used(tiny_judge, tmp_path):
    exact, rounded = (Judge.load(tiny_judge, bf16=bf16, cache_dir=tmp_path, keep=True) for bf16 in (False, True))
    fits = exact([CAKE], [CAKE.ending])
    (folder,) = tmp_path.glob("states/" + "[0-9a-f]" * 16)
    assert folder == exact.states.folder != rounded.states.folder
    os.utime(folder, (0, 0))
    assert exact([CAKE], [CAKE.ending]) == fits and folder.stat().st_mtime > 0
    next(folder.iterdir()).write_text("cut")
    assert exact([CAKE], [CAKE.ending]) == fits


def test_a_judges_layers_are_the_texts_and_not_a_vision_towers(tiny, tmp_path):
    _, tokenizer = tiny
    size = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = size | {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": len(tokenizer)}
    vision = size | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (found,) = new_card(str(tmp_path), [2]).states().batches([CAKE], [CAKE.ending])
    (encoded,) = classifiers.encode(tokenizer, [CAKE], 256)
    plain = model(torch.tensor([encoded.context + encoded.endings[0][:-1]]), output_hidden_states=True).hidden_states
    right = torch.nn.functional.rms_norm(plain[2][0, len(encoded.context) :], [16])
    assert torch.allclose(torch.tensor(found[CAKE.prompt, CAKE.ending][:, 0]).float(), right, atol=0.01)


def test_the_stored_judge_gives_its_recorded_fits(monkeypatch):
    monkeypatch.chdir(ROOT / "tests" / "format1")
    fits = json.loads((ROOT / "tests/format1/judge-and-writer.json").read_text())["fits"]
    assert clseg.judge([CAKE] * len(fits), list(fits), "judge") == pytest.approx(list(fits.values()), abs=0.05)


def test_stored_states_open_but_are_not_taken_for_float32(stories, tmp_path, monkeypatch):
    """Their folder does not say in which precision they were computed."""
    monkeypatch.chdir(ROOT / "tests" / "format1")
    cache = shutil.copytree("judge-cache", tmp_path / "cache")
    (folder,) = cache.glob("states/*")
    judge = Judge.load("judge", cache_dir=cache, keep=True)
    assert judge.states.folder != folder
    stored = replace(judge, states=states.StateCache(lambda _: pytest.fail("read"), folder))
    asked = stories[:20], [story.ending for story in stories[:20]]
    assert stored(*asked) == pytest.approx(judge(*asked), abs=0.05)


def test_a_damaged_judge_or_a_changed_model_is_refused(tiny_judge, tiny_models, tmp_path):
    folder, model = (
        shutil.copytree(tiny_judge, tmp_path / "judge"),
        shutil.copytree(tiny_models / "gpt2", tmp_path / "m"),
    )
    card = folder / "judge.json"
    card.write_text(card.read_text().replace(str(tiny_models / "gpt2"), str(model)))
    assert Judge.load(folder)
    for path, text, message in [
        (model / "notes.json", "{}", "has changed since"),
        (card, '{"format": 3}', "has format 3"),
        (card, '{"format": 1}', "not the card of a judge"),
        (folder / "head.safetensors", "cut", "head.safetensors: damaged"),
    ]:
        path.write_text(text)
        with pytest.raises(clseg.InputError, match=message):
            Judge.load(folder)
    with pytest.raises(clseg.InputError, match="choose large, small, second"):
        Judge.load("medium")


def training(folder, tiny_judge, *options):
    options = ["--like", tiny_judge, "--cache-dir", folder / "cache", *options]
    return main(["judge-train", str(folder / "judge"), *map(str, options)])


def test_a_head_learns_a_users_own_taste(tiny_judge, stories, tmp_path, capsys, monkeypatch):
    """The ratings are SYNTHETIC: this user likes exclamations."""
    rows = [f'"{s.prompt}";"{s.ending[:-1]}{mark}";{stars}' for s in stories for mark, stars in ("!5", ".1")]
    (tmp_path / "mine.csv").write_text("\n".join(["context;ending;rating", *rows]))
    options = "--ratings", tmp_path / "mine.csv", "--scale", 1, 5
    assert (
        training(tmp_path, tiny_judge, *options) == 0 and json.loads(capsys.readouterr().out)["val"]["spearman"] > 0.8
    )
    loud, quiet = clseg.judge([CAKE] * 2, ["We went home!", "We went home."], tmp_path / "judge")
    assert loud > 70 > 30 > quiet
    assert training(tmp_path, tiny_judge, *options) == 2 and "never overwritten" in capsys.readouterr().err
    head = (tmp_path / "judge").rename(tmp_path / "first") / "head.safetensors"
    monkeypatch.setattr("clseg.engine.models.load_causal", lambda *_: pytest.fail("loaded"))  # the states are cached
    assert training(tmp_path, tiny_judge, *options) == 0
    assert (tmp_path / "judge" / "head.safetensors").read_bytes() == head.read_bytes()


def test_ratings_of_0_and_1_need_their_scale_and_states_go_to_the_one_cache(
    tiny_judge, stories, tmp_path, monkeypatch, capsys
):
    """The ratings are SYNTHETIC."""
    monkeypatch.setenv("HOME", str(tmp_path))
    rows = [f'"{story.prompt}",{rated}' for story in stories for rated in ("Hooray!,1", "Alas.,0")]
    (tmp_path / "mine.csv").write_text("\n".join(["context,ending,rating", *rows]))
    command = ["judge-train", "~/judge", "--like", str(tiny_judge), "--ratings", str(tmp_path / "mine.csv")]
    assert main(command) == 2 and "--scale 0 1" in capsys.readouterr().err
    assert main([*command, "--scale", "0", "1"]) == 0
    assert clseg.judge([CAKE], ["Hooray!"], tmp_path / "judge")[0] > 90
    assert len(list(tmp_path.glob(".cache/clseg/states/*/*.safetensors"))) == len(stories)


def test_a_head_is_fitted_to_preferences(tiny_judge, stories, tmp_path, capsys):
    """The preferences are SYNTHETIC: exclamations over statements, and those over questions."""
    rows = [
        {"prompt": s.prompt, "chosen": s.ending[:-1] + better, "rejected": s.ending[:-1] + worse}
        for s in stories
        for better, worse in ("!.", ".?")
    ]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert training(tmp_path, tiny_judge, "--preferences", tmp_path / "mine.jsonl") == 0
    found = json.loads(capsys.readouterr().out)["val"]
    assert found["pair_accuracy"] > 0.9 and found["spearman"] is None
    loud, plain, unsure = clseg.judge([CAKE] * 3, [f"We went home{mark}" for mark in "!.?"], tmp_path / "judge")
    assert loud > plain > unsure and loud > 50 > unsure


@pytest.mark.parametrize(
    "text, message",
    [
        ("prompt,chosen,rejected\nIt rained.,We left.,We left.", "line 2: the chosen ending is also the rejected one"),
        ("prompt,chosen,rejected\nIt rained.,We left.,We ran.\nIt shone.,We sat.,", "line 3: a preference needs"),
        ("prompt,chosen\nIt rained.,We left.", "line 2: a preference needs"),
    ],
)
def test_bad_preferences_are_named(tiny_judge, tmp_path, capsys, text, message):
    (tmp_path / "mine.csv").write_text(text)
    assert training(tmp_path, tiny_judge, "--preferences", tmp_path / "mine.csv") == 2
    assert message in capsys.readouterr().err


def test_a_head_is_fitted_to_a_studys_sheets(tiny_judge, stories, tmp_path):
    endings = {"a": {s.id: "Hooray!" for s in stories}, "b": {s.id: "Alas." for s in stories}}
    key, sheet = make_study(stories, endings, tmp_path / "study", 40, raters=1), tmp_path / "study/raters/rater1.csv"
    sheet.write_text(sheet.read_text("utf-8-sig").replace("!,,,,,,", "!,3,3,3,3,3,").replace(",,,,,,", ",0,0,0,0,0,"))
    assert training(tmp_path, tiny_judge, "--study", key, sheet) == 0
    good, bad = clseg.judge([CAKE] * 2, ["Hooray!", "Alas."], tmp_path / "judge")
    assert good > 70 > 30 > bad


@pytest.mark.parametrize(
    "rows, message",
    [
        ("A.,B.,3", "line 2: rating must be a number from 0 to 2, not '3'"),
        ("A.,B.,1\nA.,C.,nan", "line 3: rating must be"),
        ("A.,,1", "line 2: the context or the ending is empty"),
        ("A.,B.,1\nC.,D.,2", "at least 20 stories"),
        ("\n".join(f"Story {n}.,B.,1" for n in range(30)), "all the same"),
    ],
)
def test_bad_ratings_are_named(tiny_judge, tmp_path, capsys, rows, message):
    (tmp_path / "mine.csv").write_text("context,ending,rating\n" + rows)
    assert training(tmp_path, tiny_judge, "--ratings", tmp_path / "mine.csv", "--scale", 0, 2) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "judge").exists()


def test_a_scale_may_run_downwards_and_have_decimal_commas(tmp_path):
    (tmp_path / "mine.csv").write_text("context;ending;rating\nA.;B.;1\nA.;C.;4,5\nA.;D.;3E+00")
    assert [each.rating for each in read_rated(tmp_path / "mine.csv", (5, 1))] == [2, 0.25, 1]


@pytest.mark.slow
def test_the_labels_are_for_training_stories_and_hold_no_corpus_text(corpora):
    train = clseg.read_stories(corpora / "roc_train.csv")
    rated, stories = read_labels(train), {}
    second = [each for each in read_labels(train, second=True) if each.part != "test"]
    assert second and not {each.story.prompt for each in second} & {each.story.prompt for each in rated}
    rated += second
    assert len(rated) >= 25_000 and {each.rating for each in rated} == {0, 1, 2}
    assert all(each.rating == 0 and {*each.faults} <= {*FAULTS} for each in rated if each.faults)
    fresh = (ROOT / "data/labels/story_blind.txt").read_text().splitlines()
    assert not {*map(fingerprint, fresh)} & {fingerprint(each.ending) for each in rated if each.part != "test"}
    assert all(stories.setdefault(each.story, each.part) == each.part for each in rated)
    assert {each.part for each in rated if "smollm2-135m-tuned" in each.writers} == {"test"}
    assert all(each.ending == each.story.ending for each in rated if "gold" in each.writers)
    others = [
        s for name in ("roc_val", "roc_test", "sct_1.0_test") for s in clseg.read_stories(corpora / f"{name}.csv")
    ]
    others += [each.story for file, reader in PEOPLE.values() for each in reader(corpora / file)]
    assert len(HeldOut(others).remove_stories(list(stories))) == len(stories)
    sentences = {(s.id, fingerprint(text)) for s in stories for text in (*s.context, s.ending)}
    rows = map(json.loads, (ROOT / "data/labels/endings.jsonl").read_text().splitlines())
    assert not sentences & {(row["id"], fingerprint(row.get("ending", ""))) for row in rows}


def test_the_checks_arithmetic():
    def lengths(stories, endings):
        return [len(ending) for ending in endings]

    pair = [clseg.Story("a", ("x",), "xx", {"o": "y"}), clseg.Story("b", ("y",), "y", {"o": "xx"})]
    assert choice(lengths, pair)[0] == crossing(lengths, pair)[0] == 50
    assert (
        crossing(lambda stories, endings: [s.prompt in e for s, e in zip(stories, endings, strict=True)], pair)[0]
        == 100
    )
    assert (
        choice(lambda stories, endings: [s.ending == e for s, e in zip(stories, endings, strict=True)], pair)[0] == 50
    )
    assert correlation([1, 2, 3, 9], [4, 3, 2, 1])[0] == -1 and correlation([1] * 4, [1, 2, 3, 4]) is None


def test_judge_check_uses_the_sets_that_are_there(tiny_judge, tiny_models, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        "clseg.evaluation.checks.load_classifier", lambda _: models.load_classifier(tiny_models / "nli")
    )
    for name in "sct_1.0_test.csv", "pasta_crossed_pairs.jsonl":
        shutil.copy(SAMPLE / name, tmp_path)
    options = ["--model", str(tiny_judge), "--cache-dir", str(tmp_path / "cache"), "--most", "crossed pairs", "5"]
    assert main(["judge-check", str(tmp_path), *options]) == 0
    people = json.loads(capsys.readouterr().out)["people"]
    assert {name: found["n"] for name, found in people.items()} == {"Story Cloze": 12, "crossed pairs": 5}
    right = choice(Judge.load(tiny_judge), read_cloze(SAMPLE / "sct_1.0_test.csv"))
    assert people["Story Cloze"]["judge"] == pytest.approx(right) and people["crossed pairs"]["length"][0] == 50


def test_fit_leads_a_run_and_each_context_is_read_once(quick, tiny_judge, tmp_path, monkeypatch):
    read = Counter()
    encode = classifiers.encode

    def counting(tokenizer, stories, *rest):
        read.update(story.prompt for story in stories)
        return encode(tokenizer, stories, *rest)

    experiment = Experiment("sample", tmp_path / "run", **quick | {"judge_model": tiny_judge}, systems="ft,gcl")
    monkeypatch.setattr(classifiers, "encode", counting)  # only now, since the checks try the judge on one story
    experiment.report()
    run = clseg.Run(tmp_path / "run")
    assert len(read) == 24 and {*read.values()} == {1}
    assert (
        run.metrics["verdict"]["gcl"].startswith("Primary: ")
        and " fit (" in run.metrics["verdict"]["gcl"].split(")")[0]
    )
    fits = clseg.judge(run.stories, run.endings("gcl"), tiny_judge)
    assert json.loads((run.path / "scores/gcl.json").read_text())["scores"]["fit"] == pytest.approx(fits, abs=0.1)
    assert all("fit" in row for row in run.metrics["yardsticks"].values()) and "crossed" in run.systems


def test_holm_covers_the_systems_asked_for_and_the_primary_measure_apart():
    gaps = [n % 3 - 0.5 for n in range(30)]
    scores = {name: {"fit": gaps, "meteor": gaps, "cloze": gaps} for name in ("a", "b", "copy_first", "copy_last")}
    found = compare(scores | {"control": dict.fromkeys(scores["a"], [0] * 30)}, primary="meteor")
    assert [(d.measure, round(d.p_holm / d.p)) for d in found[:3]] == [("meteor", 2), ("fit", 4), ("cloze", 4)]


@pytest.mark.slow
def test_without_the_judges_model_a_run_says_so_and_finishes(quick, tiny_judge, tmp_path, capsys):
    folder = shutil.copytree(tiny_judge, tmp_path / "judge")
    stored = json.loads((folder / "judge.json").read_text())
    stored["card"] |= {"model": read_card("small").model, "revision": "0" * 40}
    (folder / "judge.json").write_text(json.dumps(stored))
    quick |= {"judge_model": folder, "download": False, "systems": "gcl", "primary": "fit"}
    Experiment("sample", tmp_path / "run", **quick).report()
    run = clseg.Run(tmp_path / "run")
    assert "goes without the judge" in capsys.readouterr().err and "fit is missing" in " ".join(cautions(run))
    assert "fit" not in run.systems and run.metrics["verdict"]["gcl"].startswith("Consistency")


def test_an_unknown_primary_measure_is_refused(quick, capsys):
    assert main(["run", "--dry-run", *flags(quick), "-p", "primary", "fitt"]) == 2
    assert "did you mean 'fit'" in capsys.readouterr().err


def test_a_crossed_pair_that_holds_a_training_story_is_left_out(tmp_path, stories):
    file = shutil.copytree(SAMPLE, tmp_path / "data") / "pasta_crossed_pairs.jsonl"
    leak = {"context_a": "New.", "ending_a": "One.", "context_b": stories[0].prompt.lower(), "ending_b": "Two."}
    file.write_text(file.read_text() + json.dumps(leak))
    data = Data(load_settings("sample", data_dir=file.parent))
    assert len(data.crossed) == 24 and data.counts["crossed pairs"]["removed as held out"] == 1
    assert all(a.negatives["other"] == b.ending for a, b in zip(data.crossed[::2], data.crossed[1::2], strict=True))
    file.unlink()
    assert Data(data.settings).crossed == []
