"""The measures on other languages, several references and long texts. The sentences here are model-written."""

import json
import random
import shutil
import tracemalloc
import unicodedata
import warnings

import numpy as np
import pandas as pd
import pytest
import rouge
import sacrebleu
from conftest import ROOT, SAMPLE
from hypothesis import given, settings
from hypothesis import strategies as st
from nltk.tokenize import NLTKWordTokenizer, wordpunct_tokenize
from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
from nltk.translate.meteor_score import meteor_score
from rouge.rouge_score import _recon_lcs
from rouge_score.rouge_scorer import RougeScorer
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

import clseg
from clseg.data.language import is_foreign, needs_unicode_words, warn_if_not_english
from clseg.engine.tokens import tokenize
from clseg.evaluation.lexicons import polarity
from clseg.evaluation.measures import surface
from clseg.evaluation.overlap import common_subsequence, score_each, signature
from clseg.evaluation.significance import compare, paired
from clseg.notebook import Experiment
from clseg.report.runs import cautions

RECIPES = ["standard", "openmeva"]
# A reference, an ending that differs from it in one word, and its number of words.
FOREIGN = [
    ("Он вернулся домой вечером", "Он вернулся домой утром", 4),
    ("Γύρισε σπίτι το βράδυ.", "Γύρισε σπίτι το πρωί.", 4),
    ("عاد إلى البيت مساء.", "عاد إلى البيت صباحا.", 4),
    ("वह शाम को घर लौटा।", "वह शाम को घर लौटी।", 5),
    ("그는 저녁에 집에 돌아왔다.", "그는 아침에 집에 돌아왔다.", 4),
    ("Il a été très déçu.", "Il a été très reçu.", 5),
    ("Wrócił do domu późno.", "Wrócił do domu próżno.", 4),
    ("Sie war sehr müde.", "Sie war sehr mäde.", 4),
    ("他晚上回家了。", "她晚上回家了。", 6),
    ("彼は家に帰った。", "私は家に帰った。", 7),
    ("เขากลับบ้าน", "เรากลับบ้าน", 9),
]
ENGLISH = [
    "She went to the café.",
    "café",
    "Zoë smiled.",
    "Renée ate crème brûlée.",
    "He hadn\ufffdt left.",
    "“Go…” 🙂",
]
ENGLISH += ["He said привет to her.", "José loved piñatas.", "François quit my job.", "Luigi ate pasta al dente."]
BROKEN = ["", "...", "ok", "la la la la la", "die die die die", "him go store buy", "ÃÂÃÂÃÂ", "1 2 1 2", "Tom Tom"]


def texts(vocabulary, size=14):
    return st.lists(st.sampled_from(vocabulary.split("|")), max_size=size).map(" ".join)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("reference, ending, count", FOREIGN)
def test_any_script_is_scored_word_by_word(recipe, reference, ending, count):
    with pytest.warns(UserWarning, match="METEOR") as caught:
        same = clseg.score([unicodedata.normalize("NFD", reference)], [reference], recipe)
    assert len(caught) == 1 and ("ROUGE" in str(caught[0].message)) == (recipe == "standard")
    assert [same[name] for name in ("bleu", "rouge1_f", "rouge2_f", "rougeL_f")] == pytest.approx([100] * 4)
    assert same["meteor"] > 99 and same["signature"] == signature(recipe) + "|unicode-words"
    among_english = score_each([ending, *ENGLISH], [reference, *ENGLISH], recipe)[1]
    different = count - (recipe == "openmeva" and ending.startswith("เ"))  # this recipe counts its two า once
    assert among_english["rouge1_f"][0] == pytest.approx(100 - 100 / different)
    story = clseg.Story("a", (reference,), reference)
    found = surface([story], [ending])
    assert found["length"] == [count] and found["copy_rate"] == pytest.approx([100 - 100 / count])
    assert needs_unicode_words([reference, *ENGLISH])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("reference", ENGLISH)
def test_english_scores_as_in_the_library_and_gets_no_warning(reference):
    assert not needs_unicode_words([reference])
    for ending in ENGLISH + BROKEN:
        found = clseg.score([ending], [reference])
        expected = RougeScorer(["rouge1"], use_stemmer=True).score(reference, ending)["rouge1"].fmeasure
        assert (found["rouge1_f"], found["signature"]) == (100 * expected, signature("standard"))


@pytest.mark.slow
def test_no_real_ending_is_taken_for_another_language(corpora):
    stories = clseg.read_stories(corpora / "roc_val.csv")
    assert not [story.ending for story in stories if is_foreign(story.ending)]
    assert not needs_unicode_words(text for story in stories for text in (*story.context, story.ending))


@pytest.mark.parametrize("text", ["Er ging nach Hause.", "El perro se fue a su casa.", "Elle a perdu son chien."])
def test_other_languages_in_plain_ascii_get_one_warning(text, tmp_path, stories):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        warn_if_not_english(stories)
        warn_if_not_english([clseg.Story(name, (text,), text) for name in "abc"])
    (message,) = (str(warning.message) for warning in caught)
    assert all(name in message for name in ("METEOR", "ROUGE", "VADER", "NLI"))
    for pair in ([text], ["He went home."]), (["He went home."], [text]):
        with pytest.warns(UserWarning, match="METEOR"):
            clseg.score(*pair)
    folder = shutil.copytree(ROOT / "tests" / "format1" / "run", tmp_path / "run")
    assert message not in cautions(clseg.Run(folder))
    (folder / "stories.jsonl").write_text(json.dumps({"id": "a", "context": [text], "ending": text}))
    assert message in cautions(clseg.Run(folder))


SENTENCES = texts("she|She|went|goes|walked|walks|home|car|auto|the|.|..|home.|\n|,|didn't")


@settings(max_examples=150)
@given(st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=3)), min_size=1, max_size=3))
def test_several_references_are_treated_as_the_libraries_treat_them(nltk_wordnet, rows):
    endings, groups = zip(*rows, strict=True)
    (overall, standard), (_, openmeva) = (score_each(endings, groups, recipe) for recipe in RECIPES)
    streams = [[group[n] if n < len(group) else None for group in groups] for n in range(3)]
    for name, order in {"bleu": 4, "bleu1": 1, "bleu2": 2}.items():
        assert overall[name] == sacrebleu.BLEU(max_ngram_order=order).corpus_score(endings, streams).score
    ending, group = rows[0]
    for name, best in RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score_multi(group, ending).items():
        assert [standard[f"{name}_{part}"][0] for part in "prf"] == [100 * value for value in best]
    for found, split in (standard, NLTKWordTokenizer().tokenize), (openmeva, str.split):
        assert found["meteor"][0] == 100 * meteor_score(map(split, group), split(ending), wordnet=nltk_wordnet)
    tokens, smooth = [wordpunct_tokenize(text) for text in group], SmoothingFunction().method1
    assert openmeva["bleu"][0] == 100 * sentence_bleu(tokens, wordpunct_tokenize(ending), smoothing_function=smooth)
    each = [rouge.Rouge().get_scores(ending, text)[0] for text in group if text.strip(". ") and ending.strip(". ")]
    for n in "12L":
        assert openmeva[f"rouge{n}_f"][0] == 100 * max((s[f"rouge-{n.lower()}"]["f"] for s in each), default=0)


@pytest.mark.parametrize("seed", range(10))
def test_the_common_subsequence_is_the_rouge_packages(seed):
    die = random.Random(seed)
    first, second = (die.choices("abcdefgh", k=die.randrange(300)) for _ in range(2))
    assert common_subsequence(first, second) == _recon_lcs(first, second, exclusive=False)._ngrams


@pytest.mark.parametrize("kind", [tuple, iter, np.array, pd.Series, lambda rows: pd.Series(rows, index=[7, 3])])
def test_arrays_and_series_score_as_lists(kind):
    endings = ["She left.", "He went home."]
    for references in ["She went.", "He went."], [["She went.", "She left."], ["He went.", "It ran."]]:
        assert clseg.score(kind(endings), kind(references)) == clseg.score(endings, references)


@pytest.mark.parametrize(
    "endings, references, message",
    [
        ("a", ["a"], "endings must be a list of texts, not a single string"),
        (["a"], None, "references must be a list"),
        ([None], ["a"], r"endings\[0\] must be a text"),
        ([["a"]], ["a"], r"endings\[0\] must be a text"),
        (["a"], pd.Series([np.nan]), r"references\[0\] must be .* not float"),
        (["a"], [["a", 1]], r"references\[0\]\[1\] must be a text"),
        (["a"], [[]], "every ending needs a reference"),
        (["a"], [b"a"], "not bytes"),
        ({"id": "a"}, ["a"], "the references have only an order"),
        (pd.DataFrame({"ending": ["a"]}), ["a"], "the references have only an order"),
        (np.array("a"), ["a"], "not ndarray"),
    ],
)
def test_wrong_types_are_refused(endings, references, message):
    with pytest.raises(clseg.InputError, match=message):
        clseg.score(endings, references)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_long_texts_score_in_little_memory(recipe, stories):
    words = " ".join(story.prompt for story in stories).replace(".", "").split()
    text = " ".join(random.Random(0).choices(words, k=25_000))[:99_000]
    assert 0 < clseg.score([text], [stories[0].ending], recipe)["rougeL_r"] <= 100
    tracemalloc.start()
    found = clseg.score([text], [text], recipe)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["rougeL_f"] == pytest.approx(100) and peak < 100e6


def test_polarity_of_a_long_text():
    assert polarity("It was good but she was very sad. " * 2900) == -1


def test_polarity_is_vaders_verdict(stories):
    vader = SentimentIntensityAnalyzer()
    for text in (text for story in stories for text in (story.prompt, story.ending)):
        compound = vader.polarity_scores(text)["compound"]
        assert polarity(text) == (np.sign(compound) if abs(compound) >= 0.05 else 0)


@pytest.mark.parametrize("seeds", [1, 3, 5])
def test_shared_resamples_give_the_plain_bootstrap(seeds):
    gaps, die = np.random.default_rng(1).normal(size=(seeds, 300)), np.random.default_rng(0)
    means = [gaps[die.integers(seeds, size=seeds)].mean(0)[die.integers(300, size=300)].mean() for _ in range(5000)]
    ours = {"cloze": gaps[:, :50], "order": 2 * gaps, "meteor": gaps}
    found = compare({"a": ours, "control": {name: 0 * values for name, values in ours.items()}})
    assert [difference.measure for difference in found] == list(ours)
    for difference in found[-1], paired("a", "meteor", gaps, 0 * gaps):
        assert [difference.low, difference.high] == pytest.approx(np.percentile(means, [2.5, 97.5]), abs=1e-12)


@pytest.mark.slow
def test_a_run_finishes_when_a_baseline_copies_a_long_sentence(quick, tmp_path):
    data = shutil.copytree(SAMPLE, tmp_path / "data")
    table = pd.read_csv(data / "roc_test.csv")
    table.loc[0, "sentence1"] = "She was good but " * 5800 + "sad."
    table.to_csv(data / "roc_test.csv", index=False)
    Experiment("sample", tmp_path / "run", **quick, data_dir=data, systems="pt").report()
    assert max(map(len, clseg.Run(tmp_path / "run").endings("copy_first").values())) > 98_000


@pytest.mark.parametrize("marked_up", [False, True])
def test_many_texts_get_the_tokens_that_each_gets_alone(distilgpt2, marked_up):
    tokenizer = distilgpt2[1]
    die = random.Random(0)
    pieces = [" ", " ", "  ", "\n", "\t", "\xa0", "\x1c", "a", "It", "'s", "é", "3", ".", "他", "<|endoftext|>"]
    texts = ["".join(die.choices(pieces, k=die.randrange(12))) for _ in range(1500)]
    alone = tokenizer(texts, split_special_tokens=not marked_up)["input_ids"]
    assert tokenize(tokenizer, texts, marked_up) == alone == tokenize(tokenizer, texts, marked_up)
