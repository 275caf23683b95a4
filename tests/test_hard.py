"""Harder negatives: borrowing, candidates, the system `hard` and its cache keys, with tiny models."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from conftest import FEW, SAMPLE

import clseg
from clseg.cli import main
from clseg.experiment.data import Data
from clseg.experiment.pipeline import Pipeline, in_order
from clseg.experiment.presets import load_settings
from clseg.method.extras import opposite_story, other_story, similar_story
from clseg.method.generators import copies
from clseg.notebook import Experiment
from clseg.report.runs import read_rows
from clseg.settings import PreferenceSettings

CAST = [
    clseg.Story("a", ("Ann ran. She won.",), "Ann was glad."),
    clseg.Story("b", ("Bea ran. She fell.",), "Bea's knee hurt."),
    clseg.Story("c", ("Cat swam. She dived.",), "Cat was glad of her Catalan coach."),
    clseg.Story("d", ("Dan ran. He won.",), "Dan was glad."),
]


def embedder(texts):
    return torch.tensor([[float("ran" in text), float("won" in text), float("swam" in text)] for text in texts])


def texts_for(negatives, story_id):
    return [negative.text for negative in negatives if negative.id == story_id]


def test_borrowing_follows_similarity_person_and_sentiment():
    def sentiment(texts):
        return [int("glad" in text) for text in texts]

    assert texts_for(similar_story(CAST, embedder, rename=False), "a") == ["Dan was glad."]
    assert texts_for(similar_story(CAST, embedder, 5), "a") == [
        "Ann's knee hurt.",
        "Ann was glad of her Catalan coach.",
    ]
    assert texts_for(similar_story(CAST, embedder), "d") == ["Dan was glad."]  # alone of his kind, so from anyone
    assert texts_for(opposite_story(CAST, embedder, sentiment, 5), "c") == ["Cat's knee hurt."]
    assert opposite_story(CAST, embedder, lambda texts: [1] * len(texts)) == other_story(CAST[:1], seed=0) == []


def test_a_story_never_borrows_its_own_ending(stories):
    found = other_story(stories, seed=0, candidates=3, rename=False)
    assert len({(negative.id, negative.source) for negative in found}) == 3 * len(stories)
    assert all(negative.source != f"story {negative.id}" for negative in found)
    assert found != other_story(stories, seed=1, candidates=3, rename=False)


def test_copies_that_share_a_prompt_are_written_as_if_alone(tiny, stories):
    drawn, options = copies(stories[:3], 3), {"decoding": "nucleus", "max_new_tokens": 8}
    together = clseg.generate(*tiny, drawn, **options)
    assert together == clseg.generate(*tiny, drawn, decode_batch=1, **options) and len(set(together)) == 9


RECIPE = {"systems": "hard,dpo", "hard_negatives": "rs,similar", "candidates": 2, "filters": "rs:unverified"}
RECIPE |= {"hard_objective": "ranking", "keep": 1, "hardest": False, "contrast": "", "alpha": 1}
TRAIN, COPY = {"train hard"}, object()
VERIFIED = {"filter hard_rs: unverified", "negatives hard_rs"} | TRAIN
RS, SIMILAR = {"candidates rs"} | VERIFIED, {"candidates similar", "negatives hard_similar"} | TRAIN
KEPT = {"negatives hard_rs", "negatives hard_similar"} | TRAIN
SORTING = [("judge", ""), ("filter", ": fitting")]
EFFECTS = {
    "hard_negatives": ("rs", TRAIN),
    "hard_objective": ("unlikelihood", TRAIN),
    "sharpness": (9, TRAIN),
    "dpo_beta": (9, {"train dpo"}),
    "candidates": (3, RS | SIMILAR),
    "candidate_decoding": ("authors", RS),
    "rename": (False, SIMILAR),
    "filters": ("rs:unverified,rs:near_gold", {"filter hard_rs: near_gold"} | VERIFIED),
    "keep": (2, KEPT),
    "hardest": (True, KEPT),
    "fit_below": (50, {f"{step} hard_{kind}{end}" for kind in ("rs", "similar") for step, end in SORTING} | KEPT),
    "margin": (2, set()),  # it counts only where pairs go by rank, as in test_prompts.py
    "length_gap": (2, {"positives", *(f"filter hard_{kind}: too_long_or_short" for kind in ("rs", "similar"))} | KEPT),
    "positives": ("gold,taught", {"positives"} | TRAIN),
    "teacher": ("not read while no positives are taught", set()),
    "rounds": (2, VERIFIED | KEPT),
    "contrast": ("similar", TRAIN),
    "verifier_model": (COPY, VERIFIED),
    "embedding_model": (COPY, SIMILAR),
}


@pytest.mark.parametrize("name", vars(PreferenceSettings()))
def test_a_setting_invalidates_exactly_what_depends_on_it(name, quick, tiny_judge, teacher, tmp_path):
    value, expected = EFFECTS[name]
    quick |= {"judge_model": str(tiny_judge), "teacher": teacher}
    if value is COPY:
        value = shutil.copytree(quick[name], tmp_path / "copy")
        (value / "notes.json").write_text("{}")
    old, new = (Pipeline(load_settings("sample", **quick | RECIPE | extra)) for extra in ({}, {name: value}))
    fresh = [stage for key, stage in in_order(new.models).items() if key not in old.stages]
    assert {re.sub(r"-round[^:]*", "", stage.name) for stage in fresh} == expected


def test_every_option_at_once_reaches_the_report(quick, tmp_path):
    recipe = RECIPE | {"hard_negatives": "rs,sampled,other,opposite", "candidates": 3, "keep": 2, "hardest": True}
    recipe |= {"max_cloze": 0}  # the reverser needs them all
    recipe |= {"filters": "repeats,near_gold,own_ending,unflipped,sampled:unverified", "rounds": 2, "contrast": "so"}
    Experiment("sample", tmp_path / "run", **quick | FEW | recipe).report()
    run = clseg.Run(tmp_path / "run")
    counts, rows = run.metrics["filters"], read_rows(run.path / "negatives.jsonl")
    assert counts["hard_rs"]["candidates"] == 3 * 16 and "not unverified" not in counts["hard_rs"]
    for kind, row in counts.items():
        assert list(row.values()) == sorted(row.values(), reverse=True)
        each = Counter(negative["id"] for negative in rows if negative["kind"] == kind)
        assert each.total() == row["kept"] and max(each.values(), default=0) <= 2
    losses = json.loads((run.path / "losses.json").read_text())["systems"]
    assert len(losses["hard"]) == len(losses["control"]) == len(losses["dpo"])
    assert losses["dpo"][0]["dpo"] == pytest.approx(0.6931, abs=1e-3) and losses["hard"][0]["ranking"] > 0
    assert "What the filters kept" in (run.path / "report.html").read_text()
    assert "-p hard_negatives" in (run.path / "models" / "hard" / "README.md").read_text()
    assert {quick["verifier_model"], quick["embedding_model"]} <= set(run.manifest["revisions"])


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"hard_negatives": "simlar"}, "did you mean 'similar'"),
        ({"hard_objective": "rank"}, "did you mean 'ranking'"),
        ({"filters": "repeat"}, "did you mean 'repeats'"),
        ({"filters": "duplicates"}, "it is now called repeats"),
        ({"filters": "sr:repeats"}, "unknown kind of negative 'sr'"),
        ({"contrast": "gcl"}, "alters the context"),
        ({"contrast": "so", "hard_objective": "dpo"}, "cannot be combined"),
        ({"positives": "best"}, "add sampled"),
        ({"positives": "bets"}, "did you mean 'best'"),
        ({"fit_below": 50}, "need a reward"),
        ({"positives": "taught"}, "no ending for 48 of the 48 training stories"),
        ({"positives": "taught", "contrast": "so"}, "the only positives"),
        ({"verifier_model": "nli"}, "the judge would score its own choices"),
    ],
)
def test_a_bad_recipe_is_refused_before_anything_runs(quick, changes, cause):
    changes = {name: quick["nli_model"] if value == "nli" else value for name, value in changes.items()}
    with pytest.raises(clseg.InputError, match=cause):
        Pipeline(load_settings("sample", **quick | RECIPE | changes))


JUDGED = {"systems": "hard", "hard_negatives": "sampled", "candidates": 3, "fit_below": 50, "keep": 1}


def test_the_judge_sorts_samples_into_positives_and_negatives(quick, tiny_judge):
    recipe = quick | JUDGED | {"judge_model": str(tiny_judge), "positives": "best", "bf16": False}
    pipeline = Pipeline(load_settings("sample", **recipe))
    drawn = next(stage for stage in pipeline.stages.values() if stage.name == "candidates sampled")
    pipeline.build([drawn])
    by_id, samples = {story.id: story for story in pipeline.data.train}, pipeline.plan.result(drawn)
    fits = clseg.judge([by_id[each.id] for each in samples], [each.text for each in samples], tiny_judge)
    threshold = sum(sorted(fits)[71:73]) / 2
    pipeline = Pipeline(load_settings("sample", **recipe | {"fit_below": threshold}))
    inputs = pipeline.models[0].inputs
    pipeline.build(inputs.values())
    positives, kept = pipeline.plan.result(inputs["positives"]), pipeline.plan.result(inputs["negatives sampled"])
    assert 0 < len(kept) < 48
    for id, story in by_id.items():
        worst, _, best = sorted((fit, each.text) for each, fit in zip(samples, fits, strict=True) if each.id == id)
        assert positives[id] == [best[1] if best[0] >= threshold else story.ending]
        assert texts_for(kept, id) == [worst[1]] * (worst[0] < threshold)


def test_positives_in_rounds_reach_the_report(quick, tiny_judge, teacher, tmp_path):
    recipe = JUDGED | {"judge_model": str(tiny_judge), "teacher": teacher, "positives": "best,taught", "rounds": 2}
    recipe |= {"hard_objective": "anchored_dpo", "length_gap": 9, "alpha": "0,1", "fit_below": 99}
    Experiment("sample", tmp_path / "run", **quick | FEW | recipe).report()
    run = clseg.Run(tmp_path / "run")
    losses = json.loads((run.path / "losses.json").read_text())["systems"]
    assert len(losses["hard-alpha1"]) == len(losses["hard-alpha0"]) == len(losses["control"])
    assert losses["hard-alpha1"][0]["dpo"] > 0 and losses["hard-alpha0"][0]["unlikelihood"] == 0
    assert losses["hard-alpha0"][0]["likelihood"] != losses["control"][0]["likelihood"]
    assert "a teacher's endings" in run.metrics["about"]["hard-alpha1"]
    assert "against" not in run.metrics["about"]["hard-alpha0"]


def test_a_teacher_is_known_by_its_content(quick, teacher, tmp_path):
    def key(path):
        recipe = {"systems": "hard", "positives": "taught", "teacher": path}
        return Pipeline(load_settings("sample", **quick | recipe)).models[0].key

    copy = shutil.copy(teacher, tmp_path / "copy.jsonl")
    assert key(copy) == key(teacher)
    copy.write_text(copy.read_text().replace("went home", "went out", 1))
    assert key(copy) != key(teacher)


def test_held_out_cloze_stories_reach_no_training(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "data")
    settings = load_settings("sample", data_dir=folder, cloze_dev=5, eval_split="val")
    held = Data(settings).cloze_scored
    with (folder / "timetravel_train.jsonl").open("a") as file:
        first, second, *_ = held[0].context
        print(json.dumps({"story_id": "leak", "premise": first, "initial": second, "counterfactual": "No."}), file=file)
    data, everything = Data(settings), clseg.read_stories(folder / "sct_1.0_val.csv")
    assert len(held) == 5 and sorted(s.id for s in held + data.cloze_train) == sorted(s.id for s in everything)
    assert len(data.pairs) == len(Data(replace(settings, cloze_dev=0)).pairs) - 1
    assert not {*held} & {*Data(replace(settings, eval_split="test")).cloze_scored}


def test_generate_returns_the_best_of_several(quick, capsys):
    command = ["generate", quick["model"], str(SAMPLE / "roc_val.csv"), "-p", "max_new_tokens", "6"]
    command += ["-p", "decoding", "nucleus"]
    written = []
    for extra in [], ["--best-of", "6", "--verifier", quick["verifier_model"]]:
        assert main([*command, *extra]) == 0
        written.append([json.loads(line) for line in capsys.readouterr().out.splitlines()])
    assert [row["id"] for row in written[0]] == [row["id"] for row in written[1]] and written[0] != written[1]
    assert main([*command, "--best-of", "0"]) == 2
