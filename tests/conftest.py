"""Tiny random models for logic, and the paths of the sample and of the real corpora."""

import io
import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers

import clseg
from clseg.bench.contests import random_gpt2
from clseg.method.scl import unlikelihood

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "data" / "sample"
NLI = ["contradiction", "entailment"]
FEW = {"max_train": 16, "max_test": 3, "max_cloze": 2}  # for a run whose counts do not matter
CLSEG = str(Path(sys.executable).with_name("clseg"))

if find_spec("hypothesis"):  # the GPU checks run without it
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpora():
    folder = Path(os.environ.get("CLSEG_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "roc_val.csv").exists():
        pytest.skip("set CLSEG_DATA to the folder of real corpora")
    return folder


@pytest.fixture(scope="session")
def stories():
    return clseg.read_stories(SAMPLE / "roc_train.csv")


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0)


def save_tiny_models(folder):
    corpus = clseg.read_stories(SAMPLE / "roc_train.csv")
    _, tokenizer = random_gpt2(corpus, n_embd=4, n_layer=1, n_head=1)
    shape = {"vocab_size": len(tokenizer), "initializer_range": 0.2}
    model, tokenizer = random_gpt2(corpus, n_embd=16, n_layer=2, n_head=2, n_positions=256, **shape)
    tokenizer.pad_token = tokenizer.eos_token
    models = {"gpt2": model}
    for name, labels in {"sentiment": ["NEGATIVE", "POSITIVE"], "nli": NLI, "verifier": NLI[::-1]}.items():
        size = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.BertConfig(**size, **shape | {"initializer_range": 1.0}, id2label=dict(enumerate(labels)))
        torch.manual_seed(1)
        models[name] = transformers.BertForSequenceClassification(config)
    for name, model in models.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tiny_models(folder)
    return folder


def fit_judge(model, layers, folder):
    """A head on these layers of a model, fitted to SYNTHETIC labels."""
    from clseg.reward.ratings import Rated
    from clseg.reward.training import new_card, train_judge

    stories = clseg.read_stories(SAMPLE / "roc_train.csv")
    rated = [Rated(s, text, label) for s in stories for text, label in ((s.ending, 2), (s.context[0], 0))]
    train_judge(rated, new_card(str(model), layers), folder / "judge", folder / "cache")
    return folder / "judge"


@pytest.fixture(scope="session")
def tiny_judge(tiny_models, tmp_path_factory):
    return fit_judge(tiny_models / "gpt2", (1, 2), tmp_path_factory.mktemp("judge"))


# SYNTHETIC: each fault has a sign that a tiny model can see.
SIGNS = {"order": "1 1 1", "causal": "? ? ?", "sentiment": "; ; ;"}


@pytest.fixture(scope="session")
def fault_judge(tiny_models, stories, tmp_path_factory):
    """A judge that names faults."""
    from clseg.reward.ratings import Rated
    from clseg.reward.training import new_card, train_judge

    rated = [Rated(story, story.ending, 2) for story in stories]
    rated += [Rated(story, f"So {sign}", 0, faults=(fault,)) for story in stories for fault, sign in SIGNS.items()]
    folder = tmp_path_factory.mktemp("faults")
    train_judge(rated, new_card(str(tiny_models / "gpt2"), [1]), folder / "faults", folder / "cache")
    return folder / "faults"


@pytest.fixture(scope="session")
def teacher(stories, tmp_path_factory):
    """SYNTHETIC: each story's own ending, and one stock sentence."""
    path = tmp_path_factory.mktemp("teacher") / "teacher.jsonl"
    rows = [{"id": s.id, "ending": text} for s in stories for text in (s.ending, "They all went home.")]
    path.write_text("\n".join(map(json.dumps, rows)))
    return str(path)


@pytest.fixture
def tiny(tiny_models):
    return clseg.load_model(tiny_models / "gpt2")


@pytest.fixture(scope="session")
def distilgpt2():
    return clseg.load_model("distilbert/distilgpt2")


def tiny_settings(models, cache):
    names = {"model": "gpt2", "sentiment_model": "sentiment", "nli_model": "nli"}
    names |= {"verifier_model": "verifier", "embedding_model": "sentiment"}
    paths = {setting: str(models / name) for setting, name in names.items()}
    no_judge = {"judge_model": "none", "second_judge": "none"}
    return paths | no_judge | {"cache_dir": str(cache), "max_new_tokens": 6, "helper_epochs": 1, "lr": 1e-3}


@pytest.fixture
def brief_report(monkeypatch):
    """No figures and a short bootstrap, which are otherwise most of a tiny run's time."""
    monkeypatch.setattr("clseg.report.page.FIGURES", {})
    monkeypatch.setattr("clseg.evaluation.significance.RESAMPLES", 200)


@pytest.fixture
def quick(tiny_models, tmp_path, request):
    """Changes to the `sample` preset that make a run take seconds. Its report is brief, unless a mark says not."""
    if not any(map(request.node.get_closest_marker, ["whole_report", "slow"])):
        request.getfixturevalue("brief_report")
    return tiny_settings(tiny_models, tmp_path / "cache")


def flags(settings):
    return [part for name, value in settings.items() for part in ("-p", name, str(value))]


def breaking_objective(at_call):
    """Equation 4, interrupted once as if by Ctrl-C, and a list that grows with each call."""
    calls = []

    def breaking(scores, alpha):
        calls.append(1)
        if len(calls) == at_call:
            raise KeyboardInterrupt
        return unlikelihood(scores, alpha)

    return breaking, calls


@pytest.fixture(scope="session")
def nltk_wordnet():
    """NLTK's own reader on the system's WordNet, which lacks two files that NLTK adds."""
    import nltk
    from nltk.corpus.reader.wordnet import WordNetCorpusReader

    class Reader(WordNetCorpusReader):
        def open(self, file):
            return (
                io.StringIO("".join(f"{n} name 0\n" for n in range(45))) if file == "lexnames" else super().open(file)
            )

        def map_wn(self, version="wordnet"):
            return None

    folder = os.environ.get("WNSEARCHDIR", "/usr/share/wordnet")
    if not Path(folder, "data.noun").is_file():
        pytest.skip("wordnet-base is not installed")
    nltk.data.path.append(folder)
    with pytest.warns(UserWarning, match="multilingual"):
        return Reader(folder, None)
