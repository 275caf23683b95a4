"""The checks that need a GPU, on a random gpt2-medium so that they run offline. Without one, a toy stands in."""

import copy
from dataclasses import replace

import pytest
import torch
from conftest import breaking_objective

import clseg
from clseg.bench.contests import SHAPES, random_gpt2, read_corpus
from clseg.engine.loop import Stepper, fit
from clseg.engine.packing import encode
from clseg.engine.scoring import log_likelihoods, score_endings
from clseg.method.scl import unlikelihood
from clseg.method.training import TokenizedExample, preference_loss
from clseg.settings import Training

GPU = torch.cuda.is_available()


@pytest.fixture(scope="module")
def medium():
    stories = read_corpus("")
    model, tokenizer = random_gpt2(stories, **SHAPES["medium" if GPU else "toy"])
    return (
        model,
        tokenizer,
        [replace(s, negatives=dict(zip("abc", s.context, strict=False))) for s in stories[: 32 if GPU else 2]],
    )


def test_packed_rows_match_the_oracle(medium):
    model, tokenizer, stories = medium
    results = []
    for packed in True, False:
        loss = sum(unlikelihood(score_endings(model, encode(tokenizer, stories[:4], 1024), packed), 1).values()).mean()
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_training_resumes(medium, tmp_path):
    model, tokenizer, stories = medium
    examples = [TokenizedExample(story.id, [story]) for story in encode(tokenizer, stories, 1024)]

    def train(objective, checkpoint=None):  # `clseg.train` needs joblib for a checkpoint, and a bare node lacks it
        config = Training(epochs=30, checkpoint_seconds=0)
        return fit(copy.deepcopy(model), examples, preference_loss(objective, 1.0), config, checkpoint)

    breaking, calls = breaking_objective(at_call=28)
    with pytest.raises(KeyboardInterrupt):
        train(breaking, tmp_path / "checkpoint")
    resumed = train(breaking, tmp_path / "checkpoint")
    unbroken = train(unlikelihood)
    assert len(calls) <= 28 + 5 and resumed[-1] == pytest.approx(unbroken[-1], rel=0.05, abs=1e-3)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
def test_a_step_never_waits_for_the_gpu(medium):
    model, tokenizer, stories = medium
    stepper = Stepper(copy.deepcopy(model).train(), preference_loss(unlikelihood, 1.0), Training(clip=1.0))
    batch = [TokenizedExample(story.id, [story]) for story in encode(tokenizer, stories, 1024)]
    stepper(batch, 0, 1e-5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = stepper(batch, 1, 1e-5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert terms["likelihood"].dtype == torch.float32 and terms["likelihood"].isfinite()


def test_gradients_are_numbers_at_every_width(medium):
    model, tokenizer, stories = medium
    stepper = Stepper(copy.deepcopy(model).train(), preference_loss(unlikelihood, 1.0), Training())
    (story,) = encode(tokenizer, stories[:1], 1024)
    for extra in range(130 if GPU else 3):
        longer = replace(story, context=story.context + [5] * extra)
        stepper([TokenizedExample(story.id, [longer])] * 2, extra, 1e-6)
    assert all(weight.isfinite().all() for weight in stepper.weights)


def test_scores_in_bfloat16_are_near_those_in_float32(medium):
    rounded = log_likelihoods(*medium, bf16=True)
    torch.testing.assert_close(rounded, log_likelihoods(*medium), atol=0.05, rtol=0)


def test_batches_shrink_when_memory_runs_out(medium):
    model, tokenizer, stories = medium
    options = {"stop": "eos", "max_new_tokens": 4}

    def refuse(layer, inputs):
        if len(inputs[0]) > 1 and inputs[0].shape[1] > 20:
            raise torch.OutOfMemoryError

    expected = clseg.generate(model, tokenizer, stories[:2], **options)
    with model.get_input_embeddings().register_forward_pre_hook(refuse):
        assert clseg.generate(model, tokenizer, stories[:2], **options) == expected
