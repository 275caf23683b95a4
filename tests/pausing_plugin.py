"""A plugin that stops at a known point, so that a test can break a run exactly there."""

import os
import resource
import time
from pathlib import Path

from clseg import Negative, System
from clseg.method.scl import unlikelihood

steps = []


def reached(point):
    wanted = os.environ.get("BREAK_AT")
    if wanted == point == "full disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
    elif wanted == point:
        Path(os.environ["MARKER"]).touch()
        time.sleep(300)


def halves(stories, base):
    first = base(stories[:24])
    reached("negatives")
    return [Negative(story.id, text) for story, text in zip(stories, first + base(stories[24:]), strict=True)]


def pausing(scores, alpha):
    steps.append(1)
    if len(steps) == 3:
        reached("training")
        reached("full disk")
    return unlikelihood(scores, alpha)


NEGATIVES, OBJECTIVES, SYSTEMS = {"halves": halves}, {"pausing": pausing}, {"pausing": System(("halves",), "pausing")}
