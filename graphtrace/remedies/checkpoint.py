"""Non-reentrant checkpointing of a model's repeated blocks."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from graphtrace.advice import remedies
from graphtrace.model.peak import Category, Remedy
from graphtrace.peak.blocks import Block, Op
from graphtrace.peak.levels import Changes, lives
from graphtrace.remedies.step import Step

NUMBERED = re.compile(r"(?:^|\.)(\d+)(?=\.|$)")


@dataclass(eq=False)
class Call:
    """One block's forward pass."""

    index: int
    ops: list[Op] = field(default_factory=list)


class Place(NamedTuple):
    stack: str
    number: int


@dataclass
class Plan:
    stack: str
    group: int  # layers in each
    peaks: list[int]  # with 1, 2 and so on of them checkpointed


def numbered(module: str) -> Iterator[Place]:
    """Each stack that the module is in, and its place there."""
    return (Place(module[: each.start()], int(each[1])) for each in NUMBERED.finditer(module))


def is_checkpointed(files: Iterator[str]) -> bool:
    return any(file.endswith("/torch/utils/checkpoint.py") for file in files)


def find(step: Step, most_bytes: int | None) -> Iterator[Remedy]:
    modules = {op: step.sites.module(op.made[0].site) or "" for op in step.ops if op.made}
    stacks = {step.sites.stack(op.made[0].site) for op in modules}
    if is_checkpointed(frame.file for stack in stacks for frame in stack):
        return
    plans = filter(None, (_plan(step, modules, stack) for stack in _stacks(step, modules)))
    if not (plan := min(plans, key=lambda each: each.peaks[-1], default=None)):
        return
    peaks = plan.peaks
    count = next((at for at, peak in enumerate(peaks, 1) if peak <= (most_bytes or 0)), len(peaks))
    remedy = remedies.checkpoint(peaks[count - 1], plan.stack, plan.group, count, len(peaks))
    remedy.peak_bytes_by_count = peaks
    yield remedy


def _stacks(step: Step, modules: dict[Op, str]) -> list[str]:
    """The two that save the most. Stacks side by side, as a ResNet's are, also count as one."""
    saved = Counter[str]()
    for op, module in modules.items():
        for stack, _ in list(numbered(module))[:1]:
            size = sum(block.size for block in op.made if block in step.savers)
            saved.update(dict.fromkeys({stack, _family(stack)}, size))
    return [stack for stack, size in saved.most_common(2) if size]


def _family(stack: str) -> str:
    return re.sub(r"\d+$", "*", stack)


def _layers_in_a_group(step: Step, modules: dict[Op, str], places: dict[Op, Place]) -> int:
    """1 for blocks. Single layers save little more than their inputs, so they go in groups."""
    members = set(places.values())
    is_flat = all(modules[op] == f"{p.stack}.{p.number}".lstrip(".") for op, p in places.items())
    if not is_flat or len(places) >= 2 * len(members):
        return 1
    (first, start), *others = ((step.name(op), place.number) for op, place in places.items())
    period = next((index - start for name, index in others if name == first), 1) or 1
    layers = max(each.number for each in members) + 1
    return period * max(round(math.sqrt(layers / period)), 1)


def _plan(step: Step, modules: dict[Op, str], stack: str) -> Plan | None:
    places = {
        op: place
        for op, module in modules.items()
        for place in list(numbered(module))[:1]
        if stack in (place.stack, _family(place.stack))
    }
    group = _layers_in_a_group(step, modules, places)
    if group > 1 and "*" in stack:
        return None
    members = dict.fromkeys(places.values())
    index = {each: each.number // group if group > 1 else at for at, each in enumerate(members)}

    by_index: dict[int, Changes] = defaultdict(list)
    calls = _calls(step.ops, modules, {op: index[p] for op, p in places.items()})
    deaths: dict[Block, float] = {}
    for call in calls:
        by_index[call.index] += _changes(step, call, deaths)
    if len(by_index) < 2:
        return None
    changes: Changes = []
    peaks = [step.levels.peak(changes := changes + by_index[at]) for at in sorted(by_index)]
    return Plan(stack, group, peaks)


def _calls(ops: list[Op], modules: dict[Op, str], indexes: dict[Op, int]) -> list[Call]:
    """An op that allocates nothing has no module, and a shared module has a path of its own.

    Such ops belong to a call that goes on after them. The first kind may also begin one.
    """
    calls: list[Call] = []
    between: list[Op] = []
    first_site = -1
    for op in ops:
        if op not in indexes:
            between.append(op)
            continue
        is_again = any(each in modules for each in between) and op.made[0].site == first_site
        if not calls or calls[-1].index != indexes[op] or is_again:
            between = list(takewhile(lambda each: each not in modules, reversed(between)))[::-1]
            calls.append(Call(indexes[op]))
            first_site = op.made[0].site
        calls[-1].ops += [*between, op]
        between = []
    return calls


def _changes(step: Step, call: Call, deaths: dict[Block, float]) -> Changes:
    """`deaths` are those that earlier calls have moved."""
    ops, span = set(call.ops), step.backward_span(op for op in call.ops if op.saves)
    if not span:
        return []
    (start, end), first = span, call.ops[0].at
    changes: Changes = []

    def move_death(block: Block, position: float) -> None:
        before, deaths[block] = deaths.get(block, block.died), position
        changes.extend(lives(before, position, block.size) + lives(position, before, -block.size))

    for block in {tensor.block for op in call.ops for tensor in op.inputs}:
        is_activation = step.window.start < block.born < first and block.role != Category.PARAMETERS
        if is_activation and block.device == step.device:
            move_death(block, max(deaths.get(block, block.died), end))

    # The second forward pass is squeezed in just before its first node, and ends at the last save.
    # Inputs are saved before their op runs, so the last op runs only if it saves what it makes.
    last = next(op for op in reversed(call.ops) if op.saves)
    last_run = last.at - (not any(block in last.made for block, _ in last.saves))
    length = call.ops[-1].at + len(call.ops[-1].made) + len(call.ops[-1].inputs) + 64 - first

    def again(position: float) -> float:
        return start - 0.4 + 0.3 * min((position - first) / length, 1)

    for op in call.ops:
        for block in op.made:
            own = [node for saver, node in step.savers.get(block, ()) if saver in ops]
            if own:
                move_death(block, step.death_without(block, ops))
            if op.at <= last_run:
                unsaved = again(min(block.died, block.only_saved_at))
                died = max(map(step.ran, own)) if own else unsaved
                changes += lives(again(block.born), died, block.size)
    return changes
