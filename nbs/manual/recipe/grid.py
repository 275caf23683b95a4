"""A plugin with the negatives and the objective that only the manual's grid uses."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

import clseg
from clseg import Negative, Scores, Story


def edited(stories: Sequence[Story]) -> list[Negative]:
    """Model-written minimal edits of the gold endings, each meant to break one thing."""
    gold = {story.id: story.ending for story in stories}
    found = []
    for row in map(json.loads, Path(__file__).with_name("edits.jsonl").read_text().splitlines()):
        if text := gold.get(row["id"]):
            for start, end, new in reversed(row["edits"]):
                text = text[:start] + new + text[end:]
            found.append(Negative(row["id"], text))
    return found


def lacking(fault: str, candidates: Sequence[Negative], stories: Mapping[str, Story]) -> list[Negative]:
    """Drop a candidate unless the judge gives it a chance of one in four of having this fault."""
    table = clseg.diagnose([stories[each.id] for each in candidates], [each.text for each in candidates])
    return [each for each, chance in zip(candidates, table[fault], strict=True) if chance >= 25]


def margin(scores: Scores, alpha: float) -> dict[str, torch.Tensor]:
    """Click's loss (Zheng et al., 2023): a margin of 20 nats over the negative that is nearest in probability."""
    summed = scores.log_p.where(scores.mask, 0).sum(-1)
    gaps = summed - summed[:, :1]
    distances = gaps.detach().abs().where(scores.mask[..., 0], torch.inf)
    distances[:, 0] = 1e9  # the gold ending is its own nearest only where there is no negative
    nearest = distances.argmin(1, keepdim=True)
    hinge = ((20 + gaps.gather(1, nearest)).relu() * (nearest > 0))[:, 0]
    tokens = scores.mask[:, 0].sum(-1)
    return {"likelihood": -summed[:, 0] / tokens, "margin": alpha * hinge / 2 / tokens}


NEGATIVES = {"edited": edited}
FILTERS = {f"no_{fault}": partial(lacking, fault) for fault in ("order", "causal", "sentiment")}
OBJECTIVES = {"margin": margin}
