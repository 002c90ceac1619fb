"""An optimizer that makes fewer temporaries, or keeps less state."""

import math
from collections.abc import Iterator
from itertools import pairwise

from graphtrace.advice import remedies
from graphtrace.model.peak import Remedy
from graphtrace.peak.blocks import Block
from graphtrace.peak.levels import lives, without
from graphtrace.remedies.step import Step

STEP_COUNTER_BYTES = 4


def find(step: Step, floor: int) -> Iterator[Remedy]:
    """`floor` is the highest point outside the step, where the state is there too."""
    window, sites = step.window, step.sites
    own = sorted((b for b in step.blocks if step.phase(b) == "optimizer"), key=lambda b: b.born)
    state = [each for each in own if each.died >= window.end]
    passing = [each for each in own if window.start < each.born and each.died < window.end]
    frames = [frame for block in state + passing for frame in sites.stack(block.site)[:3]]
    if not state or not any(frame.file.endswith("/torch/optim/adam.py") for frame in frames):
        return
    moments = [each for each in state if each.size > STEP_COUNTER_BYTES][::2]
    start = passing[0].born if passing else window.end - 1

    # One tensor at a time takes two temporaries, while one of the tensor before is still there.
    sizes = [0, *(each.size for each in moments)]
    most = max((before + 2 * size for before, size in pairwise(sizes)), default=0)
    one_at_a_time = without(passing) + lives(start, start + 0.5, most)
    if any(frame.function == "_multi_tensor_adam" for frame in frames):
        yield remedies.no_foreach(max(step.levels.peak(one_at_a_time), floor))
    factored = sum(map(_factored_size, moments))
    changes = one_at_a_time + without(state) + lives(state[0].born, window.end + 1, factored)
    saved = sum(each.size for each in state) - factored
    yield remedies.leaner_optimizer(max(step.levels.peak(changes), floor - saved))


def _factored_size(moment: Block) -> int:
    """Adafactor keeps the means of the last two dimensions."""
    if not moment.shape or len(moment.shape) < 2 or not math.prod(moment.shape):
        return moment.size
    rows, columns = moment.shape[-2:]
    return moment.size // rows + moment.size // columns
