"""Tiny random models of the most used families: our loss and greedy endings against plain transformers'."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

import clseg
from clseg.data.story import CAKE
from clseg.engine.decoding import openings
from clseg.engine.models import save_model

WINDOW = 24
SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
SIZE |= {"max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LLAMA = {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 8}
SLIDING = LLAMA | {"sliding_window": WINDOW}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "gpt2": {},
    "llama": LLAMA,
    "mistral": SLIDING,
    "mixtral": SLIDING | EXPERTS,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": LLAMA,
    "qwen3_moe": LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma2": MIXED,
    "gemma3_text": MIXED,
    "gemma3": MIXED,  # with a vision tower
    "phi3": SLIDING,
    "smollm3": LLAMA | {"no_rope_layer_interval": 2},
    "olmo2": LLAMA,
    "gpt_neox": {"intermediate_size": 32},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.3},
    "bloom": {},
    "falcon": {},
    "granite": LLAMA | {"logits_scaling": 4.0},
    "cohere": LLAMA,
    "gpt_oss": MIXED | EXPERTS,
}
SHORT = clseg.Story("short", ("It rained.",), "We left.", {"wrong": "We sang."})
LONG = replace(CAKE, negatives={"wrong": CAKE.negatives["rs"]})


def random_model(family, tokenizer):
    options = SIZE | FAMILIES[family] | {"vocab_size": len(tokenizer)}
    if family == "gemma3":
        tower = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 16}
        tower |= {"image_size": 8, "patch_size": 4}
        options = {"text_config": options, "vision_config": tower, "mm_tokens_per_image": 4, "initializer_range": 0.3}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **options)).eval()


def plain_log_p(model, tokenizer, story, ending):
    ids = [*tokenizer.encode(f"{story.prompt} {ending}"), tokenizer.eos_token_id]
    count = len(tokenizer.encode(story.prompt))
    logits = model(torch.tensor([ids[:-1]], device=model.device)).logits[0, count - 1 :]
    return logits.log_softmax(-1)[range(len(logits)), ids[count:]]


def plain_loss(model, tokenizer, story):
    gold, wrong = (plain_log_p(model, tokenizer, story, text) for text in (story.ending, story.negatives["wrong"]))
    return (-gold.mean() - (-wrong.exp()).log1p().mean()).item()


def plain_ending(model, tokenizer, story):
    ids = torch.tensor([tokenizer.encode(story.prompt)], device=model.device)
    allowed = openings(tokenizer, len(tokenizer), model.device, (0,))
    bans = [lambda seen, logits: allowed.constrain(logits, seen[:, ids.shape[1] :])]
    written = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, logits_processor=bans)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True).strip()


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.filterwarnings("ignore:.*plain path")) if name == "bloom" else name
        for name in FAMILIES
    ],
)
def test_the_loss_and_greedy_endings_are_those_of_plain_transformers(tiny, family, tmp_path):
    tokenizer = tiny[1]
    plain = random_model(family, tokenizer)
    save_model(plain, tokenizer, tmp_path)
    model, _ = clseg.load_model(tmp_path)
    plain.to(model.device)
    assert len(tokenizer.encode(SHORT.prompt + SHORT.ending * 2)) + 6 < WINDOW < len(tokenizer.encode(LONG.prompt))

    losses = [plain_loss(plain, tokenizer, story) for story in (SHORT, LONG)]
    ours = [clseg.scl_loss(model, tokenizer, [story]).item() for story in (SHORT, LONG)]
    assert ours == pytest.approx(losses, rel=1e-5)

    endings = [plain_ending(plain, tokenizer, story) for story in (SHORT, LONG)]
    assert clseg.generate(model, tokenizer, [SHORT], stop="eos", max_new_tokens=6) == endings[:1]
    assert clseg.generate(model, tokenizer, [SHORT, LONG], stop="eos", max_new_tokens=6) == endings

    clseg.train(model, tokenizer, [SHORT, LONG], lora_rank=2, lr=1e-3, gradient_checkpointing=True)
    assert plain_loss(model, tokenizer, SHORT) + plain_loss(model, tokenizer, LONG) < sum(losses)


@pytest.mark.parametrize("lora_layers, layers", [(1, {"1"}), (0, {"0", "1"})])
def test_lora_goes_to_the_text_layers_and_not_to_a_vision_tower(tiny, lora_layers, layers):
    model = random_model("gemma3", tiny[1])
    before = copy.deepcopy(model.state_dict())
    adapted = set()
    model.get_input_embeddings().register_forward_hook(
        lambda *_: adapted.update(name for name, _ in model.named_parameters() if "lora" in name)
    )
    clseg.train(model, tiny[1], [SHORT], lora_rank=2, lora_layers=lora_layers, lr=1e-2)
    changed = {name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])}
    for names in adapted, changed:
        assert {name.removeprefix("model.language_model.layers.").split(".")[0] for name in names} == layers
