"""Endings are one sentence, never empty, and the same in any batch."""

import json

import numpy as np
import pytest
import torch
import transformers

import clseg
from clseg.bench.rivals import authors_endings
from clseg.cli import main
from clseg.data.story import CAKE
from clseg.engine.decoding import RULES, authors, greedy, nucleus, save_decoding
from clseg.engine.models import save_model
from clseg.engine.scoring import can_pack
from clseg.engine.stopping import first_sentence, opening_masks, plain_program, read_endings
from clseg.method.generators import ModelGenerator
from clseg.settings import Decoding


def test_the_penalty_discourages_a_seen_token_and_the_authors_rule_rewards_it():
    given = torch.tensor([[-100.0, -90.0]]), torch.tensor([[0]]), torch.zeros(1), Decoding(repetition_penalty=1.2)
    assert (greedy(*given).item(), authors(*given).item()) == (1, 0)


def test_nucleus_samples_the_top_of_the_distribution_in_proportion():
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(800, 4)
    chosen = nucleus(logits, None, (torch.arange(800) + 0.5) / 800, Decoding(top_p=0.7))
    assert chosen.bincount(minlength=4).tolist() == [0, 500, 0, 300]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("favourite", ["<|endoftext|>", "\n", " ", "."])
def test_an_ending_is_never_empty(tiny, rule, favourite):
    model, tokenizer = tiny
    assert can_pack(model)  # asked before the hook below changes the logits
    bonus = 50 * (torch.arange(len(tokenizer), device=model.device) == tokenizer.encode(favourite)[0])
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + bonus)
    (ending,) = clseg.generate(model, tokenizer, [CAKE], decoding=rule, max_new_tokens=4)
    assert any(character.isalnum() or character == "\ufffd" for character in ending)


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_batched_endings_are_those_written_alone(distilgpt2, stories, rule):
    mixed = [clseg.Story("short", ("Hi.",)), *stories[:2], clseg.Story("long", CAKE.context * 3)]
    options = {"decoding": rule, "max_new_tokens": 12, "beams": 2}
    batched = clseg.generate(*distilgpt2, mixed, **options)
    assert batched == [clseg.generate(*distilgpt2, [story], **options)[0] for story in mixed]
    if rule == "greedy":
        assert batched == authors_endings(*distilgpt2, mixed, 12)  # which uses no cache


def written(tokenizer, script, **options):
    """The ending of a model that writes `script`, token by token."""
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(tokenizer), eos_token_id=0, n_embd=4, n_layer=1, n_head=1)
    )
    assert can_pack(model)  # the probe runs before the script starts
    tokens = [*tokenizer.encode(script), tokenizer.eos_token_id]
    model.lm_head.register_forward_hook(lambda m, i, logits: logits.index_fill(-1, torch.tensor(tokens.pop(0)), 99.0))
    return clseg.generate(model, tokenizer, [CAKE], max_new_tokens=80, **options)[0]


@pytest.mark.parametrize("after", ["I", "Then more happened. And more."])
@pytest.mark.parametrize(
    "ending",
    [
        "She met Mr. Lee.",
        "It cost $3.50 in all.",
        'He said, "Go home."',
        '"Stop!" he said.',
        '"Why?" Tom asked.',
        "“It is gone. It is lost,” he said.",
        "I was so upset that I cried.",
        "She gave the boys' dog to me.",
        "He was 6'2\" by then.",
        "He joined the U.S. Army.",
    ],
)
def test_an_ending_is_cut_after_its_first_sentence_only(tiny, ending, after):
    assert written(tiny[1], f" {ending} {after}") == ending


@pytest.mark.parametrize(
    "stop, ending", [("sentence", "No."), ("line", "No. Not now."), ("eos", "No. Not now.\nLater.")]
)
def test_each_stop_rule(tiny, stop, ending):
    assert written(tiny[1], " No. Not now.\nLater.<|endoftext|> Never.", stop=stop) == ending


def test_long_gold_endings_get_a_warning_that_names_the_setting(tiny, recwarn):
    stories = [clseg.Story("two", ("It rained.",), "We ran. We got wet.")]
    clseg.generate(*tiny, stories, max_new_tokens=2, stop="eos")
    assert not recwarn
    with pytest.warns(UserWarning, match="the setting stop"):
        clseg.generate(*tiny, stories, max_new_tokens=2)


@pytest.mark.filterwarnings("ignore:.*plain path")
@pytest.mark.parametrize("family", ["llama", "capped", "mamba"])
def test_other_families_decode_as_they_do_without_a_cache(tiny, stories, family):
    tokenizer = tiny[1]
    size = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.5}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 16}
    configs = {
        "llama": transformers.LlamaConfig(**size, **heads),
        "capped": transformers.Gemma2Config(**size, **heads, head_dim=4),
        "mamba": transformers.MambaConfig(**size),
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(configs[family])
    assert can_pack(model) == (family != "mamba")
    assert clseg.generate(model, tokenizer, stories[:20], max_new_tokens=6) == authors_endings(
        model.eval(), tokenizer, stories[:20], 6
    )


def test_the_seed_decides_a_sample_and_the_model_keeps_its_mode(tiny, stories):
    tiny[0].train()
    first, again, other = (clseg.generate(*tiny, stories[:3], decoding="nucleus", seed=seed) for seed in (1, 1, 2))
    assert first == again != other and tiny[0].training


def test_an_ending_never_opens_with_a_tag(tiny):
    tiny[1].add_tokens(["<think>"])
    assert not written(tiny[1], "<think> We left.").startswith("<think>")


def ending_by_the_card(usage):
    """The function that the card's code defines. It reads the model in the working directory."""
    code = usage.partition("```python")[2].partition("```")[0]
    assert "clseg" not in code
    names = {}
    exec(code, names)
    return names["end_story"]


@pytest.fixture(scope="module")
def rambler(tiny_models):
    """A model that knows one ending of two lines, and whose makers like to sample."""
    model, tokenizer = clseg.load_model(tiny_models / "gpt2")
    clseg.train(model, tokenizer, [clseg.Story("a", CAKE.context, "We ran. We got wet.\nThe end.")], epochs=50, lr=2e-2)
    model.generation_config.update(do_sample=True, no_repeat_ngram_size=1)
    return model, tokenizer


@pytest.mark.parametrize(
    "stop, ending", [("sentence", "We ran."), ("line", "We ran. We got wet."), ("eos", "We ran. We got wet.\nThe end.")]
)
def test_a_saved_model_stops_as_in_its_run(rambler, tmp_path, monkeypatch, capsys, stop, ending):
    save_model(*rambler, tmp_path)
    usage = save_decoding(tmp_path, rambler[1], Decoding(stop=stop))
    saved = clseg.load_model(tmp_path)
    assert clseg.generate(*saved, [CAKE]) == [ending]
    assert clseg.generate(*saved, [CAKE], stop="sentence") == ["We ran."]
    (tmp_path / "story.jsonl").write_text(json.dumps({"context": CAKE.prompt, "ending": "No."}))
    main(["generate", str(tmp_path), str(tmp_path / "story.jsonl")])
    assert json.loads(capsys.readouterr().out)["ending"] == ending
    monkeypatch.chdir(tmp_path)
    assert ending_by_the_card(usage)(CAKE.prompt) == ending


@pytest.mark.parametrize("favourites", [["<|endoftext|>"], ["\n", '"'], [" ", "("]], ids=repr)
def test_the_cards_code_opens_an_ending_as_we_do(tiny, stories, tmp_path, monkeypatch, favourites):
    model, tokenizer = tiny
    model.transformer.ln_f.bias.data[0] = 30  # so that one column of the output weights acts as a bias
    model.lm_head.weight.data[:, 0] = 0
    model.lm_head.weight.data[[tokenizer.encode(text)[0] for text in favourites], 0] = 0.3
    save_model(model, tokenizer, tmp_path)
    usage = save_decoding(tmp_path, tokenizer, Decoding(stop="line", max_new_tokens=5, repetition_penalty=1.3))
    monkeypatch.chdir(tmp_path)
    end_story = ending_by_the_card(usage)
    ours = clseg.generate(*clseg.load_model(tmp_path), stories[:6])
    assert [end_story(story.prompt) for story in stories[:6]] == ours and all(ours)


def test_the_cards_pattern_cuts_the_samples_sentences_as_we_do(tiny, stories):
    program = plain_program(tiny[1], [0], Decoding())
    names = {}
    exec("import re\n" + program[program.index("def cut") : program.index("def end_story")], names)
    texts = [" ".join(story.context[start:]) for story in stories for start in range(3)]
    assert [names["cut"](text) for text in texts] == [first_sentence(text)[0] for text in texts]


def test_a_saved_rule_is_kept_with_what_it_reads_until_the_model_is_trained_again(tiny, tmp_path):
    save_model(*tiny, tmp_path)
    usage = save_decoding(tmp_path, tiny[1], Decoding(decoding="nucleus", top_p=0.5, seed=3, beams=9, stop="eos"))
    assert "`nucleus`, needs clseg" in usage
    model, tokenizer = clseg.load_model(tmp_path)
    assert ModelGenerator(model, None).decoding() == Decoding(decoding="nucleus", top_p=0.5, seed=3, stop="eos")
    clseg.train(model, tokenizer, [CAKE])
    save_model(model, tokenizer, tmp_path / "again")
    assert (
        ModelGenerator(model, None).decoding()
        == ModelGenerator(clseg.load_model(tmp_path / "again")[0], None).decoding()
        == Decoding()
    )


def test_a_decoding_of_a_later_format_is_refused(tiny):
    tiny[0].generation_config.clseg_decoding = {"format": 99}
    with pytest.raises(clseg.InputError, match="generation_config.json: has format 99"):
        ModelGenerator(tiny[0], None).decoding()


def test_no_ending_is_over_while_it_has_only_plain_tokens(tiny_models):
    tokenizer = clseg.load_model(tiny_models / "gpt2")[1]
    plain = opening_masks(tokenizer, len(tokenizer), (tokenizer.eos_token_id,))[3].nonzero()[0]
    rows = np.random.default_rng(0).choice(plain, (3000, 12))
    found = read_endings(tokenizer, rows, [tokenizer.eos_token_id], "sentence")
    assert not any(over for _, over in found) and any('"' in text for text, _ in found)
