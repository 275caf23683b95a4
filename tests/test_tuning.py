"""Training by validation, sweeps, and the trackers that watch them."""

import copy
import filecmp
from dataclasses import replace

import pytest
import torch
from conftest import breaking_objective
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import clseg
from clseg.engine.loop import rate
from clseg.experiment.pipeline import Pipeline, in_order
from clseg.experiment.presets import load_settings
from clseg.experiment.store import Role
from clseg.method.training import validation_scores
from clseg.notebook import Experiment
from clseg.report import figures
from clseg.settings import Training


@pytest.fixture
def overfitting(tiny, stories):
    """Train a copy on four stories, at a rate at which validation soon gets worse."""
    few = [replace(story, negatives={"copy": story.context[0]}) for story in stories[:4]]

    def go(**options):
        model, usual = (
            copy.deepcopy(tiny[0]),
            {"epochs": 40, "lr": 3e-2, "validation": stories[4:12], "validate_every": 3},
        )
        return model, clseg.train(model, tiny[1], few, **usual | options)

    return go


def losses(log):
    return {step: entry["validation/loss"] for step, entry in enumerate(log, 1) if "validation/loss" in entry}


def test_validating_changes_no_weight_and_follows_gold_and_negatives(overfitting):
    (watched, log), (plain, _) = overfitting(epochs=10), overfitting(epochs=10, validation=(), validate_every=0)
    torch.testing.assert_close(watched.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert list(losses(log)) == [3, 6, 9, 10] and len(log[2]["validation/endings"]) == 3
    assert log[-1]["log p/gold"] > log[2]["log p/gold"] > log[-1]["log p/negatives"]


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("option", [{"keep_best": True}, {"patience": 2}])
def test_the_best_weights_are_kept(overfitting, tiny, stories, option, lora_rank):
    model, log = overfitting(**option, lora_rank=lora_rank, lr=0.2 if lora_rank else 3e-2)
    best = min(losses(log), key=losses(log).get)
    assert best < len(log) == (40 if "keep_best" in option else best + 6) and log[best - 1]["validation/kept"]
    assert validation_scores(model, tiny[1], stories[4:12])["validation/loss"] == pytest.approx(losses(log)[best], 1e-5)


def test_every_option_resumes_exactly(overfitting, tmp_path):
    options = {"patience": 3, "warmup": 0.1, "schedule": "cosine", "weight_decay": 0.1, "checkpoint_seconds": 0}
    whole, log = overfitting(**options)
    breaking, calls = breaking_objective(at_call=len(log) - 1)  # after the best step, whose weights must survive
    with pytest.raises(KeyboardInterrupt):
        overfitting(**options, objective=breaking, checkpoint=tmp_path / "checkpoint")
    resumed, again = overfitting(**options, objective=breaking, checkpoint=tmp_path / "checkpoint")
    assert again == log and len(calls) == len(log) + 1 < 40
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    with pytest.raises(clseg.InputError, match="other stories or settings"):
        overfitting(**options | {"warmup": 0.2}, objective=breaking, checkpoint=tmp_path / "checkpoint")


def test_warm_up_rises_to_the_rate_and_then_the_schedule_begins():
    config = Training(lr=1, warmup=0.5, schedule="linear")
    assert [rate(config, step, 6) for step in range(6)] == pytest.approx([1 / 4, 2 / 4, 3 / 4, 1, 2 / 3, 1 / 3])


def test_weight_decay_shrinks_matrices_only(tiny, stories):
    model, before = tiny[0], copy.deepcopy(tiny[0].state_dict())
    clseg.train(
        *tiny, stories[:2], objective=lambda scores, alpha: {"flat": 0 * scores.log_p[:, 0, 0]}, lr=0.1, weight_decay=2
    )
    for name, weight in model.named_parameters():
        torch.testing.assert_close(weight, before[name] * (0.8 if weight.dim() > 1 else 1))


@pytest.mark.whole_report
def test_a_sweep_chooses_on_validation_and_scores_only_the_winner(quick, tmp_path):
    quick |= {"systems": "ft,gcl", "lr": "1e-6,1e-2,3", "validate_every": 2, "patience": 2, "report_to": "tensorboard"}
    experiment = Experiment("sample", tmp_path / "run", **quick)
    experiment.report()
    run, pipeline = clseg.Run(tmp_path / "run"), experiment.pipeline
    for model in "base", "gcl", "control":
        trials = [row for row in run.metrics["tuning"] if row["model"] == model]
        assert [row["values"] for row in trials] == ["lr 1e-06", "lr 0.01", "lr 3"]
        assert [row for row in trials if row["chosen"]] == [min(trials, key=lambda row: row["validation/loss"])]
    assert [row["chosen"] for row in run.metrics["tuning"][:3]] == [False, True, False]
    assert not [s for s in pipeline.measures if any(other.role is Role.TRIAL for other in s.inputs.values())]
    alone = Pipeline(load_settings("sample", **quick | {"lr": 1e-2})).models[0]
    assert filecmp.cmp(
        run.path / "models/ft/model.safetensors", f"{pipeline.plan.path(alone)}/model.safetensors", False
    )
    assert run.manifest["settings"]["lr"] == [1e-6, 1e-2, 3] and list(run.systems.index)[:3] == ["ft", "gcl", "control"]
    titles = [panel.get_title() for panel in figures.validation(run).axes]
    assert sorted(titles) == ["log p: gold", "log p: negatives", "validation: loss"]
    assert all(f">{title}</h2>" in (run.path / "report.html").read_text() for title in ("Validation", "Tuning"))

    Experiment("sample", tmp_path / "cached", **quick).report()
    for folder in (
        run.path / "logs" / "base-lr0.01",
        tmp_path / "cached" / "logs" / "base-lr0.01",
        run.path / "logs" / "base",
    ):
        events = EventAccumulator(str(folder)).Reload()
        curve = {point.step: point.value for point in events.Scalars("validation/loss")}
        assert curve == pytest.approx(losses(pipeline.plan.result(alone)))
        assert "→" in events.Tensors("validation/endings/text_summary")[0].tensor_proto.string_val[0].decode()


def test_choosing_never_reads_a_test_story(quick):
    def keys(**changes):
        return list(in_order(Pipeline(load_settings("sample", **quick | {"lr": "1e-4,1e-3"} | changes)).models))

    assert keys() == keys(max_test=3) != keys(max_val=2)
    assert len({tuple(keys(validate_every=2, **more)) for more in ({}, {"keep_best": True}, {"patience": 1})}) == 3
    pipeline = Pipeline(
        load_settings("sample", **quick, sharpness="1,2", systems="hard", select_by="accuracy", cloze_dev=5)
    )
    assert [trial.subject for trial in pipeline.having(Role.TRIAL)] == ["hard-sharpness1", "hard-sharpness2"]
    assert {story.id for story in pipeline.data.validation} <= {f"cloze-{n:02}" for n in range(1, 21)}


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"lr": "1e-4,0"}, "lr must be above 0"),
        ({"lora_rank": "8,0", "lora_layers": 1}, "set lora_rank"),
        ({"warmup": 100}, "warmup must be at least 0 and at most 1"),
        ({"weight_decay": -1}, "weight_decay must be at least 0"),
        ({"patience": "0,2"}, "set validate_every"),
        ({"validate_every": 2, "select_by": "accuracy"}, "set cloze_dev"),
        ({"dpo_beta": "0.1,0.2"}, "no model of this run depends on it"),
        ({"report_to": "tensorbord"}, "did you mean 'tensorboard'"),
        ({"report_to": "wandb"}, "pip install wandb"),
        ({"chat": True}, "has no chat template"),
    ],
)
def test_bad_values_are_refused_before_any_work(quick, tmp_path, monkeypatch, changes, cause):
    monkeypatch.setattr("accelerate.tracking.get_available_trackers", lambda: ["tensorboard"])
    with pytest.raises(clseg.InputError, match=cause):
        Experiment("sample", tmp_path / "run", **quick | changes)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fault", ["training", "validation"])
def test_a_sweep_goes_on_without_a_trial_that_diverges(quick, tmp_path, monkeypatch, fault):
    found = iter([float("nan"), 5.0])
    if fault == "validation":
        monkeypatch.setattr("clseg.experiment.tuning.validation_scores", lambda *_: {"validation/loss": next(found)})
    rate = 1e30 if fault == "training" else 1e-2
    quick |= {"systems": "ft", "control": False, "max_test": 2, "lr": (rate, 1e-3)}
    Experiment("sample", tmp_path / "run", **quick).report()
    run = clseg.Run(tmp_path / "run")
    assert [row["chosen"] for row in run.metrics["tuning"]] == [False, True]
    assert f"the trial with lr {rate:g} diverged" in (run.path / "report.html").read_text()


def test_a_run_stops_if_nothing_but_divergence_is_left(quick, tmp_path):
    for rates, cause in ("1e30", "not finite at step"), ("1e30,1e31", "every trial diverged"):
        with pytest.raises(FloatingPointError, match=cause):
            Experiment("sample", tmp_path / "run", **quick | {"systems": "ft", "lr": rates}).report()
