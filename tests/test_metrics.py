"""Overlap recipes against known values and their libraries; the statistics against scipy and by simulation."""

import random
import zipfile
from pathlib import Path
from statistics import fmean

import nltk
import numpy as np
import pytest
import rouge
import sacrebleu
from nltk.tokenize import NLTKWordTokenizer, wordpunct_tokenize
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from nltk.translate.meteor_score import meteor_score
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

import clseg
from clseg.evaluation import lexicons, overlap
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
def test_polarities_shared_among_processes_are_the_same(stories, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    texts = [story.ending for story in stories]
    found = lexicons.polarities(texts, per_process=4)
    assert found == {text: lexicons.polarity(text) for text in texts} and set(found.values()) == {-1, 0, 1}


def test_plain_text_is_cut_as_every_tokenizer_cuts_it():
    die = random.Random(0)
    pieces = [*"aI3é_,,.!?'-\n\u212a      ", "40", "Mr", "can", "not", "wan", "na", "Gonna", "tis", " b", " 7", ", c"]
    texts = {"".join(die.choices(pieces, k=die.randint(1, 8))) for _ in range(30_000)}
    plain = [text for text in texts if overlap._plain_words(text)]
    assert 500 < len(plain) < len(texts) / 2
    for split in NLTKWordTokenizer().tokenize, wordpunct_tokenize, lambda text: overlap._BLEU.tokenizer(text).split():
        assert [overlap._plain_words(text) for text in plain] == [split(text) for text in plain]


def test_synonyms_are_nltks(nltk_wordnet, stories):
    text = " ".join(story.prompt for story in stories) + " s es ed geese axes better galore god wolves women lying 1 a"
    for word in sorted({*text.lower().split(), ""}):
        theirs = {name for meaning in nltk_wordnet.synsets(word) for name in meaning.lemma_names() if "_" not in name}
        assert lexicons.wordnet().synonyms(word) == theirs, word


def test_wordnet_is_read_from_nltks_archive(nltk_wordnet, tmp_path, monkeypatch):
    (tmp_path / "corpora").mkdir()
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    assert lexicons._from_nltk() is None
    with zipfile.ZipFile(tmp_path / "corpora" / "wordnet.zip", "w") as archive:
        for path in Path(nltk_wordnet.root.path).glob("*.*"):
            archive.write(path, f"wordnet/{path.name}")
    found = lexicons._from_nltk()
    assert found.name == f"wordnet-{nltk_wordnet.get_version()}" and "auto" in found.synonyms("cars")


@pytest.mark.slow
def test_every_score_of_real_endings_is_its_librarys(corpora, nltk_wordnet):
    stories = clseg.read_stories(corpora / "roc_val.csv")[:2000]
    endings, gold = [story.context[-1] for story in stories], [story.ending for story in stories]
    (overall, standard), (_, openmeva) = (overlap.score_each(endings, gold, recipe) for recipe in RECIPES)
    assert overall["bleu"] == sacrebleu.corpus_bleu(endings, [gold]).score
    scorer = RougeScorer(overlap.ROUGES, use_stemmer=True)
    for n, (ending, text) in enumerate(zip(endings, gold, strict=True)):
        (sets,) = rouge.Rouge().get_scores(ending, text)
        for name, theirs in scorer.score(text, ending).items():
            assert [standard[f"{name}_{part}"][n] for part in "prf"] == [100 * value for value in theirs]
            theirs = sets[f"rouge-{name[-1].lower()}"]
            assert [openmeva[f"{name}_{part}"][n] for part in "prf"] == [100 * theirs[part] for part in "prf"]
        for found, split in (standard, NLTKWordTokenizer().tokenize), (openmeva, str.split):
            assert found["meteor"][n] == 100 * meteor_score([split(text)], split(ending), wordnet=nltk_wordnet)


def test_polarity_is_vaders(stories):
    vader = SentimentIntensityAnalyzer()
    texts = [text for story in stories for text in (*story.context, story.ending)]
    for text in [*texts, "Well :)", "(GREAT)", "It sat 😀", "no!", "", "He is the bomb"]:
        compound = vader.polarity_scores(text)["compound"]
        assert lexicons.polarity(text) == (compound >= 0.05) - (compound <= -0.05), text
