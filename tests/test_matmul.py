"""oneDNN's products against PyTorch's own, on any processor that has the library."""

from unittest.mock import Mock

import pytest
import torch
import transformers

from clseg.engine import matmul
from clseg.engine.kernels import fast_kernels
from clseg.engine.loop import prepared
from clseg.engine.packing import Encoded
from clseg.engine.scoring import score_endings
from clseg.settings import Training

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")

SIZE = {"vocab_size": 5000, "hidden_size": 256, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SIZE, n_head=2),
    "llama": transformers.LlamaConfig(**SIZE, num_attention_heads=2, intermediate_size=256),
}
BATCH = [Encoded("a", [*range(3, 20)], [[4, 5, 4999, 2], [7, 2]]), Encoded("b", [5], [[0, 2]])]


@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}, {"lora_rank": 4}], ids=str)
@pytest.mark.parametrize("family", CONFIGS)
def test_onednn_gives_the_same_loss_and_gradients(monkeypatch, family, options):
    results, calls = [], []
    onednn = Mock(wraps=torch.ops.mkldnn._linear_pointwise)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", onednn)
    for faster in False, True:
        monkeypatch.setattr(matmul, "_onednn_is_faster", lambda faster=faster: faster)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family])
        with prepared(model, Training(**options)):
            scores = score_endings(model, BATCH)
            loss = scores.per_ending(scores.log_p).mean()
            loss.backward()
            results.append([loss, *(weight.grad for weight in model.parameters() if weight.requires_grad)])
        calls.append(onednn.call_count)
    assert calls[0] == 0 < calls[1]
    torch.testing.assert_close(results[0], results[1], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shape", [(4, 1), (2, 3)])
def test_a_few_rows_give_the_same_with_the_weight_first(monkeypatch, shape):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"]).eval()
    model.lm_head.bias = torch.nn.Parameter(torch.randn(5000))
    ids, results, calls = torch.randint(5000, shape), [], []
    monkeypatch.setattr(matmul, "_onednn_is_faster", lambda: False)
    for amd in False, True:
        monkeypatch.setattr(matmul, "_is_amd", lambda amd=amd: amd)
        with torch.no_grad(), fast_kernels(model), torch.profiler.profile() as profiler:
            results.append(model(ids).logits)
        calls.append(sum(event.name == "aten::linear" for event in profiler.events()))
    assert calls[1] == 0 < calls[0]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


@pytest.mark.skipif(not matmul.cpu_has_bfloat16(), reason="needs bfloat16 instructions")
def test_a_laid_out_weight_gives_the_layers_output():
    layer = torch.nn.Linear(256, 128).requires_grad_(False)
    rows = torch.randn(6, 256).bfloat16()
    found = matmul.rounded_layer(rows, matmul.laid_out(layer.weight), layer.bias)
    torch.testing.assert_close(found.float(), layer(rows.float()), atol=0.02, rtol=0)
