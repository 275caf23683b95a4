"""Overlap recipes against known values and their libraries; the statistics against scipy and by simulation."""

import os
import random
from statistics import fmean

import joblib
import numpy as np
import pytest
import rouge
import sacrebleu
from nltk.tokenize import wordpunct_tokenize
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

import clseg
from clseg.evaluation import lexicons, overlap
from clseg.evaluation.lexicons import on_every_core
from clseg.evaluation.overlap import _pair
from clseg.evaluation.significance import compare, paired, verdict

RECIPES = ["standard", "openmeva"]


def test_known_values():
    assert clseg.score(["1 2 1 2"], ["1 2 3 4 5 1 2 6"])["rouge1_f"] == pytest.approx(66.67, abs=0.01)
    stutter = clseg.score(["I was so so so"], ["I was so happy."])
    assert stutter["rouge1_f"] == stutter["rougeL_f"] == pytest.approx(66.67, abs=0.01)


@pytest.mark.parametrize("recipe", RECIPES)
def test_cases_that_hold_in_every_recipe(recipe):
    meteor = clseg.score(["the cat was sat on the mat"], ["the cat sat on the mat"], recipe)["meteor"]
    assert meteor == pytest.approx(96.54, abs=0.01)
    scores = clseg.score(["", "...", "She went home."], ["She went home."] * 3, recipe)
    assert scores["n"] == 3 and scores["signature"].startswith(recipe)
    assert [scores[f"rouge{n}_f"] for n in "12L"] == pytest.approx([100 / 3] * 3)
    with pytest.raises(clseg.InputError, match="3 endings against 4 references"):
        clseg.score(["a"] * 3, ["a"] * 4, recipe)


def test_sentence_bleu_is_nltks_at_every_length_and_with_several_references():
    die = random.Random(0)
    for _ in range(2000):
        ending, *references = (die.choices("abc", k=die.randrange(9)) for _ in range(die.randint(2, 4)))
        theirs = sentence_bleu(references, ending, smoothing_function=SmoothingFunction().method1)
        assert overlap.sentence_bleu(ending, references) == theirs


def test_recipes_equal_their_libraries(stories):
    endings, gold = [story.context[1] for story in stories], [story.ending for story in stories]
    standard, openmeva = (clseg.score(endings, gold, recipe) for recipe in RECIPES)
    pairs, smooth = list(zip(gold, endings, strict=True)), SmoothingFunction().method1
    stemmed = [RougeScorer(["rougeL"], use_stemmer=True).score(*pair)["rougeL"].recall for pair in pairs]
    bleus = [sentence_bleu([wordpunct_tokenize(g)], wordpunct_tokenize(e), smoothing_function=smooth) for g, e in pairs]
    assert standard["bleu"] == pytest.approx(sacrebleu.corpus_bleu(endings, [gold]).score)
    assert standard["rougeL_r"] == pytest.approx(100 * fmean(stemmed))
    assert openmeva["bleu"] == pytest.approx(100 * fmean(bleus))
    assert openmeva["rouge1_p"] == pytest.approx(
        100 * rouge.Rouge().get_scores(endings, gold, avg=True)["rouge-1"]["p"]
    )


@pytest.mark.slow
def test_copying_the_first_sentence_scores_as_measured_on_rocstories(corpora):
    stories = clseg.read_stories(corpora / "roc_val.csv")
    scores = clseg.score([s.context[0] for s in stories], [s.ending for s in stories], "openmeva")
    assert [scores[name] for name in ("bleu", "rouge1_f", "rougeL_f")] == pytest.approx([3.03, 15.77, 14.64], abs=0.01)


def test_meteor_uses_synonyms_and_says_when_it_cannot(monkeypatch, capsys):
    with_synonyms = clseg.score(["car"], ["auto"])
    if "no-synonyms" in with_synonyms["signature"]:
        pytest.skip("WordNet is not available")
    monkeypatch.setattr("clseg.evaluation.overlap.wordnet", lexicons.wordnet.__wrapped__)
    monkeypatch.setattr(lexicons, "_from_nltk", lambda: None)
    monkeypatch.setenv("WNSEARCHDIR", "nowhere")
    tries = []
    monkeypatch.setattr("nltk.download", lambda name, **options: tries.append(name))
    without = clseg.score(["car"], ["auto"])
    assert (with_synonyms["meteor"], without["meteor"]) == (50, 0) and "wordnet" in tries
    assert "no-synonyms" in without["signature"] and "matches no synonyms" in capsys.readouterr().err


def test_the_interval_and_p_value_agree_with_scipy():
    ours, control = np.random.default_rng(0).normal(size=(2, 400)) + [[0.2], [0]]
    found = paired("a", "meteor", ours, control)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(ours, control).confidence_interval(), abs=0.01)
    assert found.p == pytest.approx(stats.wilcoxon(ours, control).pvalue)


def test_a_gain_in_one_lucky_seed_is_not_detected():
    gaps = np.random.default_rng(0).normal(size=(3, 500)) + [[3], [-0.3], [-0.3]]
    (found,) = compare({"control": {"cloze": 0 * gaps}, "a": {"cloze": gaps}})
    assert found.p_holm < 0.001 and not found.detected


def test_the_verdict_knows_which_way_is_better():
    control = np.tile([0.0, 100.0], 100)
    scores = {"control": control, "same": control, "more": np.full(200, 100.0)}
    differences = compare({name: {"cloze": values, "contradiction": values} for name, values in scores.items()})
    assert (
        verdict("same", differences) == "Consistency: no significant difference."
    )  # and nothing of what is unmeasured
    assert "better Story Cloze accuracy (+50" in verdict("more", differences)
    assert "worse contradiction rate" in verdict("more", differences)


@pytest.mark.slow
def test_scores_shared_among_processes_are_the_same(stories, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    calls = [("standard", story.context[0], [story.ending], False) for story in stories[:9]]
    assert on_every_core(_pair, calls, at_least=4) == [_pair(*call) for call in calls]
    assert joblib.cpu_count() == 1 or os.getpid() not in on_every_core(os.getpid, [()] * 8, at_least=4)
