"""Models and stages that are not whole are refused or made again."""

import shutil
import socket
from pathlib import Path

import peft
import pytest
import torch
from conftest import SAMPLE, flags
from safetensors.torch import load_file, save_file

import clseg
from clseg.cli import main
from clseg.evaluation import lexicons
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.plan import write_in_shards
from clseg.experiment.presets import load_settings
from clseg.experiment.store import Stage, Store
from clseg.notebook import Experiment


def cut(path, size=1000):
    with path.open("r+b") as file:
        file.truncate(size)


def flip(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def reweigh(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(
        weights, next(name for name in sorted(weights) if name.endswith("weight") and "layer" in name or "mlp" in name)
    )
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


FAULTS = {
    "no tokenizer": lambda folder: [path.unlink() for path in folder.glob("tokenizer*")],
    "no vocabulary": lambda folder: (folder / "tokenizer.json").unlink(),
    "cut tokenizer": lambda folder: cut(folder / "tokenizer.json"),
    "no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "cut weights": lambda folder: cut(folder / "model.safetensors"),
    "a weight missing": lambda folder: reweigh(folder, lambda weights, name: weights.pop(name)),
    "a weight misshapen": lambda folder: reweigh(folder, lambda weights, name: weights.update({name: torch.ones(3)})),
    "cut configuration": lambda folder: cut(folder / "config.json", 50),
}


@pytest.mark.parametrize("setting", ["model", "counterfactual_model", "nli_model", "sentiment_model"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_is_not_whole_is_refused_before_any_work(quick, tmp_path, capsys, fault, setting):
    broken = shutil.copytree(quick.get(setting, quick["model"]), tmp_path / "broken")
    FAULTS[fault](broken)
    with pytest.raises(clseg.InputError, match="broken"):
        Experiment("sample", tmp_path / "run", **quick | {setting: broken})
    assert [path.name for path in tmp_path.iterdir()] == ["broken"]
    if setting == "model":
        capsys.readouterr()
        assert main(["cloze", str(broken), str(SAMPLE / "sct_1.0_test.csv")]) == 2
        out, err = capsys.readouterr()
        assert out == "" and err.count("\n") == 1


def test_every_command_loads_an_adapter(tiny, quick, tmp_path, stories):
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["c_attn"], fan_in_fan_out=True)
    before, adapted = clseg.scl_loss(*tiny, stories[:2]).item(), peft.get_peft_model(tiny[0], config).eval()
    adapted.save_pretrained(folder := tmp_path / "adapter")
    expected = clseg.scl_loss(adapted, tiny[1], stories[:2]).item()
    assert clseg.scl_loss(*clseg.load_model(folder), stories[:2]).item() == pytest.approx(expected) != before
    assert main(["cloze", str(folder), str(SAMPLE / "sct_1.0_test.csv")]) == 0
    Experiment("sample", tmp_path / "run", **quick | {"model": folder, "systems": "ft"}).report()
    trained = clseg.load_model(tmp_path / "run" / "models" / "ft")[0]
    assert not torch.equal(trained.transformer.wpe.weight, tiny[0].transformer.wpe.weight)
    cut(folder / "adapter_model.safetensors", 100)
    with pytest.raises(clseg.InputError, match="cannot load the adapter"):
        clseg.load_model(folder)


HARMS = {
    "cut model": lambda folder: cut(folder / "model" / "model.safetensors"),
    "no result": lambda folder: (folder / "result.json").unlink(),
    "no tokenizer": lambda folder: (folder / "model" / "tokenizer.json").unlink(),
    "cut record": lambda folder: cut(folder / "stage.json", 20),
    "one bit": lambda folder: flip(folder / "model" / "model.safetensors"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_stage_is_made_again_with_a_notice(quick, capsys, harm):
    pipeline = Pipeline(load_settings("sample", **quick, systems="ft", max_train=8))
    base = pipeline.models[0]
    pipeline.build([base])
    folder = pipeline.store.folder(base)
    weights = (folder / "model" / "model.safetensors").read_bytes()
    assert pipeline.store.has(base)
    HARMS[harm](folder)
    pipeline.build([base])
    assert "missing or damaged, so it is made again" in capsys.readouterr().err
    assert (folder / "model" / "model.safetensors").read_bytes() == weights and pipeline.plan.result(base)


def test_a_damaged_checkpoint_starts_its_stage_afresh(quick):
    pipeline = Pipeline(load_settings("sample", **quick, systems="ft", max_train=8))
    resume = pipeline.store.root / "partial" / pipeline.models[0].key / "resume"
    resume.mkdir(parents=True)
    (resume / "checkpoint.safetensors").write_bytes(b"cut")
    pipeline.build(pipeline.models[:1])
    assert pipeline.store.record(pipeline.models[0])["resumed"] is False


@pytest.mark.parametrize("harm", [lambda text: text[:-1], lambda text: b"", lambda text: bytes(len(text))])
def test_a_shard_that_was_not_wholly_written_is_written_again(stories, tmp_path, harm):
    asked = []

    def complete(some):
        asked.append(len(some))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return [story.id for story in some]

    some = stories[:40]
    stage = Stage("endings", "endings", {}, lambda folder: write_in_shards(complete, folder, "", some))
    with pytest.raises(KeyboardInterrupt):
        Store(tmp_path).build(stage, stage.make)
    first, _ = tmp_path.glob("partial/*/resume/*.json")
    first.write_bytes(harm(first.read_bytes()))
    Store(tmp_path).build(stage, stage.make)
    assert asked == [16, 16, 8, 16, 8]


def test_a_damaged_stage_is_listed_and_pruned(quick, capsys):
    pipeline = Pipeline(load_settings("sample", **quick, systems="ft", max_train=8))
    pipeline.build(pipeline.models)
    whole, damaged = map(pipeline.store.folder, pipeline.models)
    cut(damaged / "stage.json", 20)
    assert main(["cache", "--cache-dir", quick["cache_dir"]]) == 0
    assert f"damaged  {damaged.name}" in capsys.readouterr().out
    assert main(["cache", "prune", "--cache-dir", quick["cache_dir"]]) == 0
    assert whole.exists() and not damaged.exists()


def test_a_sentiment_model_that_predicts_one_class_is_refused_and_not_kept(quick, tmp_path):
    model, tokenizer = clseg.engine.models.load_classifier(quick["sentiment_model"])
    model.classifier.bias.data[1] = 1e4
    clseg.engine.models.save_model(model, tokenizer, tmp_path / "stuck")
    pipeline = Pipeline(
        load_settings("sample", **quick | {"sentiment_model": tmp_path / "stuck"}, train_sentiment=True)
    )
    with pytest.raises(clseg.InputError, match="predicts one class, with an accuracy of 50.0%"):
        pipeline.build(pipeline.stages.values())
    assert {row["state"] for row in pipeline.outline()} == {"would run"}


@pytest.mark.slow
@pytest.mark.parametrize("switch", ["setting", "environment"])
def test_offline_nothing_tries_the_network(quick, tmp_path, monkeypatch, capsys, distilgpt2, switch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network in this test")

    for name in "getaddrinfo", "create_connection":
        monkeypatch.setattr(socket, name, refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    for source in "_from_nltk", "_from_system":
        monkeypatch.setattr(lexicons, source, lambda: None)
    if switch == "environment":  # which the hub's library reads once, at import
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    quick |= {"download": switch != "setting", "systems": "pt", "control": False, "max_test": 2, "max_cloze": 2}
    lexicons.wordnet.cache_clear()
    try:
        Experiment("sample", tmp_path / "run", **quick | {"model": "distilbert/distilgpt2"}).report()
    finally:
        lexicons.wordnet.cache_clear()
    assert clseg.Run(tmp_path / "run").metrics["systems"]["pt"]["signature"].endswith("no-synonyms")
    for missing in {"model": "someone/absent"}, {"data_dir": tmp_path / "empty"}, {"stories": "someone/stories"}:
        assert main(["run", "--dry-run", *flags(quick | missing)]) == 2
    assert attempts == [] and not Path(tmp_path, "empty").exists()
