"""The ready writer's model with no adapter, after five examples: python prompted.py roc_train.csv STORIES."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import clseg
from clseg.engine.quantised import QuantisedModel
from clseg.engine.quantising import converted
from clseg.method.generators import QuantisedGenerator
from clseg.reward.judge import read_card
from clseg.settings import Decoding, Settings

examples = "".join(f"{story.prompt} {story.ending}\n\n" for story in clseg.read_stories(sys.argv[1])[:5])
stories = clseg.read_stories(sys.argv[2])
card = read_card("second")
files = converted(card.model, card.revision, Path(Settings.cache_dir).expanduser())
asked = [replace(story, context=(examples + story.prompt,)) for story in stories]
for story, (ending,) in zip(
    stories, QuantisedGenerator(QuantisedModel(files), True)(asked, 1, Decoding()), strict=True
):
    print(json.dumps({"id": story.id, "ending": ending}))
