"""A run on prompts alone, with a reward of the user's, and the export of what it trains."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from conftest import ROOT, SAMPLE, flags
from huggingface_hub import ModelCard

import clseg
from clseg.cli import main
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings
from clseg.experiment.store import Role
from clseg.method.writer import load_writer
from clseg.method.writer_training import train_writer
from clseg.notebook import Experiment
from clseg.report.runs import read_rows
from clseg.reward.rewards import load_reward
from clseg.settings import Decoding

REWARDS = """
from pathlib import Path

from safetensors.numpy import load_file
from tokenizers import Tokenizer

MODEL = Path({model!r})
FIRST = load_file(MODEL / "model.safetensors")["transformer.wte.weight"][:, 0]
ENCODE = Tokenizer.from_file(str(MODEL / "tokenizer.json")).encode

def slant(stories, endings):
    "Something that a tiny random model can learn, on a scale that is all below zero."
    return [float(FIRST[ENCODE(ending).ids].sum()) - 1000 for ending in endings]

def constant(stories, endings):
    return [1 for _ in endings]
"""


def settings_in(folder, tiny_models):
    stories = clseg.read_stories(SAMPLE / "roc_train.csv")
    lines = [json.dumps({"prompt": text}) for story in stories for text in story.context]
    (folder / "prompts.jsonl").write_text("\n".join(lines))
    (folder / "rewards.py").write_text(REWARDS.format(model=str(tiny_models / "gpt2")))
    given = {"stories": str(folder / "prompts.jsonl"), "judge_model": f"{folder}/rewards.py#slant"}
    given |= {"model": str(tiny_models / "gpt2"), "cache_dir": str(folder / "cache"), "max_new_tokens": 6}
    absent = {"data_dir": str(folder / "none"), "download": False, "nli_model": "no", "sentiment_model": "no"}
    return given | absent | {"rounds": 3, "lr": 0.01, "lora_rank": 4, "candidates": 6}


@pytest.fixture(scope="module")
def run(tiny_models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")
    Experiment("prompts", folder / "run", **settings_in(folder, tiny_models)).report()
    return clseg.Run(folder / "run")


def test_the_reward_rises_above_the_start_and_the_control(run):
    table = run.systems
    assert list(table.index) == ["pt", "hard", "control"] and "rougeL_f" not in table and "fit" not in table
    assert table.training_reward["hard"] > table.training_reward[["pt", "control"]].max()
    assert table.kl["pt"] == 0 < table.kl["hard"] and {"length", "distinct2"} <= {*table}
    against_control, against_start = run.metrics["verdict"]["hard"].split("Against the starting model: ")
    assert all(word in text for text in (against_control, against_start) for word in ("reward", "KL", "length"))
    losses = json.loads((run.path / "losses.json").read_text())["systems"]
    assert len(losses["hard"]) == len(losses["control"])
    page = (run.path / "report.html").read_text("utf-8")
    assert "Divergence, length and diversity" in page and "Cloze" not in page and "ROUGE" not in page


def test_pairs_go_by_rank_within_a_prompt(run):
    rows = read_rows(run.path / "preferences" / "hard_sampled.jsonl")
    reward = load_reward(run.manifest["settings"]["judge_model"])
    chosen, rejected = (reward(run.stories[:1] * len(rows), [row[k] for row in rows]) for k in ("chosen", "rejected"))
    assert len(rows) > 20 and all(map(float.__gt__, chosen, rejected))


def test_a_margin_drops_close_pairs_and_draws_nothing_anew(tiny_models, tmp_path):
    found = []
    for margin in 0, 1.5:
        pipeline = Pipeline(load_settings("prompts", **settings_in(tmp_path, tiny_models), margin=margin))
        pipeline.build([pipeline.negatives["hard_sampled"]])
        kept = pipeline.plan.result(pipeline.negatives["hard_sampled"])
        found.append((pipeline.having(Role.REWARDED)[0].key, {(each.id, each.text) for each in kept}))
    assert found[0][0] == found[1][0] and set() < found[1][1] < found[0][1]


def test_a_reward_that_cannot_choose_is_refused_and_the_samples_are_kept(tiny_models, tmp_path):
    settings = settings_in(tmp_path, tiny_models)
    pipeline = Pipeline(load_settings("prompts", **settings | {"judge_model": f"{tmp_path}/rewards.py#constant"}))
    with pytest.raises(clseg.InputError, match="gave 1 to all .* candidates"):
        pipeline.build(pipeline.models)
    mended = Pipeline(load_settings("prompts", **settings))
    assert mended.store.has(mended.having(Role.CANDIDATES)[0])


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"systems": "ft"}, "ft is trained on gold endings"),
        ({"systems": "gcl"}, "no gold endings to train on"),
        ({"measures": "fit,meteor"}, "need gold endings"),
        ({"measures": "fit,lenght"}, "did you mean 'length'"),
        ({"candidates": 1}, "need several samples"),
        ({"judge_model": "none"}, "need a reward"),
    ],
)
def test_what_prompts_alone_cannot_do_is_refused_before_any_work(changes, cause, tiny_models, tmp_path, capsys):
    assert main(["run", "prompts", "--dry-run", *flags(settings_in(tmp_path, tiny_models) | changes)]) == 2
    assert cause in capsys.readouterr().err


def test_a_run_on_prompts_can_be_forecast(tiny_models, tmp_path, capsys):
    assert main(["run", "prompts", "--dry-run", *flags(settings_in(tmp_path, tiny_models))]) == 0
    assert "train hard-round2" in capsys.readouterr().out


@pytest.mark.slow
def test_run_takes_a_function_and_a_list(tiny_models, tmp_path):
    settings = settings_in(tmp_path, tiny_models) | {
        "rounds": 1,
        "control": False,
        "judge_model": lambda s, e: map(len, e),
    }
    settings["stories"] = [{"prompt": f"Item {n}:\n  - "} for n in range(20)]
    run = clseg.run("prompts", tmp_path / "run", **settings)
    assert all(story.prompt.endswith(":\n  - ") for story in run.stories)
    assert run.systems.training_reward["hard"] == run.endings()["hard"].str.len().mean()


def cards_endings(folder, prompts, monkeypatch):
    """What the card's own program writes."""
    program = re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    assert "clseg" not in program
    monkeypatch.chdir(folder)
    names = {}
    exec(program, names)
    return [names["end_story"](prompt) for prompt in prompts]


@pytest.mark.parametrize("format", ["transformers", "adapter"])
def test_an_export_writes_the_runs_endings_in_its_own_library(format, run, tiny_models, tmp_path, monkeypatch):
    out = tmp_path / "out"
    command = ["export", str(run.path / "models" / "hard"), "--out", str(out), "--format", format, "--licence", "mit"]
    assert main(command) == 0 and main(command) == 2
    for path in out.iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes(), path
    card = ModelCard.load(out / "README.md")
    assert card.data.license == "mit" and "rewards.py#slant" in card.text and "| kl |" in card.text
    assert (out / "model.safetensors").exists() == (format == "transformers")
    (out / "gpt2").symlink_to(tiny_models / "gpt2")  # a local base model is named without its path
    written = cards_endings(out, [story.prompt for story in run.stories], monkeypatch)
    assert written == list(run.endings("hard").values()) != list(run.endings("pt").values())
    assert json.loads((out / "generation_config.json").read_text())["max_new_tokens"] == 6


@pytest.mark.parametrize("format", ["transformers", "adapter"])
def test_a_writer_is_exported_with_its_base_models_licence(
    format, tiny_models, stories, teacher, tmp_path, monkeypatch
):
    base = shutil.copytree(tiny_models / "gpt2", tmp_path / "base")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    train_writer(stories, tmp_path / "writer", str(base), teacher, most=8)
    assert main(["export", str(tmp_path / "writer"), "--out", str(tmp_path / "out"), "--format", format]) == 0
    assert ModelCard.load(tmp_path / "out" / "README.md").data.license == "apache-2.0"
    (tmp_path / "out" / "base").symlink_to(base)
    prompts = [story.prompt for story in stories[:3]]
    right = clseg.generate(*clseg.load_model(tmp_path / "writer"), stories[:3])
    assert cards_endings(tmp_path / "out", prompts, monkeypatch) == right
    card = tmp_path / "writer" / "writer.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"examples": 'It rained. "We left."\n\n'}))
    assert main(["export", str(card.parent), "--out", str(tmp_path / "shots"), "--format", format]) == 0
    (tmp_path / "shots" / "base").symlink_to(base)
    primed = [text for (text,) in load_writer(card.parent)(stories[:3], 1, Decoding())]
    assert cards_endings(tmp_path / "shots", prompts, monkeypatch) == primed != right


def test_what_cannot_be_exported_is_refused_and_leaves_nothing(run, tmp_path, capsys):
    whole = shutil.copytree(run.path, tmp_path / "run")
    manifest = run.manifest | {"settings": run.manifest["settings"] | {"lora_rank": 0}}
    (whole / "manifest.json").write_text(json.dumps(manifest))
    for source, options, cause in [
        (whole, [], "such as " + str(whole / "models" / "hard")),
        (whole / "models" / "hard", ["--format", "adapter"], "train with -p lora_rank"),
        (whole / "models" / "hard", ["--format", "gguf", "--llama-cpp", str(tmp_path)], "GGUF needs"),
    ]:
        assert main(["export", str(source), "--out", str(tmp_path / "out"), *options]) == 2
        assert cause in capsys.readouterr().err and [*tmp_path.iterdir()] == [whole]


def test_a_format_1_runs_model_is_exported(tmp_path):
    run = shutil.copytree(ROOT / "tests/format1/run", tmp_path / "run")
    (model,) = (ROOT / "tests/format1/cached/cache").rglob("model")
    shutil.copytree(model, run / "models" / "clseg", dirs_exist_ok=True)
    assert main(["export", str(run / "models" / "clseg"), "--out", str(tmp_path / "out"), "--licence", "mit"]) == 0
    assert ModelCard.load(tmp_path / "out" / "README.md").data.base_model == "distilbert/distilgpt2"


@pytest.mark.slow
@pytest.mark.skipif(
    not (find_spec("llama_cpp") and os.environ.get("LLAMA_CPP")),
    reason="needs llama-cpp-python, and LLAMA_CPP's checkout",
)
@pytest.mark.parametrize("chat", [False, True])
def test_a_gguf_file_writes_nearly_all_of_the_runs_endings_in_llama_cpp(chat, tmp_path):
    settings = {
        "model": "HuggingFaceTB/SmolLM2-135M" + "-Instruct" * chat,
        "chat": chat,
        "cache_dir": tmp_path / "cache",
    }
    settings |= {"systems": "control", "scl_from": "pt", "measures": "length", "lora_rank": 2, "bf16": False}
    Experiment("sample", tmp_path / "run", **settings, max_new_tokens=8, max_train=8).report()
    run, out = clseg.Run(tmp_path / "run"), tmp_path / "out"
    options = ["--format", "gguf", "--llama-cpp", os.environ["LLAMA_CPP"], "--quantisation", "f16"]
    assert main(["export", str(run.path / "models" / "control"), "--out", str(out), *options]) == 0
    program = re.search("```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    program += f"import json; print(json.dumps([*map(end_story, {[story.prompt for story in run.stories]})]))"
    written = json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=out).splitlines()[-1])
    assert sum(a == b for a, b in zip(written, run.endings("control").values(), strict=True)) >= 11


def test_lora_keeps_a_large_models_frozen_weights_in_bfloat16(tiny, tiny_models, tmp_path, monkeypatch):
    import transformers

    from clseg.engine.loop import Stepper

    config = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config, vocab_size=len(tiny[1]), eos_token_id=0))
    model.bfloat16().save_pretrained(tmp_path / "large")
    tiny[1].save_pretrained(tmp_path / "large")
    stories = clseg.read_stories(SAMPLE / "roc_val.csv")
    exact, halved = (
        clseg.train(
            *clseg.load_model(tmp_path / "large", half=half), stories, lora_rank=4, lr=3e-3, epochs=4, bf16=False
        )
        for half in (False, True)
    )
    assert halved[-1]["likelihood"] == pytest.approx(exact[-1]["likelihood"], rel=0.02) and halved != exact
    assert halved[-1]["likelihood"] < halved[0]["likelihood"] - 0.3

    seen = set()
    step = Stepper.__call__
    monkeypatch.setattr("clseg.engine.models.LARGE", 0)
    monkeypatch.setattr(
        Stepper,
        "__call__",
        lambda self, *given: (
            seen.update((w.requires_grad, w.dtype) for w in self.model.parameters()) or step(self, *given)
        ),
    )
    settings = settings_in(tmp_path, tiny_models) | {"model": str(tmp_path / "large"), "max_train": 8, "control": False}
    pipeline = Pipeline(load_settings("prompts", **settings))
    pipeline.build(pipeline.models)
    assert seen == {(True, torch.float32), (False, torch.bfloat16)}
    assert json.loads(Path(pipeline.plan.path(pipeline.models[0]), "config.json").read_text())["dtype"] == "bfloat16"
