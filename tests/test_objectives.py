"""Every objective on packed rows, against the same formula written out one ending at a time."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from conftest import breaking_objective
from torch.nn.functional import logsigmoid, softplus

import clseg
from clseg.bench.rivals import trl_dpo
from clseg.data.story import CAKE
from clseg.engine.packing import encode
from clseg.method.objectives import OBJECTIVES
from clseg.method.training import TokenizedExample, preference_loss

STORIES = [
    CAKE,
    replace(CAKE, id="none", negatives={}),
    clseg.Story("one", ("It rained.",), "We went home.", {"same words": "We went."}),
]
REFERENCE = [[-50.0, -40.0, -60.0, -30.0], [-45.0], [-20.0, -25.0]]


def read(model, tokenizer, story, text):
    """An ending's tokens and their probabilities, by one plain forward pass."""
    context, ending = tokenizer.encode(story.prompt), [*tokenizer.encode(" " + text), tokenizer.eos_token_id]
    logits = model(torch.tensor([context + ending], device=model.device)).logits[0, len(context) - 1 : -1]
    return ending, logits.softmax(-1)[range(len(ending)), ending]


def oracle(name, gold, negatives, reference, alpha):
    (gold_tokens, p), penalties = gold, []
    for number, (tokens, q) in enumerate(negatives, 1):
        novel = [-(-each).log1p() for token, each in zip(tokens, q, strict=True) if token not in gold_tokens]
        ways = {
            "unlikelihood": -(-q).log1p().mean(),
            "masked_unlikelihood": sum(novel) / max(1, len(novel)),
            "ranking": softplus(2 * (q.log().mean() - p.log().mean())),
            "dpo": -logsigmoid(0.1 * ((p.log().sum() - reference[0]) - (q.log().sum() - reference[number]))),
        }
        penalties.append(ways[name.removeprefix("anchored_")])
    return (0 if name == "dpo" else -p.log().mean()) + alpha * sum(penalties) / max(1, len(penalties))


def assert_same(model, ours, theirs):
    both = [[loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in (ours, theirs)]
    torch.testing.assert_close(*both, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_gives_its_oracles_loss_and_gradients(tiny, name):
    examples, alpha = encode(tiny[1], STORIES, 256), 500 if "unlikelihood" in name else 2
    examples = [TokenizedExample(story.id, [story], 1, own) for story, own in zip(examples, REFERENCE, strict=True)]
    loss = preference_loss(OBJECTIVES[name].function, alpha)
    expected = [
        oracle(name, read(*tiny, s, s.ending), [read(*tiny, s, text) for text in s.negatives.values()], given, alpha)
        for s, given in zip(STORIES, REFERENCE, strict=True)
    ]
    assert_same(tiny[0], sum(loss(tiny[0], examples).values()).sum(), sum(expected))


def test_a_twin_is_the_gold_ending_after_another_context(tiny):
    twin = replace(STORIES[2], context=("The sun shone all day.",), negatives={})
    cake, one, moved = encode(tiny[1], [CAKE, STORIES[2], twin], 256)
    ours = preference_loss(OBJECTIVES["ranking"].function, 1.0)(
        tiny[0], [TokenizedExample("cake", [cake]), TokenizedExample("one", [one, moved])]
    )
    expected = 0
    for story, extra in (CAKE, []), (STORIES[2], [read(*tiny, twin, twin.ending)]):
        negatives = [read(*tiny, story, text) for text in story.negatives.values()]
        expected += oracle("ranking", read(*tiny, story, story.ending), negatives + extra, REFERENCE[0], 1.0)
    assert_same(tiny[0], sum(ours.values()).sum(), expected)


def test_dpo_equals_trls_loss_on_the_same_pairs(tiny, stories, tmp_path):
    (model, tokenizer), texts = tiny, [story.ending for story in stories]
    paired = [replace(story, negatives={"a": texts[n + 4], "b": texts[n + 8]}) for n, story in enumerate(stories[:4])]
    trainer, batch = trl_dpo(model, tokenizer, paired, str(tmp_path))
    gold, negatives = batch["ref_chosen_logps"][::2, None], batch["ref_rejected_logps"].view(4, 2)
    reference = torch.cat([gold, negatives], 1).tolist()
    first, *_ = clseg.train(model, tokenizer, paired, objective="dpo", lr=0.01, epochs=3)
    assert first["dpo"] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-4)  # its own reference, no dropout
    theirs = trainer.compute_loss(model.eval(), batch).item()
    (ours,) = clseg.train(model, tokenizer, paired, objective="dpo", reference=reference)
    assert theirs < 0.6 and ours["dpo"] == pytest.approx(theirs, abs=1e-4)
    assert model.transformer.drop.p == 0.1


def test_training_with_altered_contexts_resumes_exactly(tiny_models, stories, tmp_path):
    options = {"batch_size": 2, "checkpoint_seconds": 0, "altered": {s.id: s.context[::-1] for s in stories[:3]}}
    breaking, _ = breaking_objective(at_call=2)
    whole = clseg.train(*clseg.load_model(tiny_models / "gpt2"), stories[:6], **options)
    options |= {"objective": breaking, "checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        clseg.train(*clseg.load_model(tiny_models / "gpt2"), stories[:6], **options)
    assert clseg.train(*clseg.load_model(tiny_models / "gpt2"), stories[:6], **options) == whole
    assert any(terms["unlikelihood"] > 0 for terms in whole)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"objective": "rank"}, "unknown objective 'rank'"),
        ({"objective": "ranking", "dpo_beta": 0.3}, "with this objective 'dpo_beta'"),
        ({"objective": "dpo", "dpo_beta": 0}, "dpo_beta must be above 0"),
        ({"objective": "dpo", "reference": [[-1.0]]}, "one score for each"),
        ({"objective": "dpo", "altered": {"cake": ("Other.",)}}, "cannot be combined"),
    ],
)
def test_bad_arguments_are_refused(tiny, options, cause):
    with pytest.raises(clseg.InputError, match=cause):
        clseg.train(*tiny, [CAKE], **options)


@pytest.mark.parametrize("objective, setting", [("dpo", "dpo_beta"), ("ranking", "sharpness")])
def test_an_objectives_setting_is_an_option_of_train(tiny_models, objective, setting):
    def log(**options):
        return clseg.train(*clseg.load_model(tiny_models / "gpt2"), [CAKE], epochs=2, lr=1e-2, **options)

    bound = partial(OBJECTIVES[objective].function, **{setting: 0.3})
    assert log(objective=objective, **{setting: 0.3}) == log(objective=bound) != log(objective=objective)
