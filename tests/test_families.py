"""Each family's tokenizer by its own conventions, against plain transformers on the whole text."""

import json
from dataclasses import replace

import pytest
import tokenizers
import torch
import transformers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

import clseg
from clseg.data.story import CAKE
from clseg.engine.models import save_model
from clseg.engine.packing import encode

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Each family's configuration, how its tokenizer treats spaces, and whether it adds a start token.
FAMILIES = {
    "gpt2": ("gpt2", "bytes", False),
    "llama": ("llama", WORDS % "{1,3}", True),
    "mistral": ("mistral", "prepend", True),
    "gemma": ("gemma2", "replace", True),
    "qwen": ("qwen2", WORDS % "", False),
    "phi": ("phi3", "prepend", False),
}
STORIES = [
    CAKE,
    clseg.Story("number", ("Zoë counted the eggs.",), "3 were left.", {"long": "She had 120 of them."}),
    clseg.Story("speech", ("Ivo lost his key.", "He looked."), '"Try the pot," said his aunt.'),
]


def make_tokenizer(spaces, start, texts):
    pieces = spaces in {"prepend", "replace"}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if pieces:  # as SentencePiece learns: within words, with digits apart, and then applied to the unsplit text
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])
    else:
        split = [] if spaces == "bytes" else [pre_tokenizers.Split(Regex(spaces), "isolated")]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*split, as_bytes]), decoders.ByteLevel()
    options = {
        "initial_alphabet": pre_tokenizers.ByteLevel.alphabet(),
        "special_tokens": ["<pad>", "<s>", "</s>", "<turn>"],
    }
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=700, show_progress=False, **options))
    if pieces:
        prepend = [normalizers.Prepend("▁")] * (spaces == "prepend")
        backend.normalizer, backend.pre_tokenizer = (
            normalizers.Sequence([*prepend, normalizers.Replace(" ", "▁")]),
            None,
        )
        backend.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", len(prepend))]
        )
    if start:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<turn>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, stories, tmp_path_factory):
    """A tiny model that has learnt STORIES from plain transformers' loss, saved and then loaded by clseg."""
    kind, spaces, start = FAMILIES[request.param]
    tokenizer = make_tokenizer(spaces, start, [f"{s.prompt} {s.ending}" for s in [*stories, *STORIES]])
    size = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    size |= {"num_key_value_heads": 2, "intermediate_size": 32, "head_dim": 16, "max_position_embeddings": 256}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **size, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        sum(-plain_log_p(model, tokenizer, story, story.ending).mean() for story in STORIES).backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp(request.param)
    save_model(model, tokenizer, folder)
    return clseg.load_model(folder)


def plain_log_p(model, tokenizer, story, ending):
    ids, count = (
        [*tokenizer.encode(f"{story.prompt} {ending}"), tokenizer.eos_token_id],
        len(tokenizer.encode(story.prompt)),
    )
    logits = model(torch.tensor([ids[:-1]], device=model.device)).logits[0, count - 1 :]
    return logits.log_softmax(-1)[range(len(logits)), ids[count:]]


def test_the_loss_is_that_of_plain_transformers(family):
    for story in replace(CAKE, ending="Tom had 2 dogs."), *STORIES:
        wrong = [
            -(-plain_log_p(*family, story, text).double().exp()).log1p().mean() for text in story.negatives.values()
        ]
        expected = -plain_log_p(*family, story, story.ending).mean() + sum(wrong) / max(1, len(wrong))
        assert clseg.scl_loss(*family, [story]).item() == pytest.approx(expected.item(), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("decoding", ["greedy", "beam"])
def test_endings_are_those_of_plain_transformers(family, decoding):
    model, tokenizer = family
    prompts, fed = [torch.tensor([tokenizer.encode(story.prompt)], device=model.device) for story in STORIES], []
    plain = [model.generate(ids, max_new_tokens=40)[0, ids.shape[1] :] for ids in prompts]
    expected = [tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in plain]
    assert clseg.generate(*family, STORIES, decoding=decoding) == expected == [story.ending for story in STORIES]
    with model.get_input_embeddings().register_forward_hook(lambda m, inputs, output: fed.append(inputs[0])):
        clseg.generate(*family, STORIES[:1], decoding=decoding)
    assert torch.equal(fed[0][:1], prompts[0])


def test_a_cut_or_withheld_context_keeps_one_start_token(family):
    tokenizer = family[1]
    start, ending = tokenizer.encode(""), encode(tokenizer, [CAKE], 256)[0].endings[0]
    with pytest.warns(UserWarning, match="cut the oldest"):
        long, blind = encode(tokenizer, [replace(CAKE, context=CAKE.context * 9), replace(CAKE, context=())], 64)
    assert long.context[: len(start)] == start and long.context.count(1) == len(start)
    assert blind.context == [1] and blind.endings[0] == long.endings[0] == ending


def test_stray_spaces_change_nothing(family):
    untidy = replace(CAKE, context=(" " + CAKE.context[0], *CAKE.context[1:3], CAKE.context[3] + " \n", ""))
    untidy = replace(untidy, ending=f" {CAKE.ending} ", negatives={k: " " + text for k, text in CAKE.negatives.items()})
    assert clseg.scl_loss(*family, [untidy]) == clseg.scl_loss(*family, [CAKE])


def test_a_token_across_the_gap_goes_to_the_ending(tiny):
    tokenizer = tiny[1]
    tokenizer.add_tokens([". Mara"])
    (encoded,) = encode(tokenizer, [CAKE], 256)
    for text, ending in zip([CAKE.ending, *CAKE.negatives.values()], encoded.endings, strict=True):
        assert encoded.context + ending[:-1] == tokenizer.encode(f"{CAKE.prompt} {text}")


def with_preferences(tiny, folder, **preferences):
    save_model(*tiny, folder)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | preferences))
    return clseg.load_model(folder)


@pytest.mark.parametrize(
    "preferences",
    [
        {"no_repeat_ngram_size": 1},
        {"num_return_sequences": 3, "do_sample": True},
        {"num_return_sequences": 3},
        {"temperature": 0.6},
        {"num_beams": 6, "length_penalty": 9.0, "min_new_tokens": 8, "max_length": 5, "repetition_penalty": 3.0},
        {"return_dict_in_generate": True, "cache_implementation": "static", "stop_strings": ["a"]},
    ],
    ids=str,
)
def test_the_makers_taste_changes_no_ending_and_stops_no_saving(tiny, stories, tmp_path, preferences):
    opinionated = with_preferences(tiny, tmp_path / "given", **preferences)
    for decoding in "greedy", "beam":
        ours, plain = (
            clseg.generate(*m, stories[:4], decoding=decoding, max_new_tokens=8) for m in (opinionated, tiny)
        )
        assert ours == plain
    save_model(*opinionated, tmp_path / "saved")
    assert clseg.load_model(tmp_path / "saved")[0].generation_config.eos_token_id == tiny[1].eos_token_id


@pytest.mark.parametrize("decoding", ["greedy", "beam"])
def test_a_models_own_end_token_stops_an_ending(family, tmp_path, decoding):
    tokens = encode(family[1], [CAKE], 256)[0].endings[0]
    turn = tokens[-4]
    model = with_preferences(family, tmp_path, eos_token_id=[2, turn])
    expected = family[1].decode(tokens[: tokens.index(turn)]).strip()
    assert clseg.generate(*model, [CAKE], decoding=decoding) == [expected]
