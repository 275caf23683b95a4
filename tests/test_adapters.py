"""Adapters against PEFT, classifiers against transformers one text at a time, and where weights are put."""

import os
import re
import stat

import peft
import pytest
import torch
import transformers

import clseg
from clseg.engine import models
from clseg.engine.classifiers import classify, contradiction_chances, embed
from clseg.engine.models import layers_of, load_causal, load_classifier, load_encoder, save_model, window

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
SIZE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
STORY = clseg.Story("key", ("Ivo lost his key.", "He looked everywhere."), "It was in the pot.")


@pytest.fixture(scope="module")
def llama(tiny_models, tmp_path_factory):
    """A tiny Llama whose output layer is its embeddings."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models / "gpt2")
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.LlamaConfig(**SIZE, **tokens, initializer_range=0.2, tie_word_embeddings=True)
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_adapter(base, folder, config, added=(), pad_to=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    torch.manual_seed(0)
    if added:
        tokenizer.add_tokens(added)
        model.resize_token_embeddings(len(tokenizer), pad_to, mean_resizing=False)
        tokenizer.save_pretrained(folder)
    size = model.config.vocab_size
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(size, mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, folder).eval(), tokenizer


@torch.no_grad()
def assert_as_in_peft(loaded, adapted, tokenizer):
    prompt = tokenizer.encode(STORY.prompt)
    ids = torch.tensor([[*tokenizer.encode(f"{STORY.prompt} {STORY.ending}"), tokenizer.eos_token_id]])
    logits = adapted(input_ids=ids).logits[0, len(prompt) - 1 : -1]
    expected = torch.nn.functional.cross_entropy(logits, ids[0, len(prompt) :]).item()
    assert clseg.scl_loss(*loaded, [STORY]).item() == pytest.approx(expected, rel=1e-4)
    pieces = tokenizer.batch_decode([[token] for token in range(logits.shape[1])], skip_special_tokens=True)
    wordless = [token for token, piece in enumerate(pieces) if not re.search(r"[^\W_]|\ufffd", piece)]
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "begin_suppress_tokens": wordless,
    }  # an ending opens with a word
    written = adapted.generate(input_ids=torch.tensor([prompt]), **options)[0, len(prompt) :]
    ending = tokenizer.decode(written, skip_special_tokens=True).strip()
    assert clseg.generate(*loaded, [STORY], max_new_tokens=4, stop="eos") == [ending]


TARGETS = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"num_virtual_tokens": 2}
# What each kind needs to fit a model of width 16, where that is not TARGETS.
KINDS = {
    "ADALORA": TARGETS | {"total_step": 10},
    "ADAMSS": TARGETS | {"r": 4, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1},
    "C3A": TARGETS | {"block_size": 4},
    "CARTRIDGE": PROMPT,
    "CPT": {"cpt_token_ids": [1, 2], "cpt_mask": [1, 1], "cpt_tokens_type_mask": [1, 1]},
    "FOURIERFT": TARGETS | {"n_frequency": 8, "scaling": 10},
    "IA3": TARGETS | {"feedforward_modules": []},
    "LN_TUNING": {},
    "MISS": TARGETS | {"r": 4},
    "BONE": TARGETS | {"r": 4},
    "MULTITASK_PROMPT_TUNING": PROMPT,
    "OFT": TARGETS | {"oft_block_size": 4},
    "PREFIX_TUNING": PROMPT,
    "PROMPT_TUNING": PROMPT,
    "P_TUNING": PROMPT | {"encoder_hidden_size": 4},
    "PSOFT": TARGETS | {"r": 4},
    "RANDLORA": TARGETS | {"r": 4, "randlora_alpha": 4},
    "ROAD": TARGETS | {"group_size": 4},
    "SHADOW": {},
    "SHIRA": TARGETS | {"r": 2},
    "TRAINABLE_TOKENS": {"token_indices": [*range(200)]},
    "VBLORA": TARGETS | {"vector_length": 4},
    "WAVEFT": TARGETS | {"n_frequency": 8},
}
UNMERGEABLE = {
    *["PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING", "CPT", "CARTRIDGE"],
    *["ADAPTION_PROMPT", "POLY", "XLORA", "LILY", "SHADOW"],
    "BEFT",  # it changes biases, and Llama has none,
}


@pytest.mark.parametrize("kind", [kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING])
def test_every_kind_of_adapter_is_pefts_or_is_refused(llama, tmp_path, kind):
    options = KINDS.get(kind, TARGETS)
    if kind == "ADAMSS":
        pytest.importorskip("sklearn")
    if kind == "XLORA":
        save_adapter(llama, tmp_path / "expert", peft.LoraConfig(**TARGETS))
        options = {"hidden_size": 16, "adapters": {"0": str(tmp_path / "expert")}}
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind](task_type="CAUSAL_LM", **options)
    if kind not in UNMERGEABLE:
        expected = save_adapter(llama, tmp_path, config)
        assert_as_in_peft(clseg.load_model(tmp_path), *expected)
        return
    base = transformers.AutoModelForCausalLM.from_pretrained(llama, use_cache=False)
    peft.get_peft_model(base, config).save_pretrained(tmp_path)
    with pytest.raises(clseg.InputError, match=rf"^[^\n]*\({kind}\) that cannot be merged[^\n]*$"):
        clseg.load_model(tmp_path)


LORAS = {
    "DoRA": TARGETS | {"use_dora": True},
    "rank-stabilised": TARGETS | {"use_rslora": True},
    "repeated layers": TARGETS | {"layer_replication": [(0, 2), (1, 2)]},
    "on tied embeddings": {"target_modules": ["embed_tokens"]},
    "on a tied head": {"target_modules": ["lm_head"]},
    "whole embeddings": TARGETS | {"modules_to_save": ["embed_tokens"]},
    "whole embeddings and head": TARGETS | {"modules_to_save": ["embed_tokens", "lm_head"]},
    "some tokens": TARGETS | {"trainable_token_indices": [*range(200)]},
}


@pytest.mark.parametrize("added", [[], [" the pot"]], ids=["", "an added token"])
@pytest.mark.parametrize("variant", ["plain", *LORAS])
def test_a_lora_is_pefts_and_stays_so_when_saved(llama, tmp_path, variant, added):
    config = peft.LoraConfig(task_type="CAUSAL_LM", **LORAS.get(variant, TARGETS))
    expected = save_adapter(llama, tmp_path / "adapter", config, added)
    loaded = clseg.load_model(tmp_path / "adapter")
    assert_as_in_peft(loaded, *expected)
    save_model(*loaded, tmp_path / "merged")
    assert_as_in_peft(clseg.load_model(tmp_path / "merged"), *expected)


def test_a_writers_adapter_may_add_a_token_and_pad_its_embeddings(llama, tmp_path):
    expected = save_adapter(llama, tmp_path, peft.LoraConfig(task_type="CAUSAL_LM", **TARGETS), [" the pot"], pad_to=64)
    assert_as_in_peft(load_causal(llama, adapter=tmp_path), *expected)


def test_the_installed_peft_works_with_the_installed_transformers(llama, tmp_path):
    """Before 0.20, PEFT cannot adapt all of a mixture of experts, or transformers cannot open what it saves."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.MixtralConfig(**SIZE, **tokens, num_key_value_heads=2)
    torch.manual_seed(0)
    save_model(transformers.MixtralForCausalLM(config), tokenizer, tmp_path / "base")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    expected = save_adapter(tmp_path / "base", tmp_path / "adapter", lora)
    loaded = clseg.load_model(tmp_path / "adapter")
    assert_as_in_peft(loaded, *expected)
    assert_as_in_peft(loaded, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"), tokenizer)


def test_a_lora_that_starts_at_given_tokens_is_refused(llama, tmp_path):
    save_adapter(llama, tmp_path, peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5], **TARGETS))
    with pytest.raises(clseg.InputError, match="cannot be merged"):
        clseg.load_model(tmp_path)


def test_an_adapter_without_a_head_is_no_classifier(llama, tmp_path):
    save_adapter(llama, tmp_path, peft.LoraConfig(task_type="CAUSAL_LM", **TARGETS))
    with pytest.raises(clseg.InputError, match="lacks 1 weights"):
        load_classifier(tmp_path)


BART = {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2}
BART |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 1.0}
# Each architecture's own options, and the side on which its tokenizer pads, if it can.
CLASSIFIERS = {
    "bert": ("bert", {}, "right"),
    "bert padded on the left": ("bert", {}, "left"),
    "roberta": ("roberta", {}, "right"),
    "xlm-roberta": ("xlm-roberta", {}, "right"),
    "mpnet": ("mpnet", {}, "right"),
    "deberta": ("deberta-v2", {}, "right"),
    "distilbert": ("distilbert", {"hidden_dim": 16}, "right"),
    "albert": ("albert", {}, "right"),
    "electra": ("electra", {}, "right"),
    "modernbert": ("modernbert", {}, "right"),
    "fnet": ("fnet", {}, "right"),
    "convbert": ("convbert", {}, "right"),
    "xlnet": ("xlnet", {"d_head": 8, "d_inner": 16}, "left"),
    "bart": ("bart", BART, "right"),
    "t5": ("t5", {"d_ff": 16, "d_kv": 8, "decoder_start_token_id": 1}, "right"),
    "gpt2 without padding": ("gpt2", {"pad_token_id": None}, None),
    "gpt2 padded on the left": ("gpt2", {}, "left"),
    "llama with padding only in its tokenizer": ("llama", {"pad_token_id": None}, "right"),
    "qwen with another padding than its tokenizer": ("qwen2", {"pad_token_id": 3, "num_key_value_heads": 2}, "left"),
}


@pytest.fixture(scope="module")
def texts(stories):
    sentences = [sentence for story in stories[:2] for sentence in story.context]
    return [*sentences, "Tom wrote </s> there.", "Tom wrote it there.", " ".join(sentences)]


def save_classifier(architecture, texts, folder):
    kind, options, side = CLASSIFIERS[architecture]
    tokenizer = transformers.RobertaTokenizer().train_new_from_iterator([texts], 400, show_progress=False)
    tokenizer.padding_side = side or "right"
    tokens = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    if not side:
        tokenizer.pad_token = None
    size = SIZE | {"vocab_size": 420, "num_labels": 5, "initializer_range": 1.0}
    if kind != "xlnet":
        size["max_position_embeddings"] = 66
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **size | tokens | options)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    after_padding = 65 - config.pad_token_id if "roberta" in kind else 66
    return model, {"mpnet": 64, "xlnet": 2048}.get(kind, after_padding)


@pytest.mark.parametrize("architecture", CLASSIFIERS)
@torch.no_grad()
def test_a_classifier_labels_a_batch_as_transformers_labels_each_text(architecture, texts, tmp_path):
    plain, longest = save_classifier(architecture, texts, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, truncation_side="left")
    ours = load_classifier(tmp_path)
    ours[0].config.id2label[0] = "contradiction"
    options = {"truncation": True, "max_length": longest, "return_tensors": "pt"}
    alone = [plain(**tokenizer(text, **options)).logits.argmax().item() for text in texts]
    assert classify(*ours, texts) == alone
    seconds = texts[::-1]
    pairs = torch.cat([plain(**tokenizer(*pair, **options)).logits for pair in zip(texts, seconds, strict=True)])
    assert contradiction_chances(*ours, texts, seconds) == pytest.approx(pairs.softmax(1)[:, 0].tolist(), abs=1e-4)


@torch.no_grad()
def test_a_text_has_the_same_vector_in_any_batch(texts, tmp_path):
    save_classifier("bert padded on the left", texts, tmp_path)
    model, tokenizer = load_encoder(tmp_path)
    alone = torch.cat([model(**tokenizer(text, return_tensors="pt").to(model.device))[0].mean(1) for text in texts[:8]])
    torch.testing.assert_close(embed(model, tokenizer, texts[:8]), torch.nn.functional.normalize(alone))


def test_an_empty_text_gets_a_label_from_a_tokenizer_that_adds_no_tokens(tiny_models):
    assert len(classify(*load_classifier(tiny_models / "sentiment"), ["", "Tom ran."])) == 2


def test_layers_and_window_are_those_of_the_text_and_not_of_a_vision_tower(llama, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    text = SIZE | {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": len(tokenizer)}
    config = transformers.Gemma3Config(
        text_config=text | {"max_position_embeddings": 96},
        vision_config=SIZE | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    save_model(transformers.AutoModelForCausalLM.from_config(config), tokenizer, tmp_path)
    model, _ = load_causal(tmp_path, depth=1)
    assert layers_of(model) is model.model.language_model.layers and len(layers_of(model)) == 1
    assert window(model) == 96
    with pytest.raises(clseg.InputError, match="has layers 1 to 3, and no layer 4"):
        load_causal(tmp_path, depth=4)


@pytest.mark.parametrize("role", ["writer", "judge"])
def test_on_a_small_gpu_inference_falls_to_half_precision_and_is_then_refused(llama, tmp_path, monkeypatch, role):
    save_adapter(llama, tmp_path, peft.LoraConfig(task_type="CAUSAL_LM", **TARGETS))
    options = {"adapter": tmp_path} if role == "writer" else {"depth": 2}
    whole = load_causal(llama, **options)
    assert whole[0].dtype == torch.float32
    monkeypatch.setattr(models, "free_memory", lambda device: 3 * whole[0].num_parameters())
    half = load_causal(llama, **options)
    assert {weight.element_size() for weight in half[0].parameters()} == {2}
    assert half[0].model.rotary_emb.inv_freq.dtype == torch.float32
    assert clseg.scl_loss(*half, [STORY]).item() == pytest.approx(clseg.scl_loss(*whole, [STORY]).item(), rel=0.02)
    assert clseg.generate(*half, [STORY], max_new_tokens=4)[0]
    with pytest.raises(clseg.InputError, match="GB free"):
        clseg.load_model(llama)  # it may be trained, which needs float32
    monkeypatch.setattr(models, "free_memory", lambda device: whole[0].num_parameters())
    with pytest.raises(clseg.InputError, match=r"^[^\n]*needs .* GB and the GPU has .* GB free[^\n]*$"):
        load_causal(llama, **options)


@pytest.mark.parametrize("umask, mode", [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_saved_weights_have_the_umasks_mode(tiny, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        save_model(*tiny, tmp_path / "model")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "model").iterdir()} == {mode}
