"""One function and one row of a plugin reach the keys, the tables, the figures and the verdict."""

import shutil

import pytest
from conftest import SAMPLE

import clseg
from clseg.basics import write_jsonl
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings
from clseg.notebook import Experiment
from clseg.report import figures, tables
from clseg.report.runs import read_rows

EVERY_TABLE = """
from clseg import Negative

def echo(stories):
    return [Negative(story.id, text) for story in stories for text in story.context]

def opening(negatives, stories):
    return [n for n in negatives if n.text != stories[n.id].context[0]]

def push(scores, alpha, sharpness):
    return {"push": sharpness * alpha * scores.per_ending(scores.log_p)[:, 0]}

def runner_up(logits, seen, draws, config):
    return logits.topk(2).indices[:, 1]

def letters(endings):
    return [len(text) for text in endings]

def loss(model, tokenizer, stories):
    import clseg
    return [clseg.scl_loss(model, tokenizer, [story]).item() for story in stories]

NEGATIVES, FILTERS, OBJECTIVES = {"echo": echo}, {"opening": opening}, {"push": push}
RULES = {"second": {"function": runner_up, "reads": ()}}
MEASURES = {"letters": letters, "own_loss": {"function": loss, "label": "my loss", "better": -1, "group": "Mine"}}
"""
CHOSEN = {
    "systems": "hard",
    "hard_negatives": "echo",
    "filters": "opening",
    "hard_objective": "push",
    "decoding": "second",
}


def planned(quick, tmp_path, source, **changes):
    (tmp_path / "plugin.py").write_text(source)
    return Pipeline(load_settings("sample", **quick | changes, plugin=tmp_path / "plugin.py"))


def test_a_row_of_every_table_reaches_the_report(quick, tmp_path):
    (tmp_path / "plugin.py").write_text(EVERY_TABLE)
    shutil.copytree(SAMPLE, tmp_path / "split", ignore=shutil.ignore_patterns("p*", "s*", "t*", "re*", "*.md", "*val*"))
    more = [{"context": s.context[1:], "ending": s.ending} for s in clseg.read_stories(SAMPLE / "roc_train.csv")[:28]]
    write_jsonl(tmp_path / "split" / "more_test.jsonl", more)  # enough stories for a difference to be detected
    quick |= CHOSEN | {"plugin": tmp_path / "plugin.py", "lr": 1e-2, "epochs": 3, "stories": tmp_path / "split"}
    Experiment("sample", tmp_path / "run", **quick).report()
    run, (model, tokenizer) = clseg.Run(tmp_path / "run"), clseg.load_model(tmp_path / "run" / "models" / "hard")
    assert run.metrics["filters"]["hard_echo"] == {"candidates": 192, "not opening": 144, "kept": 48}
    endings = list(run.endings("hard").values())
    assert endings != clseg.generate(model, tokenizer, run.stories, max_new_tokens=6)
    assert tables.tables(run)["consistency"].loc["hard", "letters"] == sum(map(len, endings)) / 40
    assert "own_loss" not in run.metrics["systems"]["copy_last"] and "letters" in run.metrics["yardsticks"]["gold"]
    assert "my loss (lower is better)" in [panel.get_title() for panel in figures.differences(run).axes]
    assert "Mine: worse my loss" in run.metrics["verdict"]["hard"]


def test_editing_a_plugin_reruns_only_what_uses_it(quick, tmp_path):
    old, new = (planned(quick, tmp_path, EVERY_TABLE + edit, systems="pt") for edit in ("", "# edited"))
    assert {stage.kind for key, stage in new.stages.items() if key not in old.stages} == {"measure"}
    old, new = (planned(quick, tmp_path, EVERY_TABLE, **CHOSEN, sharpness=value) for value in (1, 2))
    assert old.models[0].key != new.models[0].key


@pytest.mark.parametrize(
    "source, message",
    [
        ("MEASURE = {'n': len}", "unknown table 'MEASURE'; did you mean 'MEASURES'"),
        ("import clseg\nSystems = {'a': clseg.System()}", "did you mean 'SYSTEMS'"),
        ("MEASURES = {'mine': {'function': len, 'lable': 'x'}}", r"MEASURES\['mine'\] must be a function, or a dict"),
        ("MEASURES = {'mine': lambda ending: []}", "unknown argument 'ending'; did you mean 'endings'"),
        ("MEASURES = {'cloze': lambda endings: []}", "'cloze' is built in"),
        ("OBJECTIVES = {'dpo': lambda scores, alpha: {}}", "'dpo' is built in"),
        ("RULES = ['glad', 'sad']", "rename it"),
    ],
)
def test_a_faulty_plugin_is_refused_before_any_work(quick, tmp_path, source, message):
    with pytest.raises(clseg.InputError, match=message):
        planned(quick, tmp_path, source)


def test_a_plugins_own_constants_are_not_tables(quick, tmp_path):
    source = "EDITS = {'up': str.upper}\nSPARE = {'a': 1}\nNEGATIVES = {'shout': lambda stories: [EDITS]}"
    assert "shout" in planned(quick, tmp_path, source).plan.catalogue.negatives


def test_a_plugins_reward_chooses_the_training_data_and_gives_no_verdict(quick, tmp_path):
    (tmp_path / "plugin.py").write_text("REWARDS = {'long': lambda stories, endings: [len(e) for e in endings]}")
    quick |= {"plugin": tmp_path / "plugin.py", "judge_model": "long", "systems": "hard", "max_train": 8}
    quick |= {"hard_negatives": "sampled", "candidates": 4, "fit_below": 100}
    Experiment("sample", tmp_path / "run", **quick).report()
    run = clseg.Run(tmp_path / "run")
    assert "fit" not in run.systems and run.metrics["primary"] == ""
    assert run.systems.training_reward["hard"] == pytest.approx(run.endings()["hard"].str.len().mean())
    negatives = read_rows(run.path / "negatives.jsonl")
    assert len(negatives) == 8 and all(row["reward"] == len(row["text"]) for row in negatives)
    assert {row["judge"] for row in negatives} == {run.metrics["judges"]["training_reward"]}
    assert "name a second_judge" in (run.path / "report.html").read_text()


def test_sample_negatives_uses_a_kinds_settings_and_refuses_other_arguments(stories, quick):
    plain, cumulative = (
        clseg.sample_negatives(stories, "gcl", gcl_cumulative=on, base=quick["model"]) for on in (0, 1)
    )
    assert plain != cumulative
    with pytest.raises(clseg.InputError, match="do not use decoding"):
        clseg.sample_negatives(stories, "so", base=quick["model"], decoding="nucleus")
