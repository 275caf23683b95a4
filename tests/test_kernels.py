"""The CPU's own kernels and bfloat16, against PyTorch's kernels in float32."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers
from conftest import breaking_objective
from torch.nn.functional import cosine_similarity, scaled_dot_product_attention

import clseg
from clseg.bench.contests import random_gpt2
from clseg.engine import kernels, matmul, models
from clseg.engine.decoding import Rule, write_endings
from clseg.engine.models import has_bfloat16, precision
from clseg.engine.packing import Encoded, attention_mask, pack
from clseg.engine.scoring import log_likelihoods, score_endings
from clseg.experiment.pipeline import Pipeline
from clseg.experiment.presets import load_settings
from clseg.settings import Decoding

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these kernels are for a CPU")


SIZE = {"vocab_size": 5000, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZE |= {"intermediate_size": 256, "bos_token_id": 1, "eos_token_id": 2}
BATCH = [Encoded(str(n), [*range(3, n)], [[4, 5, 4999, 2], [7, 2]]) for n in (30, 14, 17, 4, 25)]


@pytest.fixture
def bfloat16(monkeypatch):
    """Take the bfloat16 path on any processor. One without instructions for it emulates them."""
    monkeypatch.setattr(models, "has_bfloat16", lambda model: True)


@pytest.mark.parametrize("p", [1e-9, 0.3])
def test_attention_story_by_story_is_attention_over_the_row(p, monkeypatch):
    mask = attention_mask(pack(BATCH, torch.device("cpu")), torch.float32)
    blocks, shape = kernels._blocks(mask), (len(mask), 2, mask.shape[2], 8)
    assert len(blocks) > len(mask)
    inputs, kept = [torch.randn(shape, requires_grad=True) for _ in range(3)], torch.rand(*shape[:3], shape[2]) > p
    pieces = (kept[row, :, span, span].byte() for row, span in blocks)
    monkeypatch.setattr(kernels, "_kept", lambda shape, p: next(pieces))
    ours = kernels.attention(*inputs, attn_mask=mask, dropout_p=p)
    theirs = ((inputs[0] @ inputs[1].mT / 8**0.5 + mask).softmax(-1) * kept / (1 - p)) @ inputs[2]
    gradients = [torch.autograd.grad(output.square().sum(), inputs) for output in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), atol=1e-4, rtol=1e-4)
    assert torch.allclose(ours, scaled_dot_product_attention(*inputs, attn_mask=mask), atol=1e-5) == (p < 0.1)


def test_dropout_follows_the_seed_and_passes_its_gradient_through_what_it_kept():
    values = torch.ones(999, requires_grad=True)
    torch.manual_seed(0)
    first, second = kernels.dropout(values, 0.5), kernels.dropout(values, 0.5)
    torch.manual_seed(0)
    assert torch.equal(kernels.dropout(values, 0.5), first) and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), values)[0], first) and set(first.tolist()) == {0, 2}
    assert torch.equal(kernels.dropout(values, 0.5, training=False), values)


def loss_and_gradient(model, packed, bf16):
    with precision(model, bf16):
        scores = score_endings(model, BATCH, packed)
    loss = scores.per_ending(scores.log_p).mean()
    return loss.item(), torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_wide_model_gets_the_oracles_loss_and_gradient(family, bf16, bfloat16):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZE)).eval()
    (loss, ours), (expected, theirs) = loss_and_gradient(model, True, bf16), loss_and_gradient(model, False, False)
    assert loss == pytest.approx(expected, rel=1e-3 if bf16 else 1e-6)
    error = (ours - theirs).norm() / theirs.norm()
    assert 1e-4 < error < 0.02 if bf16 else error < 1e-5


def test_an_encoder_loses_nothing_with_its_padding():
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZE)).eval()
    ids = torch.tensor([[5, 6, 7, 8], [9, 3, 0, 0]])
    with kernels.without_padding(model, ids > 0):
        ours = model(ids, attention_mask=ids > 0).logits
    theirs = model(ids, attention_mask=ids > 0).logits
    gradients = [torch.autograd.grad(logits.sum(), list(model.parameters())) for logits in (ours, theirs)]
    torch.testing.assert_close((ours, gradients[0]), (theirs, gradients[1]), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_gpt2s_large_logits_survive_bfloat16(distilgpt2, stories, bfloat16):
    seen, some = [], stories[:4]

    def watching(logits, *_):
        seen.append(logits[:, 262:2000])
        return logits.argmax(1)

    for bf16 in True, False:
        write_endings(*distilgpt2, some, Decoding(max_new_tokens=1, bf16=bf16), Rule(watching))
    rounded, exact = (logits[seen[1].isfinite()] for logits in seen)
    assert exact.max() < -40 and 0 < (rounded - exact).abs().mean() < 0.5
    assert cosine_similarity(*(logits.softmax(1) for logits in seen)).min() > 0.995
    scores = log_likelihoods(*distilgpt2, some, bf16=True)
    assert scores != (in_float32 := log_likelihoods(*distilgpt2, some))
    torch.testing.assert_close(scores, in_float32, atol=0.03, rtol=0)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}, {"gradient_checkpointing": True}], ids=str)
def test_a_wide_model_resumes_exactly(stories, tmp_path, options):
    model, tokenizer = random_gpt2(stories, n_embd=256, n_layer=1, n_head=4, vocab_size=2000)
    some = [replace(story, negatives={"a": story.context[0]}) for story in stories[:6]]
    options = options | {"batch_size": 2, "checkpoint_seconds": 0, "clip": 1.0}
    resumed, (breaking, calls) = copy.deepcopy(model), breaking_objective(at_call=3)
    with pytest.raises(KeyboardInterrupt):
        clseg.train(copy.deepcopy(model), tokenizer, some, objective=breaking, checkpoint=tmp_path / "c", **options)
    clseg.train(resumed, tokenizer, some, objective=breaking, checkpoint=tmp_path / "c", **options)
    clseg.train(model, tokenizer, some, **options)
    assert len(calls) == 4 and all(map(torch.equal, model.parameters(), resumed.parameters()))


def test_other_processors_keep_float32(monkeypatch):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("gpt2", **SIZE))
    for instructions, expected in ({"avx512_f": True}, False), ({"amx_bf16": True}, True):
        monkeypatch.setattr(matmul, "_processor", instructions.copy)
        assert has_bfloat16(model) == expected


def test_a_run_in_float32_reuses_no_models_work_from_bfloat16(quick):
    keys = [Pipeline(load_settings("sample", **quick, systems="pt", bf16=bf16)).stages for bf16 in (True, False)]
    shared = {keys[0][key].name for key in keys[0].keys() & keys[1].keys()}
    assert "overlap copy_last" in shared and not {"cloze pt", "endings pt", "text_metrics copy_last"} & shared
