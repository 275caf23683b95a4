"""Equation 4 on packed rows, against the plain oracle and against values worked out on paper."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import clseg
from clseg.data.story import CAKE
from clseg.engine.packing import Encoded, attention_mask, encode, pack
from clseg.engine.scoring import OutputLayer, Scores, can_pack, has_plain_head, log_odds, score_endings
from clseg.method.scl import unlikelihood

MIXED = [
    replace(CAKE, id="none", negatives={}),
    clseg.Story("one", ("It rained.",), "We went home!", {"long": "We stayed out and sang in the sun all day long."}),
    replace(CAKE, id="five", negatives={str(n): " ".join(["No."] * n) for n in range(1, 6)}),
]
SIZE = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.3}
LLAMA = SIZE | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 16, "head_dim": 4}
LLAMA |= {"bos_token_id": 1, "eos_token_id": 2}

tokens = st.lists(st.integers(0, 63), min_size=1, max_size=9)
batches = st.lists(st.builds(Encoded, st.just("s"), tokens, st.lists(tokens, min_size=1, max_size=5)), min_size=1)
BATCH = [Encoded("a", [*range(3, 20)], [[4, 5, 6, 2], [7, 2], [9, 8, 7, 6, 5, 2]]), Encoded("b", [5], [[0, 2]])]


def built(config, **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def assert_matches_oracle(model, batch, tolerance=1e-4):
    results = []
    for packed in True, False:
        loss = sum(unlikelihood(score_endings(model, batch, packed), 1.0).values()).mean()
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)])
    torch.testing.assert_close(results[0], results[1], atol=tolerance, rtol=1e-4)


@cache
def packing_model(family, attention):
    gpt2 = transformers.GPT2Config(**SIZE, n_head=2, bos_token_id=1, eos_token_id=2)
    return built(gpt2 if family == "gpt2" else transformers.LlamaConfig(**LLAMA), attn_implementation=attention)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@settings(max_examples=12)
@given(batch=batches)
def test_packed_rows_give_the_oracles_loss_and_gradients(family, attention, batch):
    model = packing_model(family, attention)
    assert can_pack(model)
    assert_matches_oracle(model, batch[:6])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_pack(name):
    model, tokenizer = clseg.load_model(name)
    assert can_pack(model)
    assert_matches_oracle(model, encode(tokenizer, [CAKE, MIXED[1]], 1024))


@pytest.mark.parametrize(
    "config",
    [
        transformers.MambaConfig(**SIZE, state_size=4),
        transformers.BloomConfig(**SIZE, n_head=2),
    ],
    ids=["recurrent", "no position ids"],
)
def test_a_model_that_cannot_pack_takes_the_plain_path(config):
    model = built(config)
    with pytest.warns(UserWarning, match="plain path"):
        assert not can_pack(model)
    assert_matches_oracle(model, BATCH)


@pytest.mark.parametrize(
    "config",
    [
        transformers.Gemma2Config(**LLAMA, final_logit_softcapping=1.0),
        transformers.Gemma2Config(**LLAMA, final_logit_softcapping=300.0),  # too gentle to show in small logits
        transformers.GraniteConfig(**LLAMA, logits_scaling=8.0),
        transformers.CohereConfig(**LLAMA, logit_scale=0.0625),
    ],
    ids=["capped", "gently capped", "divided", "multiplied"],
)
def test_a_model_that_changes_its_logits_is_packed(config):
    model, passes = built(config), []
    assert can_pack(model) and not has_plain_head(model)
    model.get_output_embeddings().weight.data *= 30
    assert_matches_oracle(model, BATCH, tolerance=1e-2)
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    score_endings(model, BATCH)
    assert len(passes) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_probe_tells_a_fault_from_half_precision(dtype):
    llama = built(transformers.LlamaConfig(**LLAMA)).to(dtype)
    assert can_pack(llama) and {weight.dtype for weight in llama.parameters()} == {dtype}
    deaf = built(transformers.GPT2Config(**SIZE, n_head=2, bos_token_id=1, eos_token_id=2)).to(dtype)
    deaf.transformer.register_forward_pre_hook(lambda m, a, k: (a, k | {"position_ids": None}), with_kwargs=True)
    with pytest.warns(UserWarning, match="plain path"):
        assert not can_pack(deaf)


def test_a_sliding_window_is_not_overridden():
    assert_matches_oracle(built(transformers.MistralConfig(**LLAMA, sliding_window=12)), BATCH)


@given(batch=batches)
def test_each_target_sees_exactly_its_own_past(batch):
    packed = pack(batch, torch.device("cpu"))
    visible, width = attention_mask(packed, torch.float32)[:, 0] == 0, packed.input_ids.shape[1]
    pasts = [story.context + ending[:n] for story in batch for ending in story.endings for n in range(len(ending))]
    assert packed.targets.tolist() == [token for story in batch for ending in story.endings for token in ending]
    for place, past in zip(packed.predictors.tolist(), pasts, strict=True):
        row, column = divmod(place, width)
        assert packed.input_ids[row, visible[row, column]].tolist() == past
        assert packed.position_ids[row, visible[row, column]].tolist() == list(range(len(past)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", [log_odds, lambda z, t: OutputLayer.apply(z, torch.eye(2, dtype=z.dtype), t)])
def test_a_saturated_negative_keeps_its_loss_and_gradient(way, dtype):
    logits = torch.tensor([[30.0, 0.0], [300.0, 0.0]], dtype=dtype, requires_grad=True)
    odds = way(logits, torch.tensor([0, 0])).expand(1, 2, 2)
    scores = Scores(odds, torch.zeros(1, 2, 2), torch.tensor([[[True, False], [True, False]]]))
    loss = unlikelihood(scores, 1.0)["unlikelihood"].sum()
    loss.backward()
    assert loss.item() == pytest.approx(30.0)
    assert logits.grad.tolist() == [[1, -1], [0, 0]]


def test_the_loss_is_a_mean_of_story_means():
    p = torch.tensor([[[-1.0, -9, -9]], [[-3.0, -3, -3]]]).exp()
    mask = torch.tensor([[[True, False, False]], [[True, True, True]]])
    assert sum(unlikelihood(Scores(p.logit(), mask, mask), 1.0).values()).mean().item() == pytest.approx(2.0)


def test_each_story_averages_over_its_own_negatives(tiny):
    model, tokenizer = tiny

    def p(story, text):
        context, ending = tokenizer.encode(story.prompt), [*tokenizer.encode(" " + text), tokenizer.eos_token_id]
        logits = model(torch.tensor([context + ending], device=model.device)).logits[0, len(context) - 1 : -1]
        return logits.softmax(-1)[range(len(ending)), ending]

    expected = [
        -p(s, s.ending).log().mean()
        - sum(500 * (-p(s, n)).log1p().mean() / len(s.negatives) for n in s.negatives.values())
        for s in MIXED
    ]
    assert clseg.scl_loss(model, tokenizer, MIXED, alpha=500).item() == pytest.approx(sum(expected).item() / 3, 1e-5)


@pytest.mark.slow
def test_token_zero_and_end_of_text_are_learnt_and_padding_is_not(distilgpt2):
    model, tokenizer = distilgpt2
    scores = score_endings(model, encode(tokenizer, MIXED[:2], 1024))
    learnt = scores.tokens[1, 0][scores.mask[1, 0]].tolist()
    assert learnt == [*tokenizer.encode(" We went home"), 0, tokenizer.eos_token_id]
    assert scores.mask.shape[2] > len(learnt)


def test_a_long_context_loses_its_oldest_tokens(tiny):
    model, tokenizer = tiny
    story = replace(CAKE, context=CAKE.context * 20)
    with pytest.warns(UserWarning, match="story cake: cut the oldest"):
        (encoded,) = encode(tokenizer, [story], 256)
        assert math.isfinite(clseg.scl_loss(model, tokenizer, [story]).item())
    assert encoded.context == tokenizer.encode(story.prompt)[-len(encoded.context) :]
    assert tokenizer.decode(encoded.endings[0][:-1]) == " " + CAKE.ending
    with pytest.raises(clseg.InputError, match="story cake: its ending leaves no room"):
        encode(tokenizer, [replace(CAKE, ending=story.prompt)], 256)


def test_bfloat16_autocast_stays_close_with_a_float32_loss(tiny):
    model, tokenizer = tiny
    exact = clseg.scl_loss(model, tokenizer, MIXED)
    with torch.autocast(model.device.type, torch.bfloat16):
        loss = clseg.scl_loss(model, tokenizer, MIXED)
    gradients = [torch.autograd.grad(value, model.lm_head.weight)[0].flatten() for value in (exact, loss)]
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(exact.item(), rel=0.01)
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99
