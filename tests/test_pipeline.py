"""The stage graph and its cache, in one process, with tiny models."""

import json
import shutil
from dataclasses import fields

import pandas as pd
import pytest
from conftest import FEW, SAMPLE, fit_judge

import clseg
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings
from clseg.experiment.store import entries, prune
from clseg.notebook import Experiment
from clseg.report.figures import FIGURES
from clseg.report.page import report_page
from clseg.report.runs import read_rows
from clseg.settings import SETTINGS, MachineSettings, PreferenceSettings

SCL = {"train gcl", "train clseg", "train so", "train cr", "train rs"}
SO, CR, RS = ({f"negatives {kind}", f"train {kind}", "train clseg"} for kind in ("so", "cr", "rs"))
GCL = {"negatives gcl", "train gcl"}
FILTER = {"filter Story Cloze", "train reverser"} | RS
BASE = {"train base", "train control"} | SCL | SO | CR
TRAINED = BASE | RS | {"train counterfactual", "train reverser"}
MEASURES = {"endings", "surface", "overlap", "text_metrics", "cloze", "gold_likelihood", "fit", "crossed"}
WRITTEN = {"endings", "surface", "overlap", "text_metrics", "fit"}
COPY = object()  # stands for the same model with one more file, so with another revision
OTHER_JUDGE = object()

# For each setting: a new value, the stages of the method that it must invalidate, and PT's measures that it must.
EFFECTS = {
    "data_dir": (SAMPLE, set(), set()),
    "download": (False, set(), set()),
    "stories": (SAMPLE / "roc_train.csv", TRAINED - {"train reverser"} | GCL, MEASURES - {"cloze", "crossed"}),
    "columns": ("id=storyid", set(), set()),
    "eval_split": ("val", set(), MEASURES - {"cloze", "crossed"}),
    "max_train": (40, BASE | RS | GCL, set()),
    "max_test": (5, set(), MEASURES - {"cloze", "crossed"}),
    "max_judged": (5, set(), {"text_metrics", "gold_likelihood", "fit"}),
    "max_pairs": (5, {"train counterfactual"} | CR, set()),
    "max_cloze": (5, FILTER, {"cloze", "crossed"}),
    "max_val": (2, set(), set()),
    "warmup": (0.1, TRAINED, set()),
    "weight_decay": (0.1, TRAINED, set()),
    "validate_every": (2, BASE, set()),
    "select_by": ("accuracy", set(), set()),
    "max_sst2": (5, set(), set()),
    "control": (False, set(), set()),
    "sentiment_lr": (0.1, set(), set()),
    "stop": ("eos", SO | CR | RS, WRITTEN),
    "cloze_dev": (5, FILTER, set()),
    "systems": ("pt,so", set(), set()),
    "alpha": (0.5, SCL, set()),
    "model": (COPY, TRAINED, MEASURES),
    "counterfactual_model": (COPY, {"train counterfactual"} | CR, set()),
    "sentiment_model": (COPY, FILTER, set()),
    "train_sentiment": (True, {"train sentiment", "check sentiment"} | FILTER, set()),
    "scl_from": ("pt", SCL | {"train control"}, set()),
    "rs_tag": (False, FILTER, set()),
    "rs_filter": (False, FILTER, set()),
    "so_identity": (True, SO, set()),
    "gcl_cumulative": (True, GCL, set()),
    "filter_negatives": (False, SCL, set()),
    "plugin": (SAMPLE.parents[1] / "tests" / "pausing_plugin.py", set(), set()),
    "seed": (1, SCL | {"train control"}, set()),
    "helper_seed": (1, TRAINED | FILTER | GCL, MEASURES),
    "epochs": (2, SCL | {"train control"}, set()),
    "helper_epochs": (3, TRAINED, set()),
    "batch_size": (3, TRAINED, set()),
    "lr": (0.1, TRAINED, set()),
    "schedule": ("constant", TRAINED, set()),
    "clip": (2, TRAINED, set()),
    "lora_rank": (2, TRAINED, set()),
    "bf16": (False, TRAINED | FILTER, MEASURES),
    "max_compared": (5, set(), set()),
    "decoding": ("authors", set(), WRITTEN),
    "other_decodings": ("greedy", set(), set()),
    "negative_decoding": ("nucleus", SO | CR | RS, set()),
    "max_new_tokens": (7, SO | CR | RS, WRITTEN),
    "repetition_penalty": (1.2, SO | CR | RS, WRITTEN),
    "beams": (2, set(), set()),
    "top_p": (0.5, set(), set()),
    "temperature": (0.5, set(), set()),
    "recipe": ("openmeva", set(), set()),
    "nli_model": (COPY, set(), {"text_metrics"}),
    "judge_model": (OTHER_JUDGE, set(), {"fit"}),
    "second_judge": ("small", set(), set()),
    "measures": ("fit,cloze", set(), set()),
    "primary": ("cloze", set(), set()),
    "case_ids": ("sample-60", set(), set()),
} | {s.name: ({bool: True, str: "other"}.get(s.type, 7), set(), set()) for s in fields(MachineSettings)}
EFFECTS["report_to"] = ("tensorboard", set(), set())


def invalidated(before, after):
    old, new = (Pipeline(load_settings("sample", **changes)) for changes in (before, after))
    fresh = [stage for key, stage in new.stages.items() if key not in old.stages]
    return {s.name for s in fresh if s.kind not in MEASURES}, {s.kind for s in fresh if s.name.endswith(" pt")}


# Those that describe the system `hard` have a table of their own, in test_hard.py. Five need other settings
# or a chat model, and are below and in test_tuning.py, test_chat.py and test_prompts.py.
@pytest.mark.parametrize(
    "name",
    [
        name
        for name in SETTINGS
        if name not in {*vars(PreferenceSettings()), "keep_best", "patience", "chat", "lora_layers", "contexts_only"}
    ],
)
def test_a_setting_invalidates_exactly_what_depends_on_it(name, quick, tiny_judge, tmp_path):
    (value, method, measures), quick["judge_model"] = EFFECTS[name], tiny_judge
    if value is OTHER_JUDGE:
        value = fit_judge(quick["model"], (2,), tmp_path)
    if value is COPY:
        value = shutil.copytree(quick.get(name, quick["model"]), tmp_path / "copy")
        assert invalidated(quick, quick | {name: value}) == (set(), set())  # a model's path does not matter
        (value / "notes.json").write_text("{}")
    assert invalidated(quick, quick | {name: value}) == (method, measures)


def test_the_layers_of_the_adapters_count(quick):
    quick |= {"lora_rank": 2}
    assert invalidated(quick, quick | {"lora_layers": 1}) == (TRAINED, set())


@pytest.mark.parametrize("rule, name", [("beam", "beams"), ("nucleus", "top_p"), ("nucleus", "temperature")])
def test_a_rules_own_settings_count_when_it_is_used(quick, rule, name):
    quick |= {"decoding": rule}
    assert invalidated(quick, quick | {name: EFFECTS[name][0]}) == (set(), WRITTEN - {"fit"})


@pytest.mark.parametrize(
    "file, old, method, measures",
    [
        ("roc_train.csv", "cupcakes", BASE | RS | GCL, set()),
        ("roc_test.csv", "spring concert", set(), {"surface", "overlap", "text_metrics", "gold_likelihood"}),
        ("roc_val.csv", "second try", set(), set()),
        ("timetravel_train.jsonl", "straight", {"train counterfactual"} | CR, set()),
        ("sct_1.0_val.csv", "delighted", FILTER, set()),
    ],
)
def test_editing_one_story_invalidates_exactly_what_depends_on_it(quick, tmp_path, file, old, method, measures):
    folder = shutil.copytree(SAMPLE, tmp_path / "data")
    header, *rows = (folder / file).read_text().splitlines(keepends=True)
    (folder / file).write_text("".join([header, *rows[::-1]]))
    assert invalidated(quick, quick | {"data_dir": folder}) == (set(), set())  # row order does not matter
    assert old in "".join([header, *rows])
    (folder / file).write_text("".join([header, *rows]).replace(old, "changed"))
    assert invalidated(quick, quick | {"data_dir": folder}) == (method, measures)


def finished(out, preset="sample", **changes):
    Experiment(preset, out, **changes).report()
    return clseg.Run(out)


def test_a_sweep_reuses_helpers_and_is_pruned_only_when_idle(quick, tmp_path, capsys, monkeypatch):
    quick |= FEW | {"systems": "so"}
    first = finished(tmp_path / "first", **quick)
    capsys.readouterr()
    sweep = finished(tmp_path / "sweep", **quick, alpha="0,0.5,1", seed="0,1")
    made = [
        line.partition(" (")[0]
        for line in capsys.readouterr().err.splitlines()
        if line.startswith(("== train", "== negatives"))
    ]
    assert made == [f"== train so-alpha{name}" for name in ("0-seed1", "0.5-seed0", "0.5-seed1", "1-seed1")]
    assert sweep.endings("so-alpha1-seed0") == first.endings("so")
    rows, seeds = sweep.metrics["systems"], sweep.metrics["seeds"]
    assert rows["so-alpha0"]["gold_loss"] == rows["control"]["gold_loss"]
    assert rows["control"]["gold_loss"] == pytest.approx(
        sum(seeds[f"control-seed{n}"]["gold_loss"] for n in (0, 1)) / 2
    )
    with monkeypatch.context() as patch:
        patch.setattr("clseg.report.page.FIGURES", {"sweep": FIGURES["sweep"]})
        assert 'alt="The sweep over α"' in report_page(sweep)

    with pytest.raises(clseg.InputError, match="holds a finished run"):
        Experiment("sample", first.path, **quick, alpha=0.5)
    alive = Experiment("sample", first.path, **quick)
    store = alive.pipeline.store
    assert prune(store, days=1) == [] and prune(store, days=0)
    assert {entry.path.name for entry in entries(store)} == set(alive.pipeline.stages)
    alive.report()
    assert prune(store, days=0) and entries(store) == []
    assert clseg.load_model(first.path / "models" / "so")


@pytest.mark.parametrize("preset", ["paper", "authors"])
def test_the_big_presets_run_with_small_parts(quick, tmp_path, preset):
    run = finished(tmp_path / "run", preset, **quick, data_dir="sample", counterfactual_model="", systems="gcl,clseg")
    negatives = read_rows(run.path / "negatives.jsonl")
    assert {row["tag"] for row in negatives if row["kind"] == "rs"} <= ({0, 1} if preset == "paper" else {None})
    assert (run.path / "helpers" / "sentiment").exists() == (preset == "paper")
    assert len(run.stories) == {"paper": 12, "authors": 4}[preset]
    assert run.metrics["systems"]["clseg"]["signature"].startswith("openmeva")


@pytest.mark.whole_report
def test_the_pretrained_model_can_be_scored_with_nothing_trained(quick, tmp_path):
    run = finished(tmp_path / "run", **quick, systems="pt", control=False)
    assert list(run.metrics["systems"]) == ["pt", "copy_first", "copy_last"] and not run.metrics["verdict"]
    assert not [key for key in run.manifest["stages"] if key.startswith("model")]
    assert "<td>pt</td>" in (run.path / "report.html").read_text()


def test_own_stories_with_own_negatives_stay_text_in_the_report(quick, tmp_path, stories):
    rows = [{"context": s.prompt, "ending": f"=<b>50% & {s.ending}", "rejected": s.context[0]} for s in stories]
    pd.DataFrame(rows).to_csv(tmp_path / "mine.csv")
    run = finished(tmp_path / "run", **quick, stories=tmp_path / "mine.csv", systems="own", lora_rank=2)
    assert run.metrics["negatives"]["own"]["used"] == 40 and "own" in run.metrics["verdict"]
    assert json.loads((run.path / "losses.json").read_text())["systems"]["own"][0]["unlikelihood"] > 0
    assert "=&lt;b&gt;50% &amp;" in (run.path / "report.html").read_text()
    assert "'=<b>50%" in (run.path / "tables" / "table4.csv").read_text()
    assert r"=\textless{}b\textgreater{}50\% \&" in (run.path / "tables" / "table4.tex").read_text()


def test_editing_a_plugin_invalidates_only_its_own_systems(quick, tmp_path):
    plugin = tmp_path / "edited.py"
    plugin.write_text(EFFECTS["plugin"][0].read_text() + "\n# edited")
    quick |= {"plugin": EFFECTS["plugin"][0], "systems": "so,pausing"}
    assert invalidated(quick, quick | {"plugin": plugin})[0] == {"negatives halves", "train pausing"}


def test_a_folder_of_other_files_is_left_alone(quick, tmp_path):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(clseg.InputError, match="not a clseg run"):
        Experiment("sample", tmp_path, **quick)


def test_negatives_are_compared_with_the_base_model_on_as_many_stories_as_asked(quick, tmp_path):
    Experiment("sample", tmp_path / "run", **quick | FEW, systems="so", max_compared=5).report()
    counts = clseg.Run(tmp_path / "run").metrics["negatives"]["so"]
    assert counts["equals_base"] <= counts["compared"] == 5 < counts["count"]
    assert "out of" in (tmp_path / "run" / "tables" / "negatives.csv").read_text()
