"""What a CPU can show of the GPU path: that it starts on a bare node, and never reads the device in a step."""

import os
import subprocess
from importlib.metadata import PackageNotFoundError, packages_distributions, requires

import pytest
import torch
import transformers
from conftest import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from clseg.engine import scoring
from clseg.engine.loop import Stepper
from clseg.engine.packing import Encoded
from clseg.method.objectives import masked_unlikelihood, ranking
from clseg.method.scl import unlikelihood
from clseg.method.training import TokenizedExample, preference_loss
from clseg.settings import Training


def with_requirements(names):
    found, names = set(), list(names)
    for name in map(canonicalize_name, names):
        if name not in found:
            found.add(name)
            try:
                needed = map(Requirement, requires(name) or [])
            except PackageNotFoundError:
                continue
            names += [each.name for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


@pytest.mark.slow
def test_the_gpu_task_runs_with_four_packages_and_installs_nothing(tmp_path):
    present = with_requirements(["torch", "transformers", "accelerate", "pytest"]) | {"clseg"}
    owners = packages_distributions().items()
    absent = [module for module, names in owners if not present & {*map(canonicalize_name, names)}]
    assert {"pandas", "sentencex", "trl", "hypothesis", "pip"} <= {*absent}
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    bare = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([ROOT / "run", "gpu", "--toy"], env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "test_training_resumes PASSED" in done.stdout and "| greedy endings | batched" in done.stdout
    assert done.stderr.index("| SCL step") < done.stderr.index("== memory") < done.stderr.index("DPO is left out")


SIZE = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZE |= {"intermediate_size": 16, "bos_token_id": 1, "eos_token_id": 2}


def step_without_data(family, objective):
    """A step on the meta device, where a tensor has no values to read and cannot be mixed with the CPU's."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZE))
    scoring._verdicts[model] = scoring._plain_heads[model] = True  # each is probed once, before the first step
    stepper = Stepper(model.train(), preference_loss(objective, 1.0), Training(clip=1.0, micro_tokens=20))
    stepper.optimizer = torch.optim.SGD(stepper.weights)  # fused Adam has no meta kernel
    stories = [Encoded("a", [*range(3, 20)], [[4, 5, 2], [7, 2]]), Encoded("b", [5], [[3, 2]])]
    return stepper([TokenizedExample(story.id, [story]) for story in stories], 0, 1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py checks the real device")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_step_neither_reads_the_device_nor_mixes_in_cpu_tensors(family):
    for objective in unlikelihood, masked_unlikelihood, ranking:
        assert all(term.is_meta for term in step_without_data(family, objective).values())
    with pytest.raises(RuntimeError, match="meta"):
        step_without_data(family, lambda scores, alpha: unlikelihood(scores, scores.log_p.max().item()))
    with pytest.raises(RuntimeError, match="device"):
        step_without_data(family, lambda scores, alpha: unlikelihood(scores, torch.ones(len(scores.mask))))
