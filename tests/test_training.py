"""The loop: splitting, resuming, LoRA, and the errors that stop it."""

import copy
import math
import os
from dataclasses import replace
from itertools import pairwise

import datasets
import pandas as pd
import peft
import pytest
import torch
import transformers
from conftest import breaking_objective
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import clseg
from clseg.engine.loop import fit
from clseg.engine.models import layers_of, load_classifier
from clseg.engine.packing import encode
from clseg.engine.scoring import log_likelihoods, score_endings
from clseg.method.sentiment import labeller, train_sentiment
from clseg.settings import Training


@pytest.fixture
def paired(stories):
    return [replace(s, negatives={"other": other.ending}) for s, other in zip(stories[:11], stories[1:], strict=False)]


def trained(tiny, stories, **options):
    model = copy.deepcopy(tiny[0])
    return model, clseg.train(model, tiny[1], stories, **{"batch_size": 4, "lr": 1e-3, "bf16": False} | options)


def test_micro_batches_do_not_change_the_loss(tiny, paired):
    for module in tiny[0].modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    whole, split = (trained(tiny, paired, batch_size=11, epochs=3, micro_tokens=size)[1] for size in (9999, 70))
    assert sum(whole[0].values()) == pytest.approx(clseg.scl_loss(*tiny, paired).item(), rel=1e-5)
    assert whole[2] == pytest.approx(split[2], rel=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_broken_run_resumes_to_the_same_weights(tiny, paired, tmp_path, lora_rank):
    options = {"epochs": 2, "schedule": "linear", "clip": 1.0, "lora_rank": lora_rank}
    unbroken, log = trained(tiny, paired, **options)
    options |= {"checkpoint": tmp_path / "checkpoint", "checkpoint_seconds": 0}
    breaking, calls = breaking_objective(at_call=5)
    with pytest.raises(KeyboardInterrupt):
        trained(tiny, paired, objective=breaking, **options)
    resumed, resumed_log = trained(tiny, paired, objective=breaking, **options)
    assert len(calls) == 5 + 2 and resumed_log == log
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    for stories, changes in (
        (paired[1:], {}),
        (paired, {"alpha": 0.5}),
        ([replace(s, ending="No.") for s in paired], {}),
    ):
        with pytest.raises(clseg.InputError, match="other stories or settings"):
            trained(tiny, stories, **options | changes)


def interrupted(tiny, stories, **options):
    """Train the model itself until a Ctrl-C in the third step, and return a function that makes the same call."""
    options = {"batch_size": 4, "lr": 1e-3, "bf16": False, "checkpoint_seconds": 0} | options
    breaking, _ = breaking_objective(at_call=3)

    def again(model):
        return clseg.train(model, tiny[1], stories, objective=breaking, **options)

    with pytest.raises(KeyboardInterrupt):
        again(tiny[0])
    return again


@pytest.mark.parametrize("options", [{}, {"lora_rank": 8}, {"lora_rank": 8, "checkpoint_seconds": 300}], ids=str)
def test_the_same_call_on_the_same_object_gives_an_unbroken_runs_weights(tiny, paired, tmp_path, options):
    unbroken, log = trained(tiny, paired, **options)
    again = interrupted(tiny, paired, checkpoint=tmp_path / "checkpoint", **options)
    assert again(tiny[0]) == log
    torch.testing.assert_close(tiny[0].state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def test_a_model_that_changed_before_its_first_checkpoint_is_refused(tiny, paired, tmp_path):
    again = interrupted(tiny, paired, checkpoint=tmp_path / "checkpoint", checkpoint_seconds=300)
    with pytest.raises(clseg.InputError, match="left no checkpoint; load it again"):
        again(tiny[0])


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_is_refused_for_another_starting_model(tiny, paired, tmp_path, lora_rank):
    other = copy.deepcopy(tiny[0])
    other.transformer.wte.weight.data[7, 3] += 0.01
    again = interrupted(tiny, paired, checkpoint=tmp_path / "checkpoint", lora_rank=lora_rank)
    with pytest.raises(clseg.InputError, match="checkpoint: this checkpoint started from another model"):
        again(other)


@pytest.mark.parametrize("umask, mode", [(0o022, 0o644), (0o002, 0o664)])
def test_a_checkpoint_has_the_umasks_mode(tiny, paired, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        trained(tiny, paired[:1], checkpoint=tmp_path / "checkpoint", checkpoint_seconds=0)
    finally:
        os.umask(before)
    assert (tmp_path / "checkpoint").stat().st_mode & 0o777 == mode


def test_lora_leaves_a_plain_model_with_a_low_rank_change(tiny, paired, tmp_path, tiny_models):
    model, _ = trained(tiny, paired, lora_rank=2)
    model.save_pretrained(tmp_path)
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny_models / "gpt2", tmp_path))
    change = {name: after[name] - before[name] for name in after}
    assert not change["transformer.wte.weight"].any()
    assert torch.linalg.matrix_rank(change["transformer.h.0.mlp.c_fc.weight"], atol=1e-6) == 2
    assert all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_gradient_checkpointing_recomputes_and_changes_nothing(tiny, paired, lora_rank):
    calls = []
    tiny[0].transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    plain, _ = trained(tiny, paired, lora_rank=lora_rank)
    once = sum(calls)
    lean, _ = trained(tiny, paired, lora_rank=lora_rank, gradient_checkpointing=True)
    assert sum(calls) == 3 * once
    torch.testing.assert_close(lean.state_dict(), plain.state_dict())


def likelihood(model, examples):
    scores = score_endings(model, examples)
    return {"likelihood": -scores.per_ending(scores.log_p)[:, 0]}


NOISY = {
    "gpt2": {"resid_pdrop": 0.5},
    "llama": {"attention_dropout": 0.5},
    "opt": {"dropout": 0.5, "layerdrop": 0.5, "ffn_dim": 16, "word_embed_proj_dim": 16, "init_std": 0.3},
    "mixtral": {"router_jitter_noise": 0.5, "num_local_experts": 4},
    "falcon": {"hidden_dropout": 0.5},
}


def noisy_model(family, tokenizer):
    size = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    size |= {"num_key_value_heads": 2, "intermediate_size": 16, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **size, **NOISY[family], bos_token_id=0, eos_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("family", NOISY)
def test_without_dropout_nothing_is_random_and_layers_are_still_recomputed(tiny, paired, family):
    model = noisy_model(family, tiny[1])
    examples = encode(tiny[1], paired[:1], 256)
    ((exact, _),) = log_likelihoods(model, tiny[1], paired[:1])
    calls = []
    next(layers_of(model)[0].children()).register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))

    def run(dropout, **options):
        calls.clear()
        own = copy.deepcopy(model)
        log = fit(own, examples, likelihood, Training(bf16=False, epochs=2, **options), dropout=dropout)
        return own.state_dict(), log[0]["likelihood"], sum(calls)

    assert run(dropout=True)[1] != pytest.approx(-exact, abs=1e-4)
    plain, loss, passes = run(dropout=False)
    lean, lean_loss, lean_passes = run(dropout=False, gradient_checkpointing=True)
    assert loss == lean_loss == pytest.approx(-exact, abs=1e-5)
    assert lean_passes == 2 * passes > 0
    torch.testing.assert_close(lean, plain)


@pytest.mark.parametrize("family", [*NOISY, "lora dropout"])
def test_the_first_dpo_loss_is_log_two(tiny, paired, family):
    if family in NOISY:
        model = noisy_model(family, tiny[1])
    else:
        lora = peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False, fan_in_fan_out=True)
        model = peft.get_peft_model(tiny[0], lora)
    _, log = trained((model, tiny[1]), paired[:4], objective="dpo", gradient_checkpointing=True)
    assert sum(log[0].values()) == pytest.approx(math.log(2), abs=1e-5)


def steps_taken(config):
    """Each step's change to one weight, and the gradient that Adam was given, under a loss of slope 100."""
    model, weights, gradients = torch.nn.Linear(1, 1, bias=False), [], []
    model.device = model.weight.device

    def loss(model, examples):
        weights.append(model.weight.item())
        return {"slope": 100 * model.weight[0]}

    with register_optimizer_step_pre_hook(lambda *_: gradients.append(model.weight.grad.item())):
        fit(model, ["one example"], loss, config)
    return [before - after for before, after in pairwise([*weights, model.weight.item()])], gradients


@pytest.mark.parametrize(
    "schedule, shares",
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645])],
)
def test_the_schedule_sets_the_size_of_each_step(schedule, shares):
    sizes, _ = steps_taken(Training(epochs=4, lr=0.1, schedule=schedule))
    assert sizes == pytest.approx([0.1 * share for share in shares], abs=1e-5)


@pytest.mark.parametrize("clip, gradient", [(0, 100), (2, 2), (500, 100)])
def test_clip_caps_the_gradient(clip, gradient):
    assert steps_taken(Training(clip=clip))[1] == [pytest.approx(gradient)]


@pytest.mark.parametrize("dtype, lora_rank", [(torch.float16, 0), (torch.float16, 2), (torch.bfloat16, 0)])
def test_a_half_precision_model_learns_as_in_float32(tiny, paired, dtype, lora_rank):
    half = tiny[0].to(dtype)
    (ours, log), (full, expected) = (
        trained((model, tiny[1]), paired, lr=5e-5, lora_rank=lora_rank) for model in (half, copy.deepcopy(half).float())
    )
    assert log == expected
    torch.testing.assert_close(ours.state_dict(), full.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("table", [datasets.Dataset.from_list, pd.DataFrame])
def test_a_table_trains_as_its_stories_do(tiny, paired, table):
    given = table(
        [{"id": s.id, "context": s.prompt, "ending": s.ending, "rejected": s.negatives["other"]} for s in paired]
    )
    assert trained(tiny, given)[1] == trained(tiny, paired)[1]
    assert clseg.scl_loss(*tiny, given) == clseg.scl_loss(*tiny, paired)
    assert clseg.generate(*tiny, given, max_new_tokens=3) == clseg.generate(*tiny, paired, max_new_tokens=3)


def test_a_file_that_is_no_checkpoint_is_refused_and_kept(tiny, paired, tmp_path, tiny_models):
    for content in b"my notes", (tiny_models / "gpt2" / "model.safetensors").read_bytes():
        (tmp_path / "mine").write_bytes(content)
        with pytest.raises(clseg.InputError, match="mine: not a"):
            trained(tiny, paired, checkpoint=tmp_path / "mine", checkpoint_seconds=0)
        assert (tmp_path / "mine").read_bytes() == content


def test_a_loss_that_is_not_finite_names_the_step_and_stories(tiny, paired):
    with pytest.raises(FloatingPointError, match=r"step 1, on stories .*sample-01"):
        trained(tiny, paired[:3], objective=lambda scores, alpha: {"bad": scores.log_p[:, 0, 0] * torch.inf})


def test_running_out_of_memory_names_the_setting(tiny, paired):
    def too_large(scores, alpha):
        raise torch.OutOfMemoryError

    with pytest.raises(clseg.InputError, match="lower the setting micro_tokens"):
        trained(tiny, paired, objective=too_large)


@pytest.mark.parametrize("option", [{"epochs": 0}, {"schedule": "spiral"}, {"batch_size": -1}])
def test_senseless_options_are_refused(tiny, paired, option):
    with pytest.raises(clseg.InputError, match=next(iter(option))):
        trained(tiny, paired, **option)


def test_a_sentiment_model_can_be_trained(tiny_models):
    model, tokenizer = load_classifier(tiny_models / "sentiment")
    for rows in [("Mara was proud.", 1), ("The dog ate it.", 0)], [("Mara was proud.", 0), ("The dog ate it.", 1)]:
        train_sentiment(model, tokenizer, rows * 8, Training(epochs=30, lr=2e-2))
        assert labeller(model, tokenizer)([text for text, _ in rows]) == [label for _, label in rows]
