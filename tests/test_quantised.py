"""The writer and the judge in eight bits, on tiny random models of the two kinds that are converted."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
import transformers
from conftest import SAMPLE, fit_judge

import clseg
from clseg.cli import main
from clseg.data.story import CAKE
from clseg.engine import quantised, quantising
from clseg.engine.decoding import nucleus
from clseg.engine.loading import revision
from clseg.engine.quantised import QuantisedModel, next_token
from clseg.engine.quantising import converted
from clseg.engine.scoring import can_pack, log_likelihoods
from clseg.engine.tokens import story_tokens
from clseg.experiment.store import Store, entries, prune
from clseg.method.generators import ModelGenerator, QuantisedGenerator, after_examples, best_of_n
from clseg.method.writer import load_writer
from clseg.method.writer_training import load_for_training, train_writer, untouched
from clseg.reward.judge import Judge
from clseg.settings import Decoding

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs them in half precision")
SHAPE = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 4, "num_attention_heads": 4}
KINDS = {"llama": {"tie_word_embeddings": False}, "smollm3": {"num_key_value_heads": 2, "no_rope_layer_interval": 2}}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def save_model(kind, tiny_models, folder, **changes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_models / "gpt2")
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **SHAPE | tokens | KINDS[kind] | changes, initializer_range=0.08)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(folder, max_shard_size="300KB")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=KINDS)
def base(request, tiny_models, tmp_path_factory):
    return save_model(request.param, tiny_models, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def pair(tiny_models, stories, teacher, tmp_path_factory):
    """A writer, and a judge on the layers that it leaves untouched."""
    folder = tmp_path_factory.mktemp("pair")
    model = save_model("llama", tiny_models, folder / "base")
    train_writer(stories, folder / "writer", str(model), teacher)
    return folder / "writer", fit_judge(model, (2, 3), folder)


def files_of(model, cache, **options):
    return converted(str(model), revision(model), cache, **options)


def gap(model, plain, tokenizer):
    """The relative error of the logits along two endings."""
    ((context, endings),) = story_tokens(tokenizer, [CAKE], 256, [[CAKE.ending, CAKE.negatives["so"]]])
    starts = [ending[:count] for ending in endings for count in range(len(ending))]
    with torch.no_grad():
        right = np.stack([plain(torch.tensor([context + start])).logits[0, -1] for start in starts])
    return np.linalg.norm(model.logits([context + start for start in starts]) - right) / np.linalg.norm(right)


@pytest.mark.parametrize("chunk", [7, 256])
def test_the_logits_are_near_transformers_own(base, chunk, tmp_path, monkeypatch):
    monkeypatch.setattr(quantised, "_CHUNK", chunk)
    assert gap(QuantisedModel(files_of(base, tmp_path)), *clseg.load_model(base)) < 0.05


def test_signed_weights_are_the_same_integers(base, tmp_path, monkeypatch):
    found = {}
    for signed, kind in (False, np.uint8), (True, np.int8):
        monkeypatch.setattr(quantising, "signed_weights_are_exact", lambda _, signed=signed: signed)
        graph = onnx.load(files_of(base, tmp_path, depth=1).layers[0]).graph
        tensors = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        assert tensors["down_weight"].dtype == kind
        found[signed] = tensors["down_weight"].astype(int) - tensors["down_zero"]
    assert (found[True] == found[False]).all() and abs(found[True]).max() == 127


def test_the_adapter_is_in_the_converted_layers(pair, tmp_path):
    writer = shutil.copytree(pair[0], tmp_path / "writer")
    config = writer / "adapter_config.json"
    before = load_writer(writer).model
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 400}))
    after = load_writer(writer).model
    assert before.files.layers[:3] == after.files.layers[:3] and before.files.layers[3] != after.files.layers[3]
    assert gap(after, *clseg.load_model(writer)) < 0.05 < 0.2 < gap(before, *clseg.load_model(writer))


def test_other_models_and_adapters_stay_with_transformers(pair, tiny_models, tmp_path):
    scaled = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
    for number, changes in enumerate([scaled, {"attention_bias": True}, {"hidden_act": "gelu"}]):
        assert files_of(save_model("llama", tiny_models, tmp_path / str(number), **changes), tmp_path) is None
    assert files_of(tiny_models / "gpt2", tmp_path) is None
    writer = shutil.copytree(pair[0], tmp_path / "writer")
    config = writer / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_rslora": True}))
    assert isinstance(load_writer(writer), ModelGenerator) and isinstance(load_writer(pair[0]), QuantisedGenerator)


def test_the_light_tokenizer_gives_the_same_tokens(base, tmp_path):
    light = QuantisedModel(files_of(base, tmp_path, depth=1)).tokenizer
    odd = [CAKE, replace(CAKE, context=("Zoë paid $3.50 <|endoftext|> 他",)), replace(CAKE, context=())]
    assert story_tokens(light, odd, 256) == story_tokens(clseg.load_model(base)[1], odd, 256)


@pytest.mark.parametrize("options", [{}, {"top_p": 1, "temperature": 0.5}, {"top_p": 0.1, "repetition_penalty": 1.5}])
def test_sampling_is_the_same_rule(options):
    die = np.random.default_rng(0)
    logits, draws = 3 * die.normal(size=(200, 3000)).astype(np.float32), die.random(200, np.float32)
    draws[:20] = 0
    seen = logits.argsort()[:, -3:].copy()
    right = nucleus(*map(torch.tensor, (logits, seen, draws)), Decoding(**options)).tolist()
    ours = [next_token(*row, Decoding(**options)) for row in zip(logits, seen.tolist(), draws, strict=True)]
    assert sum(a != b for a, b in zip(ours, right, strict=True)) <= 1  # a draw may fall on an edge


def test_fits_are_near_float32s_and_do_not_depend_on_the_batch(pair, stories):
    asked = [(story, other.ending) for story in stories[:3] for other in stories]
    together = clseg.judge(*zip(*asked, strict=True), pair[1])
    exact = clseg.judge(*zip(*asked, strict=True), pair[1], int8=False)
    assert np.corrcoef(together, exact)[0, 1] > 0.99 and together != exact
    for place in np.random.default_rng(0).permutation(len(asked))[:20]:
        clseg.judge([CAKE], ["Another story comes between."], pair[1])
        assert clseg.judge([asked[place][0]], [asked[place][1]], pair[1]) == [together[place]]


def test_a_draft_does_not_depend_on_the_others_and_mostly_is_float32s(pair, stories):
    config = Decoding(max_new_tokens=3)
    some = load_writer(pair[0])(stories, 3, config)
    assert [texts[:3] for texts in load_writer(pair[0])(stories[::-1], 6, config)][::-1] == some
    assert load_writer(pair[0])(stories, 1, config) == [texts[:1] for texts in some]
    exact = load_writer(pair[0], int8=False)(stories, 1, config)
    assert sum(a[0] == b[0] for a, b in zip(some, exact, strict=True)) > 0.7 * len(stories)


def test_the_judge_takes_its_states_from_the_writers_pass(pair, monkeypatch):
    writer, judge = load_writer(pair[0]), Judge.load(pair[1])
    (context, (gold, *_)), *_ = story_tokens(writer.model.tokenizer, [CAKE], 256)
    for count in range(len(gold)):
        writer.model.logits([context + gold[:count]])
    with monkeypatch.context() as patched:
        patched.setattr(quantising.runtime().InferenceSession, "run", lambda *_: pytest.fail("read again"))
        shared = judge([CAKE], [CAKE.ending])
    (candidates,) = best_of_n(writer, [clseg.Story("rain", ("It rained.",))], 4, judge, Decoding(max_new_tokens=5))
    assert shared == judge([CAKE], [CAKE.ending]) and len(candidates) == 4


def test_a_conversion_resumes_and_mends_damage(base, tmp_path, monkeypatch):
    made = []
    convert = quantising.Conversion._convert

    def breaking(self, part, *rest):
        made.append(part)
        found = convert(self, part, *rest)
        if made == ["text", "table", "layer1", "layer2"]:
            raise KeyboardInterrupt
        return found

    monkeypatch.setattr(quantising.Conversion, "_convert", breaking)
    with pytest.raises(KeyboardInterrupt):
        files_of(base, tmp_path)
    files = files_of(base, tmp_path)
    weights = files.layers[2].with_suffix(".weights")
    whole = weights.read_bytes()
    weights.write_bytes(whole[::-1])
    assert files_of(base, tmp_path) == files and weights.read_bytes() == whole
    assert made[4:] == ["layer2", "layer3", "layer4", "head", "layer3"]
    assert [entry.state for entry in entries(Store(tmp_path))] == ["int8"]
    assert prune(Store(tmp_path), days=0) and not files.folder.exists()


@pytest.mark.parametrize(
    "function, free, kind",
    [("psutil.virtual_memory", {"available": 1e8}, "memory"), ("shutil.disk_usage", {"free": 10}, "disk")],
)
def test_too_little_room_is_one_line(function, free, kind, pair, monkeypatch, capsys):
    monkeypatch.setattr(function, lambda *_: SimpleNamespace(**free))
    assert main(["end", CAKE.prompt, "--writer", str(pair[0]), "--best-of", "1"]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert f"GB of {kind}" in last and "The judge small" in last


def test_end_and_generate_agree_and_other_rules_use_float32(pair, capsys):
    options = ["--judge", str(pair[1]), "--best-of", "3"]
    file = SAMPLE / "roc_val.csv"
    assert main(["end", str(file), "--writer", str(pair[0]), *options]) == 0
    ended = capsys.readouterr().out.splitlines()
    assert main(["generate", str(pair[0]), str(file), "--contexts-only", *options]) == 0
    assert [json.loads(line)["ending"] for line in capsys.readouterr().out.splitlines()] == ended and len(ended) == 4
    assert main(["generate", str(pair[0]), str(file), "-p", "decoding", "beam", "-p", "max_new_tokens", "3"]) == 0
    beams = [json.loads(line)["ending"] for line in capsys.readouterr().out.splitlines()]
    assert beams == clseg.generate(*clseg.load_model(pair[0]), file, decoding="beam", max_new_tokens=3)


@pytest.mark.slow
def test_two_first_uses_at_once_agree_and_a_later_one_imports_no_model_library(tmp_path, monkeypatch):
    from huggingface_hub.constants import HF_HUB_CACHE

    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
    program = (
        "import sys; from clseg.cli import main; main(['judge', sys.argv[1], '--model', 'small']);"
        "print({'torch', 'transformers', 'pandas', 'onnx'} & sys.modules.keys(), file=sys.stderr)"
    )
    command = [sys.executable, "-c", program, SAMPLE / "roc_val.csv"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    first, second = (process.communicate()[0] for process in both)
    later = subprocess.run(command, capture_output=True, text=True)
    assert first == second == later.stdout and first.count("fit") == 4 and later.stderr.endswith("set()\n")


def test_training_reads_the_lower_layers_in_eight_bits_and_each_token_once(base, stories, monkeypatch):
    model, tokenizer, frozen = load_for_training(untouched(str(base)))
    some = [CAKE, *stories[:3]]
    plain = clseg.load_model(base)
    assert can_pack(model) and model.num_parameters() < plain[0].num_parameters()
    ours, exact = (np.concatenate(log_likelihoods(*each, some)) for each in ((model, tokenizer), plain))
    assert 0 < abs(ours - exact).max() < 0.03
    monkeypatch.setattr(frozen, "read", lambda texts: pytest.fail("read again"))
    assert (np.concatenate(log_likelihoods(model, tokenizer, some)) == ours).all()


def test_stories_that_open_alike_get_the_endings_that_they_get_alone(pair, stories):
    alike = [replace(story, context=(*CAKE.context, *story.context)) for story in stories[:7]]
    writer = load_writer(pair[0])
    together = writer(alike, 2, Decoding(max_new_tokens=4, decode_batch=6))
    for story, texts in zip(alike, together, strict=True):
        writer([clseg.Story("rain", ("It rained.",))], 1, Decoding(max_new_tokens=1))
        assert writer([story], 2, Decoding(max_new_tokens=4)) == [texts]


def test_a_few_shot_prompt_is_read_once_and_the_judge_reads_after_it(pair, stories, tmp_path, monkeypatch):
    folder = shutil.copytree(pair[0], tmp_path / "writer")
    examples = f"{CAKE.prompt} {CAKE.ending}\n\n"
    (folder / "writer.json").write_text(
        json.dumps(json.loads((folder / "writer.json").read_text()) | {"examples": examples})
    )
    writer, judge, config = load_writer(folder), Judge.load(pair[1]), Decoding(max_new_tokens=4)
    spelt_out = after_examples(examples, stories[:4])
    right = replace(writer, examples="")(spelt_out, 1, config)
    assert right != replace(writer, examples="")(stories[:4], 1, config)
    assert writer(stories[:4], 1, config) == right
    (stored,) = writer.model.files.layers[-1].parent.glob("opening-*")
    quantised.begin([[5, 6]])
    with monkeypatch.context() as patched:
        patched.setattr(quantising.runtime().InferenceSession, "run", lambda *_: pytest.fail("read again"))
        writer.model.recall(examples)
    assert writer(stories[:4], 1, config) == right
    stored.write_bytes(stored.read_bytes()[:-9])
    quantised.begin([[5, 6]])
    (candidates,) = best_of_n(writer, stories[:1], 3, judge, config)
    texts = [each.text for each in candidates]
    assert texts[0] == right[0][0].strip()
    assert [each.reward for each in candidates] == judge([spelt_out[0]] * 3, texts) != judge([stories[0]] * 3, texts)
