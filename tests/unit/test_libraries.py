"""What we know of trainers is checked against their source."""

import importlib.util
from pathlib import Path

import pytest

from graphtrace.advice.libraries import settings_for
from graphtrace.advice.libraries.trouble import Trouble
from graphtrace.model.paths import Anchorage, Hop, Link, Root
from graphtrace.model.paths import Path as Reference
from graphtrace.model.places import Frame
from graphtrace.model.report import Shortage

CASES = [
    ("transformers/trainer.py", "evaluation_loop", "all_preds", "eval_accumulation_steps"),
    ("transformers/trainer.py", "evaluation_loop", "", "per_device_eval_batch_size"),
    ("transformers/trainer.py", "training_step", "", "gradient_accumulation_steps"),
    ("lightning/pytorch/loops/prediction_loop.py", "run", "_predictions", "return_predictions"),
    ("lightning/pytorch/loops/fit_loop.py", "run", "", "accumulate_grad_batches"),
]


@pytest.mark.parametrize(("file", "function", "variable", "setting"), CASES)
def test_settings(file, function, variable, setting):
    package, _, inner = file.partition("/")
    if not (spec := importlib.util.find_spec(package)):
        pytest.skip(f"{package} is not installed")
    path = Path(spec.origin).parent / inner
    source = path.read_text()
    trainer = (
        next(each for each in path.parents[1].glob("*/trainer.py")) if "loops" in file else path
    )
    assert f"def {function}(" in source and variable in source and setting in trainer.read_text()

    growing = [Reference(Root(Anchorage.NAME), (Hop(Link.ATTRIBUTE, variable),))]
    verdict = Shortage.GROWTH if variable else Shortage.STEP
    (advice,) = settings_for(Trouble(verdict, (Frame(str(path), 1, function, 1),), growing))
    assert setting in advice
